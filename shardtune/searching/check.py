"""Checks what the devices computed against the unsharded model."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.build.rewrite import in_float64, without_dead_code
from opgraph.errors import InputError
from opgraph.evaluate import Arrays, evaluate
from opgraph.ir.graph import Graph, Phase
from opgraph.training.step import LOSS, training_step
from runtime.group import DeviceGroup, Shards, assemble
from shardtune.workload.workload import Workload

TOLERANCE = 1e-4
_NOISE = {"float32": 1e-3, "float64": 1e-9}
"""Rounding noise over the tolerance. A gradient that is truly zero is all noise, so it is measured
against this share of the largest gradient, and an update against this share of its weight."""

logger = logging.getLogger(__name__)


class Difference(NamedTuple):
    error: float
    where: str


def _largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    if array.dtype.kind != "f":
        array = array.astype(float)
    peak = max(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))


def _error(shards: Shards, want: np.ndarray, scale: float) -> float:
    """Every rank's copy counts. NaNs and infinities must be where the reference has them."""
    worst = 0.0
    for box, shard in shards:
        got, expected = box.select(shard, box), box.select(want)
        with np.errstate(all="ignore"):
            gaps = np.abs(
                np.subtract(got, expected, dtype=None if want.dtype.kind == "f" else float)
            )
        gap = gaps.max(initial=0)
        if np.isnan(gap):
            alike = (got == expected) | (np.isnan(got) & np.isnan(expected))
            gap = np.where(alike, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)).max()
        worst = max(worst, float(gap))
    return worst / scale if scale else worst


class Reference:
    """The unsharded results at one precision."""

    def __init__(self, graph: Graph, inputs: Arrays, precision: str) -> None:
        self._graph, self._inputs, self._noise = graph, inputs, _NOISE[precision]
        self.outputs, _, self._gradients = evaluate(
            without_dead_code(replace(graph, updates={})), inputs
        )
        self._scales = {name: _largest(array) for name, array in self._gradients.items()}

    def compare(self, group: DeviceGroup) -> Difference:
        """Take a step with the program that is loaded, and find its worst result."""
        [(outputs, gradients)] = group.run(self._inputs, self._graph.sizes, probe=True)
        found = [
            Difference(_error(outputs[name], want, _largest(want)), f"output '{name}'")
            for name, want in self.outputs.items()
        ]
        floor = self._noise * max(self._scales.values(), default=0)
        for name, want in self._gradients.items():
            error = _error(gradients[name], want, max(self._scales[name], floor))
            found.append(Difference(error, f"the gradient of '{name}'"))
        return max(found + self._compare_updates(group, gradients))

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
            for name, shards in group.state(list(news)).items():
                want, old = wanted[name], graph.weights[name].load()
                scale = max(_largest(want - old), self._noise * _largest(old))
                found.append(Difference(_error(shards, want, scale), f"the update of '{name}'"))
        return found


class Checker:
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
                raise InputError(f"the loss is {array} before any training, so it is not finite.")
            if array.dtype.kind == "f" and np.isnan(array).any():
                logger.warning(
                    "output '%s' has NaNs even unsharded; only their places are checked.", name
                )

    @cached_property
    def wide(self) -> Reference:
        return Reference(in_float64(self._graph), self._inputs, "float64")
