"""Says what an operator splits, in a model's own terms: batch, heads, output features."""

from __future__ import annotations

from collections.abc import Mapping

from scipy.cluster.hierarchy import DisjointSet

from opgraph.ir.graph import Node, Value
from strategy.layouts.batch import Place, factor_places
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan
from strategy.space.space import FactoredGraph


def _input_word(value: Value, dim: int, sizes: Mapping[str, int]) -> str:
    size = value.shape[dim]
    names = [name for name, bound in sizes.items() if bound == size and name != "batch"]
    if not isinstance(size, int) or dim == 0:
        return str(size) if not isinstance(size, int) else "batch"
    if "sequence" in names and not value.is_float:
        return "sequence"
    return "" if value.is_float else f"dimension {dim} of {value.name}"


class SplitWords:
    def __init__(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        """A word spreads to every factor that some operator splits together with its own."""
        self._graph = graph = plan.graph
        factored = FactoredGraph.of(graph)
        self._shapes, self._alike = factored.shapes, DisjointSet()
        for index in range(len(graph.nodes)):
            for places in factor_places(factored, index):
                for place in places:
                    self._alike.add(place)
                    self._alike.merge(places[0], place)
        self._words: dict[Place, str] = {}
        for value in graph.inputs:
            for dim in range(value.rank):
                self._name(value, dim, _input_word(value, dim, sizes))
        for node in graph.nodes:
            if node.op.name == "MatMul" and min(value.rank for value in node.inputs) > 3:
                self._name(node.outputs[0], 1, "heads")

    def _name(self, value: Value, dim: int, word: str) -> None:
        factors = self._shapes[value.name]
        first = sum(map(len, factors[:dim]))
        for place in ((value.name, first + index) for index in range(len(factors[dim]))):
            if word and place in self._alike:
                self._words.setdefault(self._alike[place], word)

    def _spread_word(self, value: Value, layout: Layout, axis: int) -> str | None:
        for number, axes in enumerate(layout.axes):
            place = value.name, number
            # A stand-in for a user's operator has no rule, so the factors may be other ones.
            if axis in axes and place in self._alike and layout.factors == self._shapes[value.name]:
                return self._words.get(self._alike[place])
        return None

    def _word(self, node: Node, sharding: Sharding, axis: int) -> str | None:
        pairs = zip(node.outputs + node.inputs, sharding.outputs + sharding.inputs, strict=True)
        splitting = [(v, layout) for v, layout in pairs if any(axis in a for a in layout.axes)]
        if not splitting:
            return None
        if word := self._spread_word(*splitting[0], axis):
            return word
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
