"""Turns a module's own parameters into sharded ones, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardtune.pytorch.placement import Placement, broadcast
from shardtune.pytorch.tensors import rules  # noqa: F401  It gives the class its operators.
from shardtune.pytorch.tensors.sharded import Distributed, Part, ShardedTensor, become
from shardtune.pytorch.world import World


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds: a sharded tensor's part, or all of any other tensor."""
    return tensor.part.values if isinstance(tensor, ShardedTensor) else tensor.detach()


def placement_of(tensor: torch.Tensor, world: World) -> Placement:
    if isinstance(tensor, ShardedTensor):
        return tensor.part.placement
    return Placement.whole(tuple(tensor.shape), world.size)


def like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A tensor with the placement of `tensor`, of which this rank holds `values`."""
    return tensor.like(values) if isinstance(tensor, ShardedTensor) else values


def shard(parameter: nn.Parameter, part: Part) -> None:
    gradient, parameter.grad = parameter.grad, None
    become(parameter, part)
    if gradient is not None and isinstance(parameter, ShardedTensor):
        parameter.grad = parameter.placed_alike(gradient)


def unshard(module: nn.Module) -> None:
    """Make every parameter whole and plain again. Every rank must call this."""
    for parameter in module.parameters():
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            for key in [key for key, hook in (hooks or {}).items() if isinstance(hook, _OwnHook)]:
                del hooks[key]  # type: ignore[union-attr]
        if isinstance(parameter, ShardedTensor):
            gradient, parameter.grad = parameter.grad, None
            become(parameter, parameter.full_tensor())
            is_sharded = isinstance(gradient, Distributed)
            parameter.grad = gradient.full_tensor() if is_sharded else gradient  # type: ignore[union-attr]


class _Whole(torch.autograd.Function):
    """The whole of a sharded parameter, as a plain tensor through which its gradient flows."""

    @staticmethod
    def forward(ctx: Any, parameter: ShardedTensor) -> torch.Tensor:
        return parameter.part.whole().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@contextmanager
def lending_whole(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block, these modules' own parameters are whole and plain. Code that reads one many
    times, or hands it to a kernel of its own, then costs one gather on every rank alike."""
    with ExitStack() as undo:
        for table in (module._parameters for module in modules):
            for name, parameter in table.items():
                if isinstance(parameter, ShardedTensor):
                    undo.callback(table.__setitem__, name, parameter)
                    table[name] = _Whole.apply(parameter)
        yield


class _OwnHook(partial):
    """One of our hooks on a parameter, as opposed to the user's."""

    __torch_unserializable__ = True
    """Pickling and copying drop hooks. This tells PyTorch not to warn of that."""


def adopt(module: nn.Module, world: World) -> None:
    """Make each parameter's gradient the mean over ranks, however it came about. A plain parameter
    that is new, as an adapter may be, starts from rank 0's values. Every rank must call this."""
    for name, parameter in module.named_parameters():
        hooks = (parameter._backward_hooks or {}).values()
        if not parameter.is_floating_point() or any(isinstance(x, _OwnHook) for x in hooks):
            continue
        if world.size > 1 and not isinstance(parameter, ShardedTensor):
            world.meet(f"the first use of the parameter '{name}'")
            values = parameter.detach().clone(memory_format=torch.contiguous_format)
            broadcast(values, 0)
            parameter.detach().copy_(values)
        part = parameter.part if isinstance(parameter, ShardedTensor) else None
        placement = part.placement if part else None
        _hook_first(parameter, _OwnHook(_mean_over_ranks, name, placement, world))


def _hook_first(parameter: torch.Tensor, hook: Callable[..., torch.Tensor]) -> None:
    """The user's hooks must see the mean, so ours come before theirs."""
    was_trained = parameter.requires_grad
    parameter.requires_grad_(True)
    handles = parameter.register_hook(hook), keep_gradient_sharded(parameter)
    parameter.requires_grad_(was_trained)
    for handle in handles:
        hooks = handle.hooks_dict_ref() or {}
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)


def keep_gradient_sharded(parameter: torch.Tensor) -> torch.utils.hooks.RemovableHandle:
    """Cut a whole gradient, such as one that a user's hook returned, as soon as it is stored."""
    return parameter.register_post_accumulate_grad_hook(_OwnHook(_cut_gradient))


def _cut_gradient(parameter: torch.Tensor) -> None:
    if isinstance(parameter, ShardedTensor) and parameter.grad is not None:
        parameter.grad = parameter.placed_alike(parameter.grad)


def _mean_over_ranks(
    name: str, placement: Placement | None, world: World, gradient: torch.Tensor | None
) -> torch.Tensor | None:
    """A sharded gradient is the plan's, and is a mean already. A plain one comes from code that
    read the parameter itself, such as a penalty or a call of a submodule, and is this rank's."""
    if gradient is None or isinstance(gradient, Distributed):
        return gradient
    gradient = gradient.to_dense().clone(memory_format=torch.contiguous_format)
    if world.size > 1:
        world.meet(f"the backward pass of '{name}'")
        dist.all_reduce(gradient.div_(world.size))
    if placement is None:
        return gradient
    box = placement.part_of(gradient, world.rank).clone(memory_format=torch.contiguous_format)
    return ShardedTensor(Part(box, placement, world))
