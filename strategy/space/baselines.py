"""Well-known kinds of plan, as restrictions of a space."""

from __future__ import annotations

from math import prod

from opgraph.ir.graph import Phase
from opgraph.ops.micro_batches import ACCUMULATE, MICRO_BATCH
from strategy.layouts.batch import linked_places
from strategy.layouts.layout import Layout
from strategy.space.space import Space


def data_parallel(space: Space) -> dict[int, list[int]]:
    """Split the batch wherever it appears, and nothing else. Update nodes and the state that only
    they read are left free: whether they may be split is for `shard-optimizer` to say. So are the
    accumulators of micro-batches."""
    graph = space.graph
    rows = [*graph.inputs, *(node.outputs[0] for node in graph.nodes if node.op is MICRO_BATCH)]
    batch = linked_places(space.factored, ((value.name, 0) for value in rows if value.rank))

    def splits(name: str, layout: Layout) -> set[bool]:
        return {(name, number) in batch for number, axes in enumerate(layout.axes) if axes}

    allowed = {}
    for variable, node in enumerate(space.graph.nodes):
        if node.origin.phase == Phase.UPDATE or node.op is ACCUMULATE:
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


def sharded_state(space: Space, weights: bool, gradients: bool = False) -> dict[int, list[int]]:
    """Hold the optimizer's state in the smallest shards (ZeRO 1), and if asked the accumulated
    `gradients` (ZeRO 2) and the `weights` (ZeRO 3) too, whether trained or frozen.

    An optimizer without state splits its update instead.
    """
    graph, allowed = space.graph, {}
    updated = {name for name, value in graph.updates.items() if graph.is_state(value.name)}
    parameters = updated | (graph.weights.keys() - graph.updates.keys())
    for name, end in space.held.items():
        if graph.is_optimizer_state(name) or (weights and name in parameters):
            allowed[end.variable] = _largest([prod(layout.splits) for layout in end.port.layouts])
    sharded = [space.made[graph.updates[name].name].variable for name in updated]
    if weights or gradients:
        sharded += [number for number, node in enumerate(graph.nodes) if node.op is ACCUMULATE]
    for variable in sharded:
        allowed[variable] = _largest([choice.parts for choice in space.choices[variable]])
    return allowed


def _largest(parts: list[int]) -> list[int]:
    most = max(parts)
    return [number for number, count in enumerate(parts) if count == most]
