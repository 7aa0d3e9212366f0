"""Makes a new graph from an old one, node by node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opgraph.build.builder import Builder
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import Expr, substitute
from opgraph.ir.dtypes import FLOAT32, is_float
from opgraph.ir.graph import Graph, Node, Origin, Value
from opgraph.ir.tensor import Tensor

Replacement = Tensor | Sequence[Tensor] | None


class Rewriter(Builder):
    """A builder that starts with a graph's inputs and weights, and avoids the names in it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._inputs = list(graph.inputs)
        self._weights = dict(graph.weights)
        self._names = {*graph.values, *(node.name for node in graph.nodes)}

    def tensors(self, values: Iterable[Value]) -> list[Tensor]:
        return [Tensor(self, value) for value in values]

    def scalar(self, value: Value, any_rank: bool = False) -> Any:
        """The number in `value`, if it is a constant of rank 0, or with `any_rank` of one element;
        else None."""
        node = self.producer(value, "Constant")
        single = value.size == 1 if any_rank else value.rank == 0
        return node.attrs["values"][0] if node and single else None

    def keep(self, node: Node) -> tuple[Tensor, ...]:
        return self._append(node)

    def name_last(self, value: Value) -> None:
        """Make `value` the one result of the node that was added last."""
        self._append(replace(self._nodes.pop(), outputs=(value,)))

    def naming(self, label: str, origin: Origin) -> Any:
        """A context in which new nodes are named after `label` and have this origin."""
        return self._naming(label, origin)

    def attempt(self, node: Node, rule: Callable[[Rewriter, Node], Replacement]) -> Replacement:
        """Let a rule replace a node. The first node that it adds inherits the name."""
        self._names.discard(node.name)
        self._label, self._origin = node.name, node.origin
        return rule(self, node)

    def result(self, **changes: Any) -> Graph:
        built = self.finish({})
        return replace(
            self.graph, inputs=built.inputs, weights=built.weights, nodes=built.nodes, **changes
        )


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def rewrite(graph: Graph, rule: Callable[[Rewriter, Node], Replacement]) -> Graph:
    """Offer each node, in order and with its inputs already rewritten, to `rule`.

    The rule returns what replaces the node's outputs, or, having added nothing, None to keep it.
    If every node is kept, the result is `graph` itself.
    """
    builder = Rewriter(graph)
    replaced: dict[str, Value] = {}
    for node in graph.nodes:
        if any(value.name in replaced for value in node.inputs):
            node = replace(node, inputs=tuple(replaced.get(v.name, v) for v in node.inputs))
        result = builder.attempt(node, rule)
        if result is None:
            builder.keep(node)
            continue
        for old, new in zip(node.outputs, as_tuple(result), strict=True):
            assert old.type == new.value.type, f"{node.name} became {new.value.type}"
            replaced[old.name] = new.value
    if not replaced:
        return graph
    # A new value takes the name of the one that it replaces, which users may know.
    names = {new.name: old for old, new in replaced.items() if new.name not in graph.values}

    def final(value: Value) -> Value:
        value = replaced.get(value.name, value)
        return replace(value, name=names[value.name]) if value.name in names else value

    built = builder.result()
    touched = {*replaced, *names}

    def renamed(node: Node) -> Node:
        if touched.isdisjoint(value.name for value in node.inputs + node.outputs):
            return node
        inputs, outputs = tuple(map(final, node.inputs)), tuple(map(final, node.outputs))
        return Node(node.name, node.op, inputs, outputs, node.attrs, node.origin)

    return replace(
        map_values(replace(built, nodes=()), final), nodes=tuple(map(renamed, built.nodes))
    )


def map_values(
    graph: Graph,
    function: Callable[[Value], Value],
    attrs: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda attrs: attrs,
) -> Graph:
    """Change every value, and perhaps every node's attributes, keeping the structure."""

    def each(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(map(function, values))

    def named(values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: function(value) for name, value in values.items()}

    return replace(
        graph,
        inputs=each(graph.inputs),
        weights={name: replace(w, value=function(w.value)) for name, w in graph.weights.items()},
        nodes=tuple(
            Node(n.name, n.op, each(n.inputs), each(n.outputs), attrs(n.attrs), n.origin)
            for n in graph.nodes
        ),
        outputs=named(graph.outputs),
        updates=named(graph.updates),
        gradients=named(graph.gradients),
    )


def without_dead_code(graph: Graph) -> Graph:
    """Drop the nodes and weights on which no result depends. Inputs stay."""
    nodes = graph.needed_for(graph.results)
    read = {v.name for node in nodes for v in node.inputs} | {v.name for v in graph.results}
    weights = {
        name: weight
        for name, weight in graph.weights.items()
        if name in read or name in graph.updates
    }
    if len(nodes) == len(graph.nodes) and len(weights) == len(graph.weights):
        return graph
    return replace(graph, nodes=nodes, weights=weights)


def with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Make these symbolic sizes static. The guards must hold at them."""
    guards = (replace(guard, size=substitute(guard.size, sizes)) for guard in graph.guards)
    return map_values(
        replace(graph, guards=tuple(g for g in guards if isinstance(g.size, Expr))),
        lambda value: replace(value, shape=tuple(substitute(dim, sizes) for dim in value.shape)),
        lambda attrs: bind_attrs(attrs, sizes),
    )


def with_floats_of(graph: Graph, least: np.dtype) -> Graph:
    """The same computation, with every narrower floating-point type widened to `least`."""

    def is_narrow(dtype: Any) -> bool:
        return is_float(dtype) and np.dtype(dtype).itemsize < least.itemsize

    def widened(attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        if inner := {key: value for key, value in attrs.items() if isinstance(value, Graph)}:
            return {**attrs, **{key: with_floats_of(each, least) for key, each in inner.items()}}
        keys = [key for key in ("dtype", "word") if key in attrs and is_narrow(attrs[key])]
        if not keys:
            return attrs
        kept = {key: value for key, value in attrs.items() if key != "saturate"}
        return kept | dict.fromkeys(keys, least.name)

    return map_values(
        graph, lambda v: replace(v, dtype=least) if is_narrow(v.dtype) else v, widened
    )


def in_float32(graph: Graph) -> Graph:
    return with_floats_of(graph, FLOAT32)


def in_float64(graph: Graph) -> Graph:
    return with_floats_of(graph, np.dtype("float64"))
