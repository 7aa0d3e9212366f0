"""The module's graph for one kind of call, and the guards under which that graph is the module."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.dynamic_first import prefer_dynamic
from opgraph.frontends.torch.arguments import Arguments, Form, named_inputs
from opgraph.frontends.torch.state import snapshot
from opgraph.frontends.torch.tensors import compute_dtype, named_tensors, owned_tensors
from opgraph.frontends.torch.tracing import Imported, float_dtype, import_module
from opgraph.ir.dims import Sizes, concrete
from opgraph.ir.graph import Graph
from opgraph.ir.guards import check_guards
from opgraph.ops.losses import CROSS_ENTROPY
from opgraph.serialize import graph_to_json
from opgraph.training.autodiff import is_linear_in_cotangent
from opgraph.training.step import LABELS, LOSS, Training, with_loss
from shardtune.models.oracle.own_code import Forward, forward_of
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.steps.batches import Shapes
from shardtune.pytorch.steps.decisions import Goal
from shardtune.pytorch.steps.output_rows import OutputRows

WRITTEN = "written/"
"""Before the name of a trained parameter, for the output that holds what `forward` writes to it."""


class Guards(NamedTuple):
    """Everything about a call, but for sizes and values, that could change the module's graph."""

    state: Mapping[str, object]
    form: Form
    dtypes: Mapping[str, torch.dtype]
    has_gradients: bool
    root_hooks: bool
    """The root's own hooks are a part of the graph. Otherwise PyTorch fires them around it."""
    loss: Training | None
    """If it is given, the graph ends with that built-in loss, which reads the input `labels`."""


def state_of(
    module: nn.Module, named: Iterable[tuple[str, torch.Tensor]], skip: Collection[str]
) -> dict[str, object]:
    """A buffer's values are fed to each step, so another buffer of the same type is no change.
    `named` are the module's `named_tensors`."""
    state = snapshot(module, skip)
    first: dict[int, str] = {}
    for name, x in named:
        if not isinstance(x, nn.Parameter):
            is_cache = x.grad_fn is not None
            state[name] = is_cache or (first.setdefault(id(x), name), x.shape, x.dtype)
    return state


