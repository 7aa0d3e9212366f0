"""Takes two steps by the module's own code and by its graph, and compares all that they give.

That is every output, every gradient, and every change to a parameter or a buffer. The second step
shows what depends on the first, and has large cotangents, which show a backward pass that clips.

An error is the length of a difference over the length of the tensor. If it is above the tolerance,
the module's code runs again with weights that are a little off, to see how far rounding can move
that tensor. So a tie in a ReLU or a top-k is no false alarm, and neither is a gradient that is zero
in theory. PyTorch's CPU kernels may themselves lose digits in a long sum, as in the gradients of a
convolution over large images, so such a gradient may instead agree with the module's in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from math import inf, isfinite, sqrt
from typing import NamedTuple, Protocol

import torch
from torch import nn

from opgraph.errors import Error, InputError, ModelError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.frontends.torch.arguments import BATCH
from opgraph.frontends.torch.capture.saving import left_as_it_was
from opgraph.frontends.torch.draws import same_draws
from opgraph.frontends.torch.tracing import Imported
from opgraph.ir.dims import Sizes, concrete
from opgraph.ir.graph import Graph
from opgraph.ir.guards import check_guards
from opgraph.ops.experts import DISPATCH
from opgraph.training.step import GRADIENT
from shardtune.models.oracle.lines import differing_line
from shardtune.models.oracle.own_code import (
    Forward,
    Tensors,
    holding,
    in_float64,
    without_other_generators,
)
from shardtune.models.oracle.routers import LowestIndexFirst, MovedWeights

Planned = Callable[[Tensors, Tensors, int, Tensors], tuple[Tensors, Tensors]]
"""Takes a step of the graph, given the module's tensors, the inputs, dropout's counter and the
cotangents. It gives the outputs and the gradients, and changes the tensors as the step does."""
_Other = Callable[[Tensors, int, Tensors], tuple[Tensors, Tensors]]
"""The same for given inputs."""


class Precision(NamedTuple):
    tolerance: float
    noise: float
    """The share by which weights are moved to see what rounding can do."""


FULL, HALF = Precision(1e-4, 4e-6), Precision(0.04, 2**-7)
_COTANGENTS = (1.0, 1024.0)
_NOISY_RUNS, _MARGIN = 2, 4.0
"""An error passes if it is at most `_MARGIN` times the most that one of the noisy runs shows."""
_LEAST_GRADIENT = 1e-2
"""A gradient is measured against at least this share of the largest, element for element."""
_GRADIENT_OF = "the gradient of"
_ROWS, _LENGTH = 3, 64
"""Of the small batch. The module's own code runs it whole, on every rank."""


class Holder(Protocol):
    """How the module's tensors are held: whole in this process, or in parts on several ranks."""

    def copies(self, noise: float, seed: int) -> Tensors:
        """Of the module's tensors, which may be written to. Trained ones are autograd's leaves."""

    def is_untouched(self, copy: torch.Tensor) -> bool:
        """True only if it is certain that nothing has written to the copy."""

    def agree(self, numbers: list[float]) -> list[float]:
        """The same numbers on all ranks, so that they reach the same verdict."""


def with_noise(values: torch.Tensor, noise: float, seed: int) -> torch.Tensor:
    """The noise follows from the values, so that ranks which hold the same part get the same."""
    wide = _wide(values)
    return (wide + noise * wide * torch.sin(wide * (1e5 + 1234.5 * seed))).to(values.dtype)


def small_sizes(graph: Graph, sizes: Sizes) -> Iterator[Sizes]:
    """Of the start of a batch, then of a few whole rows, and then of all of it."""
    tried = []
    for rows, length in ((_ROWS, _LENGTH), (_ROWS, inf), (inf, inf)):
        small = {n: int(min(size, rows if n == BATCH else length)) for n, size in sizes.items()}
        try:
            check_guards(graph.guards, small)
        except InputError:
            continue
        if small not in tried:
            tried.append(small)
            yield small


