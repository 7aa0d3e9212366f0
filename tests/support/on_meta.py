"""Runs one rank's share of a GPU job of real size, on meta tensors with a fake process group."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from opgraph.ir.box import coordinates
from opgraph.ir.dims import concrete
from runtime.torch_backend.forms.attention import gpu_kernels
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.peak_memory import peak_bytes
from runtime.torch_backend.runner import Runner
from runtime.torch_backend.tensors import torch_dtype
from tests.support.simulated_gpu.kernels import choose_attention

META = torch.device("meta")
aten = torch.ops.aten


class Emitted(NamedTuple):
    attention: Counter
    """The calls of each kernel, forward and backward together."""
    received_bytes: float
    peak_bytes: int


class _KnownConstants(TorchDispatchMode):
    """Keeps the values of the tensors that come from the host, since forms read some of them."""

    def __init__(self):
        super().__init__()
        self._values = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, values = kwargs or {}, self._values
        if func is aten._fused_sdp_choice.default:
            return choose_attention(*args, **kwargs)
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return values[args[0]].item()
        result, tensors = func(*args, **kwargs), list(filter(torch.is_tensor, tree_leaves(args)))
        is_known = tensors and all(x in values or not x.is_meta for x in tensors)
        if is_known and torch.is_tensor(result) and result.is_meta and result.numel() < 1 << 20:
            on_host = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
            args, on_host = tree_map_only(torch.Tensor, lambda x: values.get(x, x), (args, on_host))
            values[result] = func(*args, **on_host)
        return result


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.attention, self.received = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        # The tiny call that recovers a generator's state does not count.
        if name.startswith("_scaled_dot_product") and args[0].shape[:3] != (1, 1, 8):
            self.attention[name.split("_")[4]] += 1
        elif name == "all_to_all_single":
            self.received += result.nbytes
        elif name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            self.received += abs(result.nbytes - args[0].nbytes)
        elif name.startswith("all_reduce"):
            members = dist.distributed_c10d._resolve_process_group(args[-1]).size()
            self.received += 2 * result.nbytes * (1 - 1 / members)
        return result


@contextmanager
def _fake_world(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        with mock.patch.object(torch.cuda, "default_generators", defaultdict(torch.Generator)):
            yield
    finally:
        gpu_kernels.chosen_kernel.cache_clear()
        dist.destroy_process_group()


def emitted(job, rank):
    graph = job.program.graph
    sizes = {**graph.sizes, **coordinates(job.program.mesh, rank)}
    with _fake_world(rank, job.devices):
        create_groups(job, META)
        runner = Runner(job, rank, META)
        with _KnownConstants():
            runner.calls(graph.sizes, seed=0)
        arguments = {
            x.name: torch.empty(concrete(x.shape, sizes), dtype=torch_dtype(x.dtype), device=META)
            for x in graph.arguments
        }
        # As a device does, this keeps all but the weights that the step updates.
        kept = [x for name, x in arguments.items() if name not in graph.updates]
        with _Calls() as calls:
            peak = peak_bytes(
                lambda: runner.step(arguments, graph.sizes, seed=0), arguments.values(), META
            )
        del kept
    return Emitted(calls.attention, calls.received, peak)
