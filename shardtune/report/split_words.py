"""Says what an operator splits, in a model's own terms: batch, heads, output features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from opgraph.ir.graph import Node, Phase, Value
from opgraph.ops.micro_batches import MICRO_BATCH
from strategy.layouts.batch import Place, factor_places
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan

_OF_HEADS = ("MatMul", "Attention")


def _input_word(value: Value, dim: int, sizes: Mapping[str, int]) -> str:
    size = value.shape[dim]
    names = [name for name, bound in sizes.items() if bound == size and name != "batch"]
    if not isinstance(size, int) or dim == 0:
        return str(size) if not isinstance(size, int) else "batch"
    if "sequence" in names and not value.is_float:
        return "sequence"
    return "" if value.is_float else f"dimension {dim} of {value.name}"


class SplitWords:
    """Names the factors of a plan's forward values.

    A word spreads to every factor that some operator splits together with its own.
    """

    def __init__(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        self._graph = graph = plan.graph
        forward = tuple(node for node in graph.nodes if node.origin.phase == Phase.FORWARD)
        factored = FactoredGraph.of(replace(graph, nodes=forward))
        self._shapes = factored.shapes
        self._links: dict[Place, list[list[Place]]] = {}
        for index in range(len(forward)):
            for places in factor_places(factored, index):
                for place in places:
                    self._links.setdefault(place, []).append(places)
        self._words: dict[Place, str] = {}
        for value in graph.inputs:
            for dim in range(value.rank):
                self._name(value, dim, _input_word(value, dim, sizes))
        self._batch = {self._words.get((value.name, 0)) for value in graph.inputs} - {None}
        """Its word is its own name if it is dynamic."""
        for node in forward:
            if node.op is MICRO_BATCH:
                self._name(node.outputs[0], node.attrs["axis"], "batch")
                self._batch.add("batch")
        for node in forward:
            if node.op.name in _OF_HEADS and min(value.rank for value in node.inputs[:2]) > 3:
                self._name(node.outputs[0], 1, "heads")

    def _name(self, value: Value, dim: int, word: str) -> None:
        factors = self._shapes[value.name]
        first = sum(map(len, factors[:dim]))
        waiting = [(value.name, first + index) for index in range(len(factors[dim]))]
        while word and waiting:
            if (place := waiting.pop()) not in self._words:
                self._words[place] = word
                waiting += (other for places in self._links.get(place, ()) for other in places)

    def _spread_words(self, node: Node, sharding: Sharding, axis: int) -> Iterator[str | None]:
        """For each value that the axis splits, the outputs first."""
        pairs = zip(node.outputs + node.inputs, sharding.outputs + sharding.inputs, strict=True)
        for value, layout in pairs:
            # A stand-in for a user's operator has no rule, so the factors may be other ones.
            is_known = layout.factors == self._shapes[value.name]
            for number in (number for number, axes in enumerate(layout.axes) if axis in axes):
                yield self._words.get((value.name, number)) if is_known else None

    def splits_batch(self, node: Node, sharding: Sharding, axis: int) -> bool:
        return next(self._spread_words(node, sharding, axis), None) in self._batch

    def _word(self, node: Node, sharding: Sharding, axis: int) -> str | None:
        if not (words := list(self._spread_words(node, sharding, axis))):
            return None
        if words[0]:
            return words[0]
        output = sharding.outputs[0]
        weighted = any(value.name in self._graph.weights for value in node.inputs)
        kind = node.op.name if weighted else ""
        dim = next((d for d, axes in enumerate(output.dim_axes) if axis in axes), None)
        if dim is None:
            summed = {"MatMul": "input features", "Conv": "input channels", "Gather": "table rows"}
            return summed.get(kind, "the reduced dimension")
        if kind == "Conv" and dim == 1:
            return "output channels"
        rank = len(output.factors)
        if dim == rank - 1 and kind in ("MatMul", "Gather"):
            return "output features"
        return "features" if dim == rank - 1 and rank in (2, 3) else f"dimension {dim}"

    def describe(self, node: Node, sharding: Sharding) -> str:
        ways: dict[str, int] = {}
        for axis, size in enumerate(sharding.outputs[0].mesh):
            if size > 1 and (word := self._word(node, sharding, axis)):
                ways[word] = ways.get(word, 1) * size
        parts = sorted(f"{word} split {count} ways" for word, count in ways.items())
        return ", ".join(parts) or "not split"