def cut_to(graph: Graph, batch: Tensors, sizes: Sizes) -> Tensors:
    return {
        v.name: batch[v.name][tuple(map(slice, concrete(v.shape, sizes)))] for v in graph.inputs
    }


@dataclass
class Oracle:
    module: nn.Module
    imported: Imported
    graph: Graph
    """The imported graph, with any further inputs that `forward` takes."""
    forward: Forward
    holder: Holder
    precision: Precision
    export: Callable[[], object]
    """Captures the module once more. It serves only to find the line of a difference."""
    steps: int = len(_COTANGENTS)

    def check(self, planned: Planned, batch: Tensors, differentiated: Sequence[str]) -> bool:
        """Raises a ModelError if the graph differs from the module. It returns False if the batch
        shows nothing, because the module's own code fails on it or gives no finite loss."""
        for inputs in self.small_batches(batch):
            try:
                self._compare(planned, inputs, differentiated)
            except _Unusable:
                continue
            return True
        return False

    def small_batches(self, batch: Tensors) -> Iterator[Tensors]:
        for sizes in small_sizes(self.graph, self._sizes(batch)):
            yield cut_to(self.graph, batch, sizes)

    def outputs(self, inputs: Tensors) -> Tensors | None:
        """What the module's own code gives, or None if that fails."""
        with left_as_it_was(self.module), torch.no_grad():
            try:
                return self._own_step(self.holder.copies(0, 0), inputs, 0, ())[0]
            except _Unusable:
                return None

    def changed_by(
        self, forward: Forward, others: Tensors, inputs: Tensors, differentiated: Sequence[str]
    ) -> list[str] | None:
        """The results of one step on `inputs` that differ from those of `forward` on `others`.
        None if the inputs show nothing."""

        def other(state: Tensors, step: int, _: Tensors) -> tuple[Tensors, Tensors]:
            try:
                twin = replace(self, forward=forward)
                return twin._own_step(state, others, step, differentiated)[:2]
            except _Unusable:  # No output has this shape, so all of them count as changed.
                return dict.fromkeys(self.imported.kinds, torch.empty(0, 0, 0)), {}

        try:
            faults = replace(self, steps=1)._faults(inputs, differentiated, other)
        except _Unusable:
            return None
        return [what for _, what in faults]

    @property
    def _has_routers(self) -> bool:
        return any(node.op is DISPATCH for node in self.graph.nodes)

    def _sizes(self, inputs: Tensors) -> dict[str, int]:
        return bind_sizes(self.graph.inputs, inputs)  # type: ignore[arg-type]

    def _compare(self, planned: Planned, inputs: Tensors, differentiated: Sequence[str]) -> None:
        def by_graph(state: Tensors, step: int, cotangents: Tensors) -> tuple[Tensors, Tensors]:
            return planned(state, inputs, step, cotangents)

        faults = self._faults(inputs, differentiated, by_graph)
        if faults:
            (step, what), error = next(iter(faults.items()))
            more = f" {len(faults) - 1} more results differ." if len(faults) > 1 else ""
            size = f"by {error:.2g} of its size" if isfinite(error) else "in a NaN or its shape"
            raise ModelError(
                f"the captured graph of {type(self.module).__name__} is not the module: in step "
                f"{step + 1}, {what} differs from that of the module's own code {size}.{more}\n"
                + differing_line(lambda: self.outputs(inputs), self.export)
                + "`forward` must compute the same while torch.export traces it as when it runs."
            )

    def _faults(
        self, inputs: Tensors, differentiated: Sequence[str], other: _Other
    ) -> dict[tuple[int, str], float]:
        """The errors that are larger than rounding can explain."""
        errors = self._errors(inputs, differentiated, other)
        faults = {name: x for name, x in errors.items() if not x <= self.precision.tolerance}
        may_be_tie = self.precision is FULL and not isinstance(self.holder, MovedWeights)
        if faults and may_be_tie and self._has_routers:
            first, second = (replace(self, holder=MovedWeights(self.holder, n)) for n in range(2))
            given = inputs, differentiated, other
            return first._faults(*given) and second._faults(*given)
        on_cpu = self.precision is FULL and all(x.is_cpu for x in inputs.values())
        gradients = [name for name in faults if name[1].startswith(_GRADIENT_OF)]
        if gradients and on_cpu:
            with suppress(_Unusable):
                wide = replace(self, forward=in_float64(self.forward))
                errors = wide._errors(inputs, differentiated, other)
                right = {name for name in gradients if errors.get(name, inf) <= FULL.tolerance}
                faults = {name: x for name, x in faults.items() if name not in right}
        for seed in range(_NOISY_RUNS if faults else 0):
            spread = self._errors(inputs, differentiated, None, seed)
            faults = {n: x for n, x in faults.items() if not x <= _MARGIN * spread.get(n, 0)}
        return faults

    def _errors(
        self,
        inputs: Tensors,
        differentiated: Sequence[str],
        other: _Other | None,
        seed: int = 0,
    ) -> dict[tuple[int, str], float]:
        """Of each result of each step of `other`, or else of the module's code with noise."""
        noise = 0 if other else self.precision.noise
        theirs, ours = self.holder.copies(0, 0), self.holder.copies(noise, seed)
        errors: dict[tuple[int, str], float] = {}
        with left_as_it_was(self.module):
            for step in range(self.steps):
                if not other:  # Both runs of a step must start from the same Python state.
                    with left_as_it_was(self.module):
                        found = self._own_step(ours, inputs, step, differentiated)[:2]
                *wanted, cotangents = self._own_step(theirs, inputs, step, differentiated)
                if other:
                    found = other(ours, step, cotangents)
                rows = [
                    *self._output_rows(found[0], wanted[0], differentiated),
                    *self._gradient_rows(found[1], wanted[1]),
                    *self._change_rows(ours, theirs, noise, seed),
                ]
                del found, wanted
                ratios = self.holder.agree([error / (size or 1) for _, error, size in rows])
                errors |= {(step, row[0]): x for row, x in zip(rows, ratios, strict=True)}
        return errors

    def _own_step(
        self, state: Tensors, batch: Tensors, step: int, differentiated: Sequence[str]
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The outputs, the gradients, and the cotangents from which those came."""
        leaves = {n: x.detach().clone().requires_grad_(x.requires_grad) for n, x in batch.items()}
        sources = {name: x for name, x in state.items() if x.requires_grad and x.is_leaf}
        sources |= {GRADIENT + name: x for name, x in leaves.items() if x.requires_grad}
        draws = same_draws(self.imported, step, self._sizes(batch))
        try:
            with holding(self.module, state), without_other_generators(self.module), draws:
                inputs = {name: x.clone() for name, x in leaves.items()}
                with LowestIndexFirst() if self._has_routers else nullcontext():
                    outputs = self.forward(self.module, inputs)
                cotangents = {name: _cotangent(outputs[name], step) for name in differentiated}
                live = [name for name in differentiated if outputs[name].requires_grad]
                torch.autograd.backward([outputs[n] for n in live], [cotangents[n] for n in live])
        except Error:
            raise
        except Exception as error:
            raise _Unusable from error
        gradients = {name: x.grad for name, x in sources.items() if x.grad is not None}
        gradients = {name: x.to_dense() if x.is_sparse else x for name, x in gradients.items()}
        for source in sources.values():
            source.grad = None
        return {name: x.detach() for name, x in outputs.items()}, gradients, cotangents

    def _output_rows(
        self, found: Tensors, wanted: Tensors, differentiated: Sequence[str]
    ) -> Iterator[tuple[str, float, float]]:
        for name, ours in found.items():
            theirs, what = wanted.get(name), f"the output '{name}'"
            if theirs is None or theirs.shape != ours.shape:
                yield what, inf, 1
                continue
            if not theirs.ndim and name in differentiated and not theirs.isfinite():
                raise _Unusable
            # Rounding to half precision may fairly change a choice, and a metric that counts those.
            is_metric = not ours.is_floating_point() or not (ours.ndim or name in differentiated)
            if self.precision is FULL or not is_metric or "loss" in name:
                yield what, *_distance(ours, theirs)

    def _gradient_rows(self, found: Tensors, wanted: Tensors) -> list[tuple[str, float, float]]:
        """A gradient that one side lacks counts as zeros."""
        names = list({**wanted, **found})
        sizes = dict(zip(wanted, _norms(list(wanted.values())), strict=True))
        if not all(map(isfinite, sizes.values())):
            raise _Unusable
        largest = max((sizes[n] / sqrt(x.numel() or 1) for n, x in wanted.items()), default=0)
        # The difference takes the place of our gradient, so that there is no third copy.
        gaps = [
            found[n].sub_(wanted[n]) if n in found and n in wanted else {**wanted, **found}[n]
            for n in names
        ]
        return [
            (
                f"{_GRADIENT_OF} '{name.removeprefix(GRADIENT)}'",
                error,
                max(sizes.get(name, 0), _LEAST_GRADIENT * largest * sqrt(gap.numel())),
            )
            for name, gap, error in zip(names, gaps, _norms(gaps), strict=True)
        ]

    def _change_rows(
        self, ours: Tensors, theirs: Tensors, noise: float, seed: int
    ) -> Iterator[tuple[str, float, float]]:
        """A change is measured against itself, since it may be much smaller than the tensor."""
        is_untouched = self.holder.is_untouched
        lasting = self.graph.weights.keys() | self.module.state_dict().keys()  # no mere caches
        names = [n for n in theirs if not (is_untouched(theirs[n]) and is_untouched(ours[n]))]
        names = [name for name in names if name in lasting]
        starts = (self.holder.copies(noise, seed), self.holder.copies(0, 0)) if names else ({}, {})
        for name in names:
            what = f"the new value of '{name}'"
            if ours[name].shape != theirs[name].shape:
                yield what, inf, 1
                continue
            found, wanted, first, start = (
                _wide(each[name].detach()) for each in (ours, theirs, *starts)
            )
            error, change, size = _norms([found - first - wanted + start, wanted - start, start])
            rounding = (
                torch.finfo(theirs[name].dtype).eps if theirs[name].is_floating_point() else 0
            )
            if isfinite(change):
                yield what, error, max(change, 4 * size * rounding / self.precision.tolerance)


class _Unusable(Exception):
    """The module's own code fails on this batch, or gives a loss or gradient that is not finite."""


def _cotangent(output: torch.Tensor, step: int) -> torch.Tensor:
    """A fixed pattern of mixed signs. It draws no random number, which the module would notice."""
    scale = _COTANGENTS[step] if output.dtype != torch.float16 else 1  # float16 would overflow
    if not output.ndim:
        return torch.full_like(output, scale)
    pattern = torch.arange(output.numel(), device=output.device, dtype=torch.float64).mul(2.4).sin()
    return (scale * pattern / sqrt(output.numel() or 1)).reshape(output.shape).to(output.dtype)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _norms(tensors: list[torch.Tensor]) -> list[float]:
    return [float(norm) for norm in torch._foreach_norm(tensors)] if tensors else []


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[float, float]:
    """The lengths of the difference and of `theirs`, without what a mask has set to its extreme."""
    ours, theirs = _wide(ours).to(theirs.device), _wide(theirs)
    is_masked = ~(theirs.abs() < 1e30) & ~(ours.abs() < 1e30) & (ours.isnan() == theirs.isnan())
    ours, theirs = ours.masked_fill(is_masked, 0), theirs.masked_fill(is_masked, 0)
    error, size = _norms([ours - theirs, theirs])
    return error, size