@dataclass(eq=False)
class Capture:
    """One graph of the module, with the jobs that have been made from it."""

    guards: Guards
    arguments: Arguments
    imported: Imported
    graph: Graph
    """What jobs are made from: the imported graph with its loss, if that is a built-in one, and
    with outputs in place of its updates of trained parameters."""
    forward: Forward
    """Runs the module's own code on the same inputs."""
    export: Callable[[], object]
    """Captures the module once more."""
    constants: Mapping[str, torch.Tensor]
    """The values that the small buffers which are built into the graph had."""
    number: int = 0
    jobs: dict[Goal, RankJob] = field(default_factory=dict)
    checked: set[Hashable] = field(default_factory=set)
    """What has agreed with the module's own code on real data."""
    differentiated: tuple[str, ...] | None = None
    """The outputs on which the last backward pass started."""
    kept: tuple[str, ...] | None = None
    """The outputs that a training step gives, once that has been settled."""
    deferred: tuple[str, ...] = ()
    """The logits that a training step computes only on demand."""

    @cached_property
    def outputs(self) -> Mapping[str, tuple[torch.dtype, bool]]:
        """The dtype of each of the module's outputs, and whether it has a gradient."""
        if self.guards.loss:
            return {LOSS: (getattr(torch, self.graph.outputs[LOSS].dtype.name), True)}
        return self.imported.kinds

    @cached_property
    def logits(self) -> tuple[str, ...]:
        """The outputs that have an entry for each class of a cross-entropy."""
        classes = {n.inputs[0].shape[-1] for n in self.graph.nodes if n.op is CROSS_ENTROPY}
        return tuple(n for n in self.outputs if classes & {*self.graph.outputs[n].shape[1:]})

    @cached_property
    def written(self) -> tuple[str, ...]:
        return tuple(name for name in self.graph.outputs if name.startswith(WRITTEN))

    @cached_property
    def is_linear_in_cotangent(self) -> bool:
        return is_linear_in_cotangent(self.graph)

    @cached_property
    def digest(self) -> str:
        text = json.dumps(graph_to_json(self.graph), default=repr)
        return hashlib.sha256(text.encode()).hexdigest()

    def stale(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """The buffers that have changed since they were built into the graph. One that is still on
        the meta device has no values that could have."""
        return [
            name
            for name, old in self.constants.items()
            if not (tensors[name].is_meta or _equal(tensors[name], old.to(tensors[name].device)))
        ]

    def sizes_for(self, shapes: Shapes) -> dict[str, int] | None:
        """The dynamic sizes of a batch of these shapes, or None if the graph does not take it."""
        try:
            sizes = bind_sizes(self.graph.inputs, {n: _empty(s) for n, s in shapes.items()})
            check_guards(self.graph.guards, sizes)
        except InputError:
            return None
        return sizes if all(sizes.values()) else None

    def rebuild(self, outputs: Mapping[str, torch.Tensor]) -> Any:
        return outputs[LOSS] if self.guards.loss else self.imported.rebuild(outputs)

    @cached_property
    def rows(self) -> OutputRows:
        return OutputRows(self.graph)


def _empty(shape: Sequence[int], dtype: Any = bool) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def capture(module: nn.Module, guards: Guards, shapes: Shapes, varying: Collection[str]) -> Capture:
    """Export the module for a batch of these shapes, with as many sizes dynamic as it allows.

    The buffers named in `varying` are fed to each step, however small they are.
    """
    if 0 in (size for shape in shapes.values() for size in shape[:1]):
        raise InputError("the batch has no rows on any rank.")
    arrays = {
        name: _empty(shapes[name], compute_dtype(dtype))
        for name, dtype in guards.dtypes.items()
        if not (guards.loss and name == LABELS)
    }
    arguments = Arguments(named_inputs(arrays, compute_dtype(float_dtype(module))), guards.form)
    owned = owned_tensors(module)
    fed = {name: replace(owned[name], saved=True) for name in varying if name in owned}
    owned = {name: fed.get(each.name, each) for name, each in owned.items()}
    how = {"current_modes": True, "root_hooks": guards.root_hooks, "grad": guards.has_gradients}

    def export(static: Sizes, dynamic: Sizes) -> Imported:
        with _without_parameter_hooks(module):
            return import_module(module, arguments, static, dynamic, None, owned, **how)

    sizes = bind_sizes(arguments.inputs, arrays)
    imported = prefer_dynamic(export, sizes, list(sizes))
    graph, training = imported.graph, guards.loss
    if training:
        training = _for_labels(training, graph, shapes)
        graph = with_loss(graph, training)
    trained = {name for name in graph.updates if graph.weights[name].trainable}
    graph = replace(
        graph,
        outputs={
            **graph.outputs,
            **{WRITTEN + name: graph.updates[name] for name in sorted(trained)},
        },
        updates={name: value for name, value in graph.updates.items() if name not in trained},
    )
    constants = {
        name: torch.tensor(owned[name].load()).to(x.dtype) if x.is_meta else x.detach().clone()
        for name, x in named_tensors(module)
        if owned[name].name == name and name not in graph.weights and owned[name].may_be_built_in
        if x.grad_fn is None
    }
    forward = forward_of(arguments, training, guards.root_hooks)
    again = partial(export, sizes, {})
    arguments = replace(arguments, inputs=imported.graph.inputs)
    return Capture(guards, arguments, imported, graph.detached(), forward, again, constants)


@contextmanager
def _without_parameter_hooks(module: nn.Module) -> Iterator[None]:
    """PyTorch fires these itself, on the gradients that a step hands to autograd."""
    with ExitStack() as undo:
        for parameter in module.parameters():
            for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
                if hooks:
                    undo.callback(hooks.update, dict(hooks))
                    hooks.clear()
        yield


def _for_labels(training: Training, graph: Graph, shapes: Shapes) -> Training:
    """The run's loss, with the output that it reads and the axis on which that has its classes."""
    if LABELS not in shapes:
        raise InputError(f"the loss {training.loss} needs the input '{LABELS}'.")
    name = training.loss_output or (
        "logits" if "logits" in graph.outputs else next(iter(graph.outputs))
    )
    shape = concrete(graph.outputs[name].shape, graph.sizes) if name in graph.outputs else ()
    is_second = training.loss == "cross-entropy" and shapes[LABELS] != shape[:-1]
    return replace(training, loss_output=name, class_axis=1 if is_second else training.class_axis)
