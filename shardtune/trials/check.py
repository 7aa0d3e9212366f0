"""Checks what the devices computed against the unsharded model."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property, partial
from math import hypot
from typing import NamedTuple

import numpy as np

from opgraph.build.rewrite import in_float64
from opgraph.errors import InputError
from opgraph.evaluation.compare import (
    bands_of,
    error_in,
    is_exact,
    magnitude_in,
    ordinary_magnitude,
)
from opgraph.ir.graph import Weight
from opgraph.ir.sources import InMemory
from opgraph.training.divergence import first_not_finite
from opgraph.training.step import LOSS, training_step
from passes.graph.balance_loss import balance_loss, has_balance_loss
from runtime.group import DeviceGroup
from shardtune.models.memory_needs import fits_this_process
from shardtune.models.workload import Workload
from shardtune.trials.comparing import Comparison
from shardtune.trials.reference import Reference, Terms, terms_of_gradients

TOLERANCE = 1e-4
_NOISE = {"float32": 1e-3, "float64": 1e-9}
"""Rounding noise over the tolerance. A gradient that is truly zero is all noise, so it is measured
against this share of the largest gradient, and an update against this share of its weight."""
TOLERANCE_IN_BFLOAT16, _MARGIN = 0.1, 4.0
"""A tensor's error in bfloat16 must be within the first, or within `_MARGIN` times what rounding
the weights alone does to it. The latter is larger where a ReLU or a router is close to a tie."""
_LEAST_IN_BFLOAT16 = 1e-3
"""A gradient is measured against at least this share of the length of all gradients together."""
_ZERO, _STEP_OF_BFLOAT16 = 1e-6, 2**-8
"""A gradient below the first share of that length is zero in theory, as that of a key's bias is.
What is left of it is the rounding of its terms, each of which may be off by the second share."""
_NAMES = {"outputs": "output '{}'", "gradients": "the gradient of '{}'"}

logger = logging.getLogger(__name__)


class Difference(NamedTuple):
    """The error of one result, as `relative_error` measures it, and which result that is."""

    error: float
    where: str

    @property
    def may_be_rounding(self) -> bool:
        """Whether the error is too large, but is excused if it does not show in float64.

        A NaN or an infinity is never excused: users compute in float32, and would get it.
        """
        return TOLERANCE < self.error < np.inf

    def __str__(self) -> str:
        if self.error == np.inf:
            return f"{self.where} differs from the unsharded model's in a NaN or an infinity"
        return f"{self.where} is off by {self.error:.1e}"


class Rounding(NamedTuple):
    error: float
    """The largest of an output, or that of all gradients as one vector."""
    fault: Difference | None
    """The worst tensor whose error is more than rounding explains."""


def _worst(group: DeviceGroup, reference: Reference, noise: float) -> Difference:
    """Take a step with the program that is loaded, and find its worst result."""
    with group.recording(reference.inputs, reference.step.sizes):
        comparison = Comparison(group, reference)
        outputs, gradients = comparison.errors("outputs"), comparison.errors("gradients")
        changes = comparison.changes()
    # The second term keeps a zero gradient's noise tolerable when all the others are huge.
    sizes = list(map(magnitude_in, gradients.values()))
    floor = max(noise * ordinary_magnitude(sizes), _NOISE["float64"] * max(sizes, default=0))
    found = [Difference(error_in(x), f"output '{name}'") for name, x in outputs.items()]
    for name, bands in gradients.items():
        found.append(Difference(error_in(bands, floor), f"the gradient of '{name}'"))
    for name, change in changes.items():
        error = error_in(change.errors, noise * magnitude_in(change.before))
        found.append(Difference(error, f"the update of '{name}'"))
    return max(found)


class Checker:
    """The references for one workload: one in float32, and one in float64 on demand.

    Each method takes a step with the program that the group holds.
    """

    def __init__(self, workload: Workload) -> None:
        """The reference comes from the model as it was imported, so the passes are checked too."""
        assert workload.inputs is not None
        step, inputs, self._workload = workload.imported, workload.inputs, workload
        if workload.training:
            step = training_step(step, workload.training)
        self._plain = Reference(step, inputs)
        if workload.training and not np.isfinite(loss := self._plain.output(LOSS)):
            self.close()
            found = first_not_finite(step, {}, [inputs]) if fits_this_process(step) else None
            raise InputError(
                f"the loss is {loss} before any training, so it is not finite."
                + (f" The first value that was not finite is {found[1]}." if found else "")
            )
        for name, value in step.outputs.items():
            if value.is_float and np.isnan(self._plain.output(name).max(initial=0)):
                if np.isnan(np.fmax.reduce(self._plain.output(name), axis=None)):
                    self.close()
                    raise InputError(
                        f"output '{name}' is all NaN even unsharded, so no plan could be checked. "
                        "Give --inputs on which the model computes numbers."
                    )
                logger.warning(
                    "output '%s' has NaNs even unsharded; only their places are checked.", name
                )

    @cached_property
    def _wide(self) -> Reference:
        return Reference(in_float64(self._plain.step), self._plain.inputs)

    @cached_property
    def _by_row(self) -> Checker:
        model = balance_loss(self._workload.imported, has_micro_batches=True)
        return Checker(replace(self._workload, imported=model))

    def for_micro_batches(self, count: int) -> Checker:
        """With several, a balance loss is that of each row, and so it is in the references."""
        return self._by_row if count > 1 and has_balance_loss(self._workload.imported) else self

    def close(self) -> None:
        """Remove the references' files."""
        self._plain.close()
        for name in vars(self).keys() & {"_wide", "_moved", "_by_row"}:
            getattr(self, name).close()

    def difference(self, group: DeviceGroup) -> Difference:
        return _worst(group, self._plain, _NOISE["float32"])

    def difference_in_float64(self, group: DeviceGroup) -> Difference:
        return _worst(group, self._wide, _NOISE["float64"])

    def rounding(self, group: DeviceGroup) -> Rounding:
        """What the rounding of a program in bfloat16 costs, and whether that is all that it costs.

        Single elements of a gradient can be mostly noise at this precision, so a gradient counts by
        the length of its error. Integer outputs are left out: rounding may fairly change which of
        two close scores is the larger.
        """
        step = self._plain.step
        with group.recording(self._plain.inputs, step.sizes):
            comparison = Comparison(group, self._plain)
            outputs, lengths = comparison.errors("outputs"), comparison.gradient_lengths()
        errors = {
            ("outputs", name): error_in(bands)
            for name, bands in outputs.items()
            if not is_exact(step.outputs[name].dtype)
        }
        overall = list(errors.values())
        if length := hypot(*(length for _, length in lengths.values())):
            overall.append(hypot(*(error for error, _ in lengths.values())) / length)
        sizes = {name: self._scale(name, *each, length) for name, each in lengths.items()}
        errors |= {("gradients", name): error / sizes[name] for name, (error, _) in lengths.items()}
        faults = [
            Difference(np.inf if np.isnan(error) else error, _NAMES[kind].format(name))
            for (kind, name), error in errors.items()
            if not error <= TOLERANCE_IN_BFLOAT16
            and not error <= _MARGIN * self._sensitivity(kind, name, sizes.get(name, 1.0))
        ]
        worst = max((np.inf if np.isnan(error) else error for error in overall), default=0.0)
        return Rounding(worst, max(faults, default=None))

    def _scale(self, name: str, error: float, size: float, length: float) -> float:
        """What a gradient's error is measured against. `length` is that of all gradients.

        A bias's gradient is a sum over rows, whose terms may cancel while their errors do not. So
        it counts as no shorter than its terms, which is what terms of random signs add up to.
        """
        scale = max(size, _LEAST_IN_BFLOAT16 * length) or 1.0
        if error <= TOLERANCE_IN_BFLOAT16 * scale:  # Finding the terms takes another step.
            return scale
        terms = self._terms.get(name, Terms(0.0, length))
        of_zero = _STEP_OF_BFLOAT16 * terms.uncancelled / TOLERANCE_IN_BFLOAT16
        return max(scale, terms.length, of_zero if size <= _ZERO * length else 0.0)

    @cached_property
    def _terms(self) -> dict[str, Terms]:
        return terms_of_gradients(self._plain.step, self._plain.inputs)

    def _sensitivity(self, kind: str, name: str, size: float) -> float:
        """How far a result moves in float32 when each weight is off by one step of bfloat16."""
        if kind == "gradients":
            gap = np.subtract(self._moved.gradient(name), self._plain.gradient(name))
            return float(np.linalg.norm(gap.ravel())) / size
        return error_in(bands_of(self._moved.output(name), self._plain.output(name)))

    @cached_property
    def _moved(self) -> Reference:
        def moved(weight: Weight) -> np.ndarray:
            values = weight.load()
            return (values + 2**-7 * values * np.sin(1e5 * values)).astype(values.dtype)

        step = self._plain.step
        sources = {
            name: InMemory(partial(moved, weight))
            for name, weight in step.weights.items()
            if weight.value.is_float and not step.is_optimizer_state(name)
        }
        return Reference(step.with_sources(sources), self._plain.inputs)
