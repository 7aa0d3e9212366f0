"""Compares a job with the module's own code, on the ranks and on the module's sharded weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from opgraph.errors import InputError
from opgraph.frontends.torch.arguments import BATCH
from opgraph.ir.dims import Expr
from opgraph.names import some_of
from shardtune.models.oracle.comparison import FULL, HALF, Oracle, cut_to, distance, with_noise
from shardtune.models.oracle.own_code import Tensors
from shardtune.pytorch.steps.batches import Batch, padded_to
from shardtune.pytorch.steps.step import Step
from shardtune.pytorch.tensors.parameters import keep_gradient_sharded, local
from shardtune.pytorch.tensors.rules import reading_whole
from shardtune.pytorch.tensors.sharded import ShardedTensor
from shardtune.pytorch.world import World

_PADDING = 3
"""Positions that are added to see whether padding changes anything."""


@dataclass
class _Parts:
    """Copies of a module's tensors. A parameter's copy takes no memory until it is written to."""

    tensors: Mapping[str, torch.Tensor]
    world: World

    def copies(self, noise: float, seed: int) -> Tensors:
        return {
            name: self._copy(x, noise if x.is_floating_point() else 0, seed)
            for name, x in self.tensors.items()
            if x.grad_fn is None
        }

    def _copy(self, x: torch.Tensor, noise: float, seed: int) -> torch.Tensor:
        if not isinstance(x, nn.Parameter):
            return x.detach().clone()
        values = with_noise(local(x), noise, seed) if noise else local(x)
        if not isinstance(x, ShardedTensor):
            return nn.Parameter(values.clone(), x.requires_grad)
        copy = nn.Parameter(
            ShardedTensor(replace(x.part, values=values, is_borrowed=True)), x.requires_grad
        )
        if x.requires_grad:  # All ranks run the same batch, so their gradients are equal.
            keep_gradient_sharded(copy)
        return copy

    def is_untouched(self, copy: torch.Tensor) -> bool:
        return isinstance(copy, ShardedTensor) and copy.part.is_borrowed

    def agree(self, numbers: list[float]) -> list[float]:
        return self.world.gather(numbers)[0]


def _oracle(module: nn.Module, step: Step) -> Oracle:
    capture, halves = step.capture, (torch.bfloat16, torch.float16)
    is_half = step.goal.dtype != "float32" or any(x.dtype in halves for x in step.tensors.values())
    holder, precision = _Parts(step.tensors, step.world), HALF if is_half else FULL
    return Oracle(
        module, capture.imported, capture.graph, capture.forward, holder, precision, capture.export
    )


def _whole_batch(step: Step) -> Tensors:
    whole = step.batch.whole(step.world.rank)
    return {name: x.requires_grad_(name in step.goal.input_gradients) for name, x in whole.items()}


def check_step(module: nn.Module, step: Step) -> bool:
    """Raises a ModelError if the step's job is not the module. False if its batch shows nothing."""
    differentiated = step.goal.differentiated
    with reading_whole(), torch.set_grad_enabled(step.capture.guards.has_gradients):
        return _oracle(module, step).check(
            partial(_planned, step), _whole_batch(step), differentiated
        )


def _planned(
    model: Step, state: Tensors, inputs: Tensors, counter: int, cotangents: Tensors
) -> tuple[Tensors, Tensors]:
    """A step like `model`, on other tensors. It leaves the capture's expectations as they were."""
    batch, capture = Batch.replicated(inputs, model.world.size), model.capture
    sizes, expected = capture.sizes_for(batch.shapes), capture.differentiated
    assert sizes is not None
    step = replace(model, batch=batch, sizes=sizes, tensors=state, counter=counter)
    outputs = step.forward()
    gradients = step.backward(cotangents) if cotangents else {}
    capture.differentiated = expected
    return outputs, gradients


def check_padding(module: nn.Module, step: Step) -> bool:
    """Raises an InputError if the model's outputs change when its inputs are padded. False if
    the batch shows nothing."""
    graph, padded = step.capture.graph, step.batch.padded
    refusal = f"the ranks pass {some_of(sorted(padded))} with different lengths, and "
    advice = " Pad every rank's batch to the same length."
    shapes = [step.batch.shapes, *step.batch.rank_shapes]
    for value in (value for value in graph.inputs if value.name in padded):
        for axis, dim in enumerate(value.shape):
            is_uneven = axis and len({each[value.name][axis] for each in shapes}) > 1
            if is_uneven and not isinstance(dim, Expr):
                raise InputError(f"{refusal}the model takes only one length at a time.{advice}")
    oracle = _oracle(module, step)
    with reading_whole():
        for long in oracle.small_batches(_whole_batch(step)):
            # The batch may be as long as the model allows, so it is cut first and padded back.
            sizes = step.capture.sizes_for({name: tuple(x.shape) for name, x in long.items()}) or {}
            sizes = {
                n: s if n == BATCH else max(s - _PADDING, (s + 1) // 2) for n, s in sizes.items()
            }
            short = cut_to(graph, long, sizes)
            long = {name: padded_to(name, x, long[name].shape) for name, x in short.items()}
            if (changed := _changed_outputs(oracle, short, long)) is None:
                continue
            if changed:
                raise InputError(
                    f"{refusal}padding them changes {some_of(changed)}.{advice} A "
                    "model of text needs an attention mask, and a loss that ignores the label -100."
                )
            return True
    return False


def _changed_outputs(oracle: Oracle, short: Tensors, long: Tensors) -> list[str] | None:
    """The outputs that differ between the two batches, or None if the short one shows nothing."""
    wanted, found = oracle.outputs(short), oracle.outputs(long)
    if wanted is None or not all(x.isfinite() for x in wanted.values() if not x.ndim):
        return None
    if found is None:
        return list(wanted)
    errors = []
    for name, theirs in wanted.items():
        error, size = distance(found[name][tuple(map(slice, theirs.shape))], theirs)
        errors.append(error / (size or 1))
    verdicts = zip(wanted, oracle.holder.agree(errors), strict=True)
    return [name for name, error in verdicts if not error <= oracle.precision.tolerance]
