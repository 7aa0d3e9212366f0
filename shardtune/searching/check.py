"""Checks what the devices computed against the unsharded model."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import hypot
from typing import NamedTuple

import numpy as np

from opgraph.build.rewrite import in_float64, without_dead_code
from opgraph.compare import error_scale, is_exact, ordinary_magnitude, relative_error
from opgraph.errors import InputError
from opgraph.evaluate import Arrays, evaluate
from opgraph.ir.graph import Graph, Phase
from opgraph.training.divergence import first_not_finite
from opgraph.training.step import LOSS, training_step
from runtime.group import DeviceGroup, Shards, assemble
from shardtune.workload.workload import Workload

TOLERANCE = 1e-4
_NOISE = {"float32": 1e-3, "float64": 1e-9}
"""Rounding noise over the tolerance. A gradient that is truly zero is all noise, so it is measured
against this share of the largest gradient, and an update against this share of its weight."""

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
        return f"{self.where} is off by {self.error:.1e}, in float64 too"


def _error(shards: Shards, want: np.ndarray, scale: np.ndarray) -> float:
    """The error of the worst shard. Every rank's copy counts."""
    return max(
        relative_error(box.select(shard, box), box.select(want), box.select(scale))
        for box, shard in shards
    )


def _length(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.ravel().astype(float)))


class Reference:
    """The unsharded results at one precision."""

    def __init__(self, graph: Graph, inputs: Arrays, precision: str) -> None:
        self._graph, self._inputs, self._noise = graph, inputs, _NOISE[precision]
        forward_state = {
            name: value
            for name, value in graph.updates.items()
            if name not in graph.probes and not graph.is_optimizer_state(name)
        }
        self.outputs, self._forward_state, self._gradients = evaluate(
            without_dead_code(replace(graph, updates=forward_state)), inputs
        )
        # The second term keeps a zero gradient's noise tolerable when all the others are huge.
        sizes = [ordinary_magnitude(array) for array in self._gradients.values()]
        self._gradient_floor = max(
            self._noise * ordinary_magnitude(sizes), _NOISE["float64"] * max(sizes, default=0)
        )

    def compare(self, group: DeviceGroup) -> Difference:
        """Take a step with the program that is loaded, and find its worst result."""
        [(outputs, gradients)] = group.run(self._inputs, self._graph.sizes, probe=True)
        found = [
            Difference(_error(outputs[name], want, error_scale(want)), f"output '{name}'")
            for name, want in self.outputs.items()
        ]
        for name, want in self._gradients.items():
            error = _error(gradients[name], want, error_scale(want, self._gradient_floor))
            found.append(Difference(error, f"the gradient of '{name}'"))
        found += self._compare_state(group, self._forward_state)
        return max(found + self._compare_updates(group, gradients))

    def precision_error(self, group: DeviceGroup) -> Difference:
        """Take a step with a program in bfloat16, and find what its rounding costs.

        Single elements of a gradient can be mostly noise at this precision, so the gradients count
        as one vector, by the length of its error. Integer outputs are left out: rounding may
        fairly change which of two close scores is the larger.
        """
        [(outputs, gradients)] = group.run(self._inputs, self._graph.sizes, probe=True)
        found = [
            Difference(_error(outputs[name], want, error_scale(want)), f"output '{name}'")
            for name, want in self.outputs.items()
            if not is_exact(want.dtype)
        ]
        pairs = self._gradients.items()
        if length := hypot(*(_length(want) for _, want in pairs)):
            error = hypot(*(_length(assemble(gradients[name]) - want) for name, want in pairs))
            found.append(Difference(np.inf if np.isnan(error) else error / length, "a gradient"))
        return max(found, default=Difference(0.0, ""))

    def _compare_state(self, group: DeviceGroup, wanted: Arrays) -> list[Difference]:
        """Compare weights that the step has changed, each relative to the size of its change."""
        found = []
        for name, want in wanted.items():
            old = self._graph.weights[name].load()
            with np.errstate(all="ignore"):
                change = want if is_exact(want.dtype) else np.asarray(want - old)
            scale = error_scale(change, self._noise * ordinary_magnitude(old))
            error = _error(group.state([name])[name], want, scale)
            found.append(Difference(error, f"the update of '{name}'"))
        return found

    def _compare_updates(
        self, group: DeviceGroup, gradients: Mapping[str, Shards]
    ) -> list[Difference]:
        """New weights and optimizer state must follow from the devices' own gradients. Comparing
        with the reference's would not do: Adam turns a tiny gradient's noise into a full step."""
        graph, found = self._graph, []
        updating = replace(
            graph, nodes=tuple(n for n in graph.nodes if n.origin.phase == Phase.UPDATE)
        )
        for weight, gradient in graph.probes.items():
            nodes = updating.needed_for([graph.updates[weight]])
            made = {value.name for node in nodes for value in node.outputs}
            news = {name: value for name, value in graph.updates.items() if value.name in made}
            update = Graph((gradient,), graph.weights, nodes, news)
            wanted = evaluate(update, {gradient.name: assemble(gradients[weight])}).outputs
            found += self._compare_state(group, wanted)
        return found


class Checker:
    """The references for one workload: `plain` in float32, and `wide` in float64 on demand."""

    def __init__(self, workload: Workload) -> None:
        """The reference comes from the model as it was imported, so the passes are checked too."""
        assert workload.inputs is not None
        self._inputs = workload.inputs
        self._graph = workload.imported
        if workload.training:
            self._graph = training_step(self._graph, workload.training)
        self.plain = Reference(self._graph, self._inputs, "float32")
        for name, array in self.plain.outputs.items():
            if workload.training and not np.isfinite(self.plain.outputs[LOSS]):
                found = first_not_finite(self._graph, {}, [self._inputs])
                raise InputError(
                    f"the loss is {array} before any training, so it is not finite."
                    + (f" The first value that was not finite is {found[1]}." if found else "")
                )
            if array.dtype.kind == "f" and np.isnan(array).any():
                logger.warning(
                    "output '%s' has NaNs even unsharded; only their places are checked.", name
                )

    @cached_property
    def wide(self) -> Reference:
        return Reference(in_float64(self._graph), self._inputs, "float64")
