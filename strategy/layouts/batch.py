"""Follows the batch dimension of the inputs through a graph, by way of the factor rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from opgraph.ir.dims import Dim
from opgraph.ir.graph import Graph, Value
from strategy.layouts.factoring import FactoredGraph

Place = tuple[str, int]
"""A value, and the number of one of its factors."""


def factor_places(factored: FactoredGraph, index: int) -> list[list[Place]]:
    """For each factor of a node, the factors of values that it splits."""
    node, factoring = factored.graph.nodes[index], factored.factorings[index]
    places: list[list[Place]] = [[] for _ in factoring.factors]
    operands = zip(factoring.inputs + factoring.outputs, node.inputs + node.outputs, strict=True)
    for operand, value in operands:
        for number, part in enumerate(part for parts in operand for part in parts):
            if part.factor is not None:
                places[part.factor].append((value.name, number))
    return places


def linked_places(
    factored: FactoredGraph, starts: Iterable[Place], also: Iterable[list[Place]] = ()
) -> set[Place]:
    """Everywhere that these factors reappear. `also` has further places that belong together."""
    links: dict[Place, list[list[Place]]] = {}
    of_nodes = (factor_places(factored, index) for index in range(len(factored.graph.nodes)))
    for places in chain(*of_nodes, also):
        for place in places:
            links.setdefault(place, []).append(places)
    linked = set(starts)
    waiting = list(linked)
    while waiting:
        found = {place for places in links.get(waiting.pop(), ()) for place in places} - linked
        linked |= found
        waiting += found
    return linked


def batch_size(graph: Graph) -> Dim:
    """The size that most inputs have in their first dimension. One that is 1 is broadcast."""
    sizes = Counter(value.shape[0] for value in graph.inputs if value.rank and value.shape[0] != 1)
    return sizes.most_common(1)[0][0] if sizes else 1


def batched_inputs(graph: Graph) -> list[Value]:
    size = batch_size(graph)
    return [value for value in graph.inputs if value.shape[:1] == (size,)]
