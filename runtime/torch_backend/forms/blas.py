"""Matrix products by the faster of the two BLAS libraries that a CPU rank has.

PyTorch's MKL is tuned for Intel's processors, and on AMD's, numpy's OpenBLAS is faster. The choice
follows from the machine and never from a timing, since replicas must agree to the bit.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from threadpoolctl import threadpool_info

from runtime.system.host import processor
from runtime.torch_backend.tensors import one_operator

_WIDE_KERNELS = ("Haswell", "Zen", "SkylakeX", "Cooperlake", "SapphireRapids")
"""OpenBLAS's names for its kernels with AVX2 or AVX-512."""
_LEAST_WORK = 1 << 22
"""Multiplications. A smaller product would not repay the way through numpy."""
_BAND = 1 << 19
"""Elements of a product that are still in the cache when they are added to a total."""


@cache
def _has_faster_blas() -> bool:
    numpys = (each for each in threadpool_info() if "numpy.libs" in each["filepath"])
    suits = (
        each.get("architecture") in _WIDE_KERNELS and each["num_threads"] == 1 for each in numpys
    )
    return "AMD" in processor() and torch.backends.mkl.is_available() and any(suits)


def prefers_numpy(device: torch.device, dtype: torch.dtype) -> bool:
    """Only on one thread, as under torchrun. Two pools of threads would compete for the cores."""
    is_possible = device.type == "cpu" and dtype == torch.float32
    return is_possible and torch.get_num_threads() == 1 and _has_faster_blas()


def _suits_numpy(a: torch.Tensor, b: torch.Tensor) -> bool:
    """numpy hands BLAS only matrices whose rows or columns are contiguous and do not overlap."""

    def has_rows(x: torch.Tensor) -> bool:
        return x.stride(1) == 1 and x.stride(0) >= x.shape[1]

    if a.numel() * b.shape[1] < _LEAST_WORK or not prefers_numpy(a.device, a.dtype):
        return False
    return all(has_rows(x) or has_rows(x.T) for x in (a, b))


def multiply_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not _suits_numpy(a, b):
        return torch.mm(a, b, out=out)
    with np.errstate(all="ignore"):
        np.matmul(a.numpy(force=True), b.numpy(force=True), out=out.numpy())
    return out


@one_operator(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not _suits_numpy(a, b):
        return torch.mm(a, b)
    return multiply_into(a.new_empty(len(a), b.shape[1]), a, b)


def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`total += a @ b`, without a second tensor of that size unless the dtypes differ."""
    if total.dtype != a.dtype:
        return total.add_(torch.mm(a, b))
    if not _suits_numpy(a, b):
        return total.addmm_(a, b)
    rows, columns = total.shape
    if rows >= columns:  # Each band reads all of one operand, which should be the smaller.
        for band, part in zip(*(x.split(-(-_BAND // columns)) for x in (total, a)), strict=True):
            band += multiply(part, b)
    else:
        for band, part in zip(*(x.split(-(-_BAND // rows), 1) for x in (total, b)), strict=True):
            band += multiply(a, part)
    return total
