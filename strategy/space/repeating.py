"""Extends the plan of a shortened graph to all layers of its model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from opgraph.ir.graph import Graph, Node
from opgraph.structure.chunks import in_chunks
from opgraph.structure.repeats import Repeats
from opgraph.training.recompute import Recomputation, recomputable_layers
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.plan import Plan, recomputing
from strategy.space.carrying import carried_over
from strategy.space.cutting import Blocks


def counterparts(plan: Plan, whole: Graph) -> dict[Node, Node]:
    """For the nodes of the whole model's step, those of the plan that stand for them."""
    repeats = plan.repeats
    own = dict(zip(_keys(plan.graph, repeats, str), plan.graph.nodes, strict=True))
    keys = _keys(whole, repeats, lambda layer: repeats.layers.get(layer, layer))
    return {node: own[key] for node, key in zip(whole.nodes, keys, strict=True) if key in own}


def _keys(graph: Graph, repeats: Repeats, stand_in: Callable[[str], str]) -> Iterator[Hashable]:
    """Tells apart the nodes of a layer, in a way that does not depend on the graph's depth."""
    seen: Counter[Hashable] = Counter()
    for node in graph.nodes:
        scope, types = node.origin.scope, tuple(value.type for value in node.inputs + node.outputs)
        layer = repeats.layer_of(scope)
        work = scope.removeprefix(layer), node.origin.phase, node.op, types
        seen[layer, work] += 1
        yield stand_in(layer), work, seen[layer, work]


def for_all_layers(plan: Plan, whole: Graph) -> Plan:
    """`whole` is the same variant of the step as the plan's graph, but with every layer."""
    pairs, rewrites = counterparts(plan, whole), plan.rewrites
    if len(pairs) < len(whole.nodes):  # The passes have treated the two depths differently.
        cost = CostModel(Hardware(devices_per_host=plan.devices))
        solved = carried_over(plan, whole, rewrites.in_one_piece, cost, pairs)
        names = (node.name for node in solved.graph.nodes)
        shardings, held = dict(zip(names, solved.shardings, strict=True)), dict(solved.held)
    else:
        of_plan = dict(zip(plan.graph.nodes, plan.shardings, strict=True))
        shardings = {node.name: of_plan[other] for node, other in pairs.items()}
        held = {v.name: plan.held[v.name] for v in whole.arguments if v.name in plan.held}
    for node, other in pairs.items():
        values, twins = node.inputs + node.outputs, other.inputs + other.outputs
        for value, twin in zip(values, twins, strict=True):
            is_own = value in node.outputs or value.name not in whole.producers
            if is_own and twin.name in plan.held:
                held[value.name] = plan.held[twin.name]
    if rewrites.layer_cuts:
        blocks = Blocks(whole, Repeats({layer: layer for layer in plan.repeats.layers}))
        cuts = (blocks.starts[blocks.layers[0] + cut].name for cut in rewrites.layer_cuts)
        rewrites = replace(rewrites, cuts=tuple(cuts), layer_cuts=())
    graph, chosen = in_chunks(whole, rewrites.cuts), []
    if any(rewrites.recomputed_layers):
        layers = recomputable_layers(graph, rewrites.recompute)
        for stage, count in enumerate(rewrites.recomputed_layers):
            chosen += [layer for layer in layers if layer.chunk % rewrites.stages == stage][:count]
    return recomputing(graph, Recomputation.of_all(chosen), plan.mesh, shardings, held, rewrites)
