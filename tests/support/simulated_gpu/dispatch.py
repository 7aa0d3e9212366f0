"""Gives every operator a kernel for CUDA, which checks the rules and then computes on the CPU."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist

from tests.support.simulated_gpu.kernels import KERNELS
from tests.support.simulated_gpu.native import native, relabel
from tests.support.simulated_gpu.record import RECORD

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_VALUES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_ONLY_FLOATS = {"mm", "bmm", "addmm", "convolution", "max_pool2d_with_indices"}
_LEFT_ALONE = {"detach", "detach_", "lift_fresh", "is_pinned", "_fw_primal", "_make_dual"}
_NOT_IN_NCCL = {torch.int16, torch.uint16, torch.uint32, torch.uint64}

_LIBRARIES = []
_UNDER_WAY = set()
"""The memory of the results of collectives that nothing has waited for."""


def _tensors(items):
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _memory(tensor):
    return tensor.untyped_storage()._cdata


@contextmanager
def _own_generator(index):
    generator, of_cpu = torch.cuda.default_generators[index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


def _check(name, op, args, kwargs, gpus, others, target):
    is_mixed = any(x.ndim for x in others) or len(set(gpus.values())) > 1
    if name in _COPIES:
        crosses = bool(others) or (target < 0 and bool(gpus))
        if crosses and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            RECORD.wait()
    elif name in _TAKE_HOST_INDICES and args[0].is_cuda:
        if any(x.ndim for x in others) or any(x.dtype == torch.bool for x in _tensors(args[1])):
            RECORD.wait()
    elif is_mixed and not name.endswith("_like") and not name.startswith("new_"):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
    if name in _READ_VALUES:
        RECORD.wait()
    if name in _ONLY_FLOATS and not args[0].is_floating_point():
        raise NotImplementedError(f"{op} is not implemented for integers on CUDA")
    if _UNDER_WAY and not op.is_view and not name.startswith("new_"):
        is_early = any(x.numel() and _memory(x) in _UNDER_WAY for x in gpus)
        RECORD.require(not is_early, f"{name} reads a collective's result before its wait")


def _compute(name, op, *args, **kwargs):
    tensors = list(_tensors((*args, *kwargs.values())))
    gpus = {x: x.get_device() for x in tensors if x.is_cuda}
    others = [x for x in tensors if not x.is_cuda]
    target = next(iter(gpus.values()), -1)
    if (asked := kwargs.get("device")) is not None:
        target = -1
        if asked.type == "cuda":
            target = native().get_current() if asked.index is None else asked.index
            kwargs["device"] = torch.device("cpu")
    _check(name, op, args, kwargs, gpus, others, target)
    RECORD.kernels[name] += 1
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    for x in gpus:
        relabel(x, -1)
    try:
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            _own_generator(target) if is_random else nullcontext(),
        ):
            results = KERNELS[name](op, *args, **kwargs) if name in KERNELS else op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        is_of_data = "out of" in str(error) and not op.is_view
        RECORD.require(not is_of_data, f"{name} trips an assertion on the GPU")
        raise
    finally:
        for x, index in gpus.items():
            relabel(x, index)
    if target >= 0:
        for x in _tensors([results]):
            if not x.is_cuda and not any(x is other for other in others):
                relabel(x, target)
    return results


def _on_host(item):
    """Gloo's threads keep their tensors, so they get aliases that stay on the CPU."""
    if isinstance(item, list):
        return list(map(_on_host, item))
    return relabel(item.detach(), -1) if isinstance(item, torch.Tensor) else item


def _for_host_tensors(boxed):
    """A group with the same Gloo backend, which takes the CPU's tensors."""
    group = dist.ProcessGroup.unbox(boxed)
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("cuda")))
    return twin.boxed()


def _communicate(name, op, *args, **kwargs):
    """A collective ends at once. A wait in `call_boxed` would keep the GIL from Gloo's threads."""
    for x in _tensors(args):
        RECORD.require(x.is_cuda, f"{name} is given a CPU tensor")
        RECORD.require(x.is_contiguous(), f"{name} is given a tensor that is not contiguous")
        RECORD.require(x.dtype not in _NOT_IN_NCCL, f"NCCL lacks {x.dtype}")
        is_current = x.get_device() == native().get_current()
        RECORD.require(is_current or name == "barrier", f"{name} is not on the current GPU")
    on_host = list(map(_on_host, args))
    at = [each.name for each in op._schema.arguments].index("process_group")
    on_host[at] = _for_host_tensors(args[at])
    results = op(*on_host, **kwargs)
    if name not in ("send", "recv_"):
        dist.Work.unbox(results[1] if isinstance(results, tuple) else results).wait()
    return (args[0], results[1]) if isinstance(results, tuple) else results


def _start_or_wait(name, kernel, keys, *args, **kwargs):
    result = kernel.call_boxed(keys, *args, **kwargs)
    if name == "wait_tensor":
        _UNDER_WAY.discard(_memory(result))
    else:
        _UNDER_WAY.add(_memory(result))
    return result


def _operators(namespace):
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith(f"{namespace}::"):
            name, _, overload = full.partition("::")[2].partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            yield name, op


def register_kernels():
    aten, c10d, functional = (
        torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_c10d_functional")
    )
    _LIBRARIES.extend((aten, c10d, functional))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name, op in _operators("aten"):
        is_composite = has_kernel(op.name(), "CompositeImplicitAutograd")
        if name not in _LEFT_ALONE and (not is_composite or has_kernel(op.name(), "CPU")):
            aten.impl(op, partial(_compute, name, op), "CUDA", allow_override=True)
    aten.impl("_fused_rms_norm", partial(_compute, *_named("_fused_rms_norm")), "CUDA")
    for name, op in _operators("c10d"):
        if has_kernel(op.name(), "CUDA"):
            c10d.impl(op, partial(_communicate, name, op), "CUDA", allow_override=True)
    started = (
        "all_reduce all_reduce_ all_gather_into_tensor reduce_scatter_tensor all_to_all_single"
    )
    for name in (*started.split(), "wait_tensor"):
        op = getattr(torch.ops._c10d_functional, name).default
        kernel = partial(_start_or_wait, name, torch.library.get_kernel(op, "CUDA"))
        functional.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _named(name):
    return name, getattr(torch.ops.aten, name).default
