"""Compares a job with the module's own code, on the ranks and on the module's sharded weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from opgraph.errors import Error, InputError
from opgraph.evaluation.inputs import size_names
from opgraph.frontends.torch.arguments import BATCH
from opgraph.frontends.torch.capture.saving import left_as_it_was
from opgraph.frontends.torch.forward.balance_loss import balance_loss
from opgraph.frontends.torch.tensors import HALVES
from opgraph.ir.dims import Expr
from opgraph.ir.job import MICRO
from opgraph.names import some_of
from passes.graph.balance_loss import has_balance_loss
from runtime.torch_backend.checks import without_tf32
from runtime.torch_backend.tensors import take
from shardtune.models.oracle.comparison import FULL, HALF, Oracle, cut_to, with_noise
from shardtune.models.oracle.own_code import Forward, Tensors, holding
from shardtune.pytorch.steps.batches import Batch, Shapes, padded_to
from shardtune.pytorch.steps.captures import Capture
from shardtune.pytorch.steps.step import Step
from shardtune.pytorch.tensors.parameters import keep_gradient_sharded, local
from shardtune.pytorch.tensors.rules import reading_whole
from shardtune.pytorch.tensors.sharded import ShardedTensor
from shardtune.pytorch.world import World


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


def _oracle(module: nn.Module, step: Step, is_mixed: bool) -> Oracle:
    capture = step.capture
    is_half = is_mixed or any(x.dtype in HALVES for x in step.tensors.values())
    holder, precision = _Parts(step.tensors, step.world), HALF if is_half else FULL

    def by_row(module: nn.Module, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        with balance_loss(module, inputs.values(), by_row=True):
            return capture.forward(module, inputs)

    is_by_row = has_balance_loss(capture.graph) and MICRO in step.job_for(step.goal).graph.sizes
    forward = by_row if is_by_row else capture.forward
    return Oracle(
        module, capture.imported, capture.graph, forward, holder, precision, capture.export
    )


def _oracles(module: nn.Module, step: Step, is_mixed: bool) -> Iterator[Oracle]:
    """Code that mixes dtypes, as a float32 head on a bfloat16 base does, runs only in autocast."""
    yield _oracle(module, step, is_mixed)
    if step.goal.dtype != "float32":
        oracle = _oracle(module, step, True)
        yield replace(
            oracle, forward=torch.autocast(step.device.type, torch.bfloat16)(oracle.forward)
        )


@contextmanager
def _comparing(step: Step) -> Iterator[None]:
    """The module's own code may run within the block.

    In that code, an index that is out of range makes a GPU unusable for the rest of the process.
    So there the job, which survives that, sees the batch first.
    """
    if step.device.type == "cuda":
        copies = _Parts(step.tensors, step.world).copies(0, 0)
        replace(step, tensors=copies, late_faults=None, kernels_draw=True).forward()
    has_gradients = step.capture.guards.has_gradients
    with reading_whole(), without_tf32(step.device), torch.set_grad_enabled(has_gradients):
        yield


def check_step(module: nn.Module, step: Step) -> bool:
    """Raises a ModelError if the step's job is not the module. False if its batch shows nothing."""
    whole, goal = step.batch.whole(step.world.rank), step.goal
    # A part may be a tensor of inference mode, which takes no `requires_grad`.
    whole = {
        name: x.clone().requires_grad_(name in goal.input_gradients) for name, x in whole.items()
    }
    with _comparing(step):
        return any(
            oracle.check(partial(_planned, step), whole, goal.differentiated)
            for oracle in _oracles(module, step, goal.dtype != "float32")
        )


