"""Simulated GPUs for a CPU build of PyTorch: real values, under CUDA's and NCCL's rules.

A tensor on one is a plain tensor that says `cuda:N`, so PyTorch's own dispatcher, autograd threads
and autocast treat it as a GPU's. Its memory is the host's. `dispatch.py` runs each operator with
the CPU's kernel, `kernels.py` has those in which a GPU differs, and `library.py` stands in for
`torch.cuda` and NCCL. All of it is a reading of PyTorch's sources, and none of it is a GPU.

`install` changes a process for good, so tests use it through the fixture `gpu_ranks`.
"""

from tests.support.simulated_gpu.library import install
from tests.support.simulated_gpu.native import build
from tests.support.simulated_gpu.record import RECORD

__all__ = ["RECORD", "build", "install"]
