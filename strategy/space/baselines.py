"""Well-known kinds of plan, as restrictions of a space."""

from __future__ import annotations

from math import prod

from opgraph.ir.graph import Phase
from strategy.layouts.layout import Layout
from strategy.space.space import FactoredGraph, Space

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


def _batch_places(factored: FactoredGraph) -> set[Place]:
    """Everywhere that the first dimension of an input reappears."""
    links: dict[Place, list[list[Place]]] = {}
    for index in range(len(factored.graph.nodes)):
        for places in factor_places(factored, index):
            for place in places:
                links.setdefault(place, []).append(places)
    batch = {(value.name, 0) for value in factored.graph.inputs if value.rank}
    waiting = list(batch)
    while waiting:
        found = {place for places in links.get(waiting.pop(), ()) for place in places} - batch
        batch |= found
        waiting += found
    return batch


def data_parallel(space: Space) -> dict[int, list[int]]:
    """Split the batch wherever it appears, and nothing else. Update nodes and the state that only
    they read are left free: whether they may be split is for `shard-optimizer` to say."""
    batch = _batch_places(space.factored)

    def splits(name: str, layout: Layout) -> set[bool]:
        return {(name, number) in batch for number, axes in enumerate(layout.axes) if axes}

    allowed = {}
    for variable, node in enumerate(space.graph.nodes):
        if node.origin.phase == Phase.UPDATE:
            continue
        kinds: dict[frozenset[bool], list[int]] = {}
        for number, choice in enumerate(space.choices[variable]):
            pairs = zip(node.inputs + node.outputs, choice.inputs + choice.outputs, strict=True)
            kind = frozenset().union(*(splits(value.name, layout) for value, layout in pairs))
            kinds.setdefault(kind, []).append(number)
        by_batch, whole = kinds.get(frozenset([True]), []), kinds[frozenset()]
        # A mask may be needed whole, and is cheaper to compute everywhere than to gather.
        optional = not by_batch or not node.outputs[0].is_float
        allowed[variable] = by_batch + whole if optional else by_batch
    for name in space.graph.weights.keys() - space.graph.updates.keys():
        allowed[space.held[name].variable] = [0]  # replicated
    return allowed


def sharded_state(space: Space, weights: bool) -> dict[int, list[int]]:
    """Hold the optimizer's state, and with `weights` the weights too, in the smallest shards.

    An optimizer without state splits its update instead.
    """
    graph, allowed = space.graph, {}
    for name in graph.updates:
        if weights or graph.is_optimizer_state(name):
            end = space.held[name]
            parts = [prod(layout.splits) for layout in end.port.layouts]
            allowed[end.variable] = [n for n, count in enumerate(parts) if count == max(parts)]
    for value in graph.updates.values():
        variable = space.made[value.name].variable
        parts = [choice.parts for choice in space.choices[variable]]
        allowed[variable] = [n for n, count in enumerate(parts) if count == max(parts)]
    return allowed