def check_batch_first(module: nn.Module, step: Step) -> None:
    """PyTorch's sequence layers take (time, batch, ...) by default. Joining such inputs along their
    first axis would make one rank's sequences the continuation of another's."""
    kinds = nn.RNNBase | nn.MultiheadAttention
    layers = {name: x for name, x in module.named_modules() if isinstance(x, kinds)}
    with_rows = [name for name in step.batch.parts if name not in step.batch.shared]
    if not (layers and with_rows and step.batch.parts[with_rows[0]].ndim > 1):
        return
    whole = step.batch.whole(step.world.rank)
    width = whole[with_rows[0]].shape[1]

    def watch(name: str, layer: Any, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[int(isinstance(layer, nn.MultiheadAttention))]
        sizes = tuple(x.shape[:2]) if isinstance(x, torch.Tensor) and x.ndim == 3 else ()
        if width > 1 and sizes == ((width, 1) if layer.batch_first else (1, width)):
            raise InputError(
                f"the layer '{name}' reads the first axis of the input '{with_rows[0]}' as time, "
                "but the ranks' batches are joined along that axis. Pass the batch first, and "
                "transpose it in `forward` or give the layer batch_first=True."
            )

    one_row = whole | {name: whole[name][:1] for name in with_rows}
    with ExitStack() as stack, reading_whole(), torch.no_grad():
        stack.enter_context(left_as_it_was(module))
        stack.enter_context(holding(module, _Parts(step.tensors, step.world).copies(0, 0)))
        for name, layer in layers.items():
            stack.enter_context(
                layer.register_forward_pre_hook(partial(watch, name), with_kwargs=True)
            )
        try:
            step.capture.forward(module, one_row)
        except Error:
            raise
        except Exception:  # One row may be too few for the module, which then shows nothing.
            return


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


def check_padding(module: nn.Module, step: Step, pad_token: int) -> bool:
    """Raises an InputError if padding the inputs changes the model's outputs or gradients. False
    if the batch shows nothing."""
    graph, padded = step.capture.graph, step.batch.padded
    refusal = f"the ranks pass {some_of(sorted(padded))} with different lengths, and "
    advice = " Pad every rank's batch to the same length."
    shapes = [step.batch.shapes, *step.batch.rank_shapes]
    for value in (value for value in graph.inputs if value.name in padded):
        for axis, dim in enumerate(value.shape):
            is_uneven = axis and len({each[value.name][axis] for each in shapes}) > 1
            if is_uneven and not isinstance(dim, Expr):
                raise InputError(f"{refusal}the model takes only one length at a time.{advice}")
    whole = step.batch.whole(step.world.rank)
    with _comparing(step):
        for oracle in _oracles(module, step, is_mixed=False):
            for short, long in _short_and_padded(oracle, step, whole, pad_token):
                forward = partial(_without_padding, oracle.forward, step.capture, _shapes(short))
                changed = oracle.changed_by(forward, long, short, step.goal.differentiated)
                if changed:
                    raise InputError(
                        f"{refusal}padding them changes {changed[0]}.{advice} A model of text "
                        "needs an attention mask, and a loss that ignores the label -100."
                    )
                if changed is not None:
                    return True
    return False


def _shapes(tensors: Tensors) -> Shapes:
    return {name: tuple(x.shape) for name, x in tensors.items()}


def _short_and_padded(
    oracle: Oracle, step: Step, whole: Tensors, pad_token: int
) -> Iterator[tuple[Tensors, Tensors]]:
    """A batch may be as long as the model allows, so it is cut first and then padded back. Much
    padding shows the most, but a cut in the middle may leave no label."""
    graph = step.capture.graph
    uneven = size_names([value for value in graph.inputs if value.name in step.batch.padded])
    for long in oracle.small_batches(whole):
        sizes = step.capture.sizes_for(_shapes(long)) or {}
        for share in (0.5, 0.95):
            lengths = {n: max(1, int(share * sizes[n])) for n in uneven if n != BATCH}
            short = cut_to(graph, long, sizes | lengths)
            yield short, {n: padded_to(n, x, long[n].shape, pad_token) for n, x in short.items()}


def _without_padding(
    forward: Forward, capture: Capture, short: Shapes, module: nn.Module, inputs: Tensors
) -> Tensors:
    """The outputs for padded inputs, as a rank would get them that had passed these shapes."""
    sizes = capture.sizes_for(_shapes(inputs)) or {}
    return {
        name: take(y, capture.rows.box(name, sizes, short, 0)) if name in capture.rows else y
        for name, y in forward(module, inputs).items()
    }
