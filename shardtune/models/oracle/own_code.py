"""Runs a module's own code on other tensors than its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from opgraph.errors import ModelError
from opgraph.frontends.torch.arguments import Arguments
from opgraph.frontends.torch.capture.generators import Generators
from opgraph.frontends.torch.outputs import take_apart
from opgraph.frontends.torch.state import State
from opgraph.frontends.torch.tensors import named_tensors
from opgraph.ops.losses import IGNORED
from opgraph.training.step import LABELS, LOSS, Training

Tensors: TypeAlias = dict[str, torch.Tensor]
Forward: TypeAlias = Callable[[nn.Module, Mapping[str, torch.Tensor]], Tensors]
"""Calls a module with named inputs, and gives its outputs by name."""


def forward_of(arguments: Arguments, loss: Training | None, root_hooks: bool = True) -> Forward:
    """The call that was captured. With `loss`, its one output is that built-in loss."""

    def forward(module: nn.Module, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        args, kwargs = arguments.call(inputs)
        if "use_cache" in list(inspect.signature(module.forward).parameters)[len(args) :]:
            kwargs["use_cache"] = False
        outputs = take_apart((module if root_hooks else module.forward)(*args, **kwargs))[0]
        if loss is None:
            return outputs
        return {LOSS: _built_in_loss(loss, outputs[str(loss.loss_output)], inputs[LABELS])}

    return forward


class _StayingWide(TorchFunctionMode):
    """Code that asks for float32, as transformers does before a loss, gets float64. PyTorch's
    softmax over a large vocabulary would otherwise lose the small terms of its sum."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(each: Any) -> Any:
            return torch.float64 if each is torch.float32 else each

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


def in_float64(forward: Forward) -> Forward:
    """The same call on widened copies, through which gradients reach the module's tensors."""

    def widened(tensors: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
        return {name: x.double() if x.is_floating_point() else x for name, x in tensors}

    def wide_forward(module: nn.Module, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        with holding(module, widened(named_tensors(module))), _StayingWide():
            return forward(module, widened(inputs.items()))

    return wide_forward


def _built_in_loss(training: Training, y: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    if training.loss == "mse":
        return functional.mse_loss(y, labels.to(y.dtype))
    y = y.movedim(1 if training.class_axis == 1 else -1, -1)
    if training.loss == "causal-lm":
        y, labels = y[..., :-1, :], labels[..., 1:]
    scores = y.reshape(-1, y.shape[-1])
    return functional.cross_entropy(scores, labels.reshape(-1).long(), ignore_index=IGNORED)


@contextmanager
def holding(module: nn.Module, state: Tensors) -> Iterator[None]:
    """Within the block, the module holds the tensors of `state` in place of its own of those names.
    If it assigns a new tensor to one of the names, that takes the old one's place in `state`."""
    own = dict(named_tensors(module))
    stand_ins = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    with ExitStack() as undo:
        for holder in State(module).holders:
            for value, assign in list(_places(holder)):
                if id(value) in stand_ins:
                    undo.callback(assign, value)
                    assign(stand_ins[id(value)])
        yield
        state.update((name, x) for name, x in named_tensors(module) if name in state)


def _places(holder: Any) -> Iterator[tuple[Any, Callable[[Any], object]]]:
    """Each value in a module, a container or a closure's cell, with what assigns another to it."""
    if isinstance(holder, nn.Module):
        for table in (holder._parameters, holder._buffers, vars(holder)):
            yield from _places(table)
    elif isinstance(holder, dict | list):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        yield from ((value, partial(holder.__setitem__, key)) for key, value in items)
    elif isinstance(holder, CellType):
        yield holder.cell_contents, partial(setattr, holder, "cell_contents")
    elif isinstance(getattr(holder, "__dict__", None), dict):
        yield from _places(vars(holder))


@contextmanager
def without_other_generators(module: nn.Module) -> Iterator[None]:
    """A graph cannot draw from Python's or numpy's generator, so the module must not either."""
    generators = Generators()
    yield
    if owner := generators.drawn_from():
        raise ModelError(
            f"{type(module).__name__} draws random numbers with {owner}'s generator when it runs, "
            "which a graph cannot do. Draw them with PyTorch, or pass them as inputs."
        )
