"""Carries the decisions of a plan over to another graph of the same model.

The new graph may have dropout, other constants or sizes, more outputs, other trained weights, or no
backward pass. A node that has a counterpart in the plan is split as that one is, a weight rests
where it did, and the solver completes the rest. Any choice gives the right results, so a poor
match costs only speed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from opgraph.ir.graph import Graph, Node, Phase
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan, Rewrites
from strategy.space.factor_kinds import Limit
from strategy.space.meshes import axis_roles
from strategy.space.space import Request, Space


class _UntiedSpace(Space):
    """The plan may treat like layers differently. Few variables are free, so none need be tied."""

    @property
    def _ties_layers(self) -> bool:
        return False


def carried_over(
    plan: Plan,
    step: Graph,
    rewrites: Rewrites,
    cost: CostModel,
    pairs: dict[Node, Node] | None = None,
) -> Plan:
    """A plan for `step` on the same mesh. The cuts in `rewrites` name nodes of the old graph.

    `pairs` has the old counterparts of new nodes, if they are known.
    """
    pairs = pairs or dict(_counterparts(plan.graph, step))
    shardings = dict(zip(plan.graph.nodes, plan.shardings, strict=True))
    factored = FactoredGraph.of(step)
    limits = [
        _limit(shardings[pairs[node]], len(factoring.factors)) if node in pairs else usual
        for node, factoring, usual in zip(
            step.nodes, factored.factorings, axis_roles(factored, plan.mesh), strict=True
        )
    ]
    space = _UntiedSpace(factored, plan.mesh, cost, None, rewrites.micro_batches, limits)
    allowed = {}
    old_names = {value.name: value.name for value in step.arguments}
    for variable, node in enumerate(step.nodes):
        if old := pairs.get(node):
            choices = [_layouts(choice) for choice in space.choices[variable]]
            allowed[variable] = _most_alike(choices, _layouts(shardings[old]))
            old_names |= {a.name: b.name for a, b in zip(node.outputs, old.outputs, strict=True)}
    wanted = {name: plan.held[old] for name, old in old_names.items() if old in plan.held}
    for name, end in space.held.items():
        if name in wanted:
            choices = [(layout,) for layout in end.port.layouts]
            allowed[end.variable] = _most_alike(choices, (wanted[name],))
    rewrites = replace(rewrites, cuts=_cuts(plan.graph, pairs, rewrites.cuts))
    new = space.complete(Request({k: v for k, v in allowed.items() if v}, rewrites))
    # A weight may rest in a layout that none of its readers has, as a sharded frozen one does.
    resting = {
        name: wanted[name]
        for name in step.weights
        if name in wanted and wanted[name].factors == new.held[name].factors
    }
    return replace(new, held={**new.held, **resting})


def _counterparts(old: Graph, new: Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of a new and an old node, found module by module from their sequences of operators."""
    old_groups, new_groups = _groups(old), _groups(new)
    forward: dict[str | None, str] = {}
    for key, nodes in new_groups.items():
        if key[0] == Phase.FORWARD:
            for node, other in _aligned(nodes, old_groups.get(key, []), old, new):
                forward[node.name] = other.name
                yield node, other
    for (phase, name), nodes in new_groups.items():
        others = old_groups.get((phase, forward.get(name) if phase == Phase.BACKWARD else name), [])
        is_same = [_kind(node, new) for node in nodes] == [_kind(node, old) for node in others]
        if phase != Phase.FORWARD and is_same:
            yield from zip(nodes, others, strict=True)


def _groups(graph: Graph) -> dict[tuple[Phase, str | None], list[Node]]:
    """Backward nodes by the forward node that they differentiate, and others by their module."""
    groups: dict[tuple[Phase, str | None], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        phase, origin = node.origin.phase, node.origin
        groups[phase, origin.forward if phase == Phase.BACKWARD else origin.scope].append(node)
    return groups


def _kind(node: Node, graph: Graph) -> Hashable:
    ranks = tuple(value.rank for value in node.inputs), tuple(value.rank for value in node.outputs)
    weights = tuple(value.name for value in node.inputs if value.name in graph.weights)
    return node.op.name, ranks, weights


def _aligned(
    nodes: Sequence[Node], others: Sequence[Node], old: Graph, new: Graph
) -> Iterator[tuple[Node, Node]]:
    """Where a module's operators have changed, only those that do its real work are paired. Views
    and elementwise nodes look too much alike, and are best left to follow their neighbours."""
    kinds = [_kind(node, new) for node in nodes], [_kind(node, old) for node in others]
    if kinds[0] == kinds[1]:
        yield from zip(nodes, others, strict=True)
        return
    for start, other_start, count in SequenceMatcher(None, *kinds, False).get_matching_blocks():
        for offset in range(count):
            node = nodes[start + offset]
            if node.inputs and not (node.op.view or node.is_elementwise):
                yield node, others[other_start + offset]


def _layouts(sharding: Sharding) -> tuple[Layout, ...]:
    return sharding.inputs + sharding.outputs


def _limit(sharding: Sharding, factors: int) -> Limit:
    """Only the groups of mesh axes that the old sharding uses, which keeps the space small."""
    used = {axes for layout in _layouts(sharding) for axes in layout.axes}
    return Limit((frozenset({(), *used}),) * factors)


def _most_alike(choices: Sequence[Sequence[Layout]], wanted: Sequence[Layout]) -> list[int]:
    """The choices that split the same factors as `wanted`, or else the same dimensions."""
    for field in ("axes", "dim_axes"):
        aim = [(getattr(layout, field), layout.pending) for layout in wanted]
        found = [
            number
            for number, layouts in enumerate(choices)
            if [(getattr(layout, field), layout.pending) for layout in layouts] == aim
        ]
        if found:
            return found
    return []


def _cuts(old: Graph, pairs: dict[Node, Node], cuts: Sequence[str]) -> tuple[str, ...]:
    """A chunk begins at the counterpart of its first node, or of the next node that has one."""
    new_of = {other.name: node.name for node, other in pairs.items()}
    names = [node.name for node in old.nodes if node.origin.phase == Phase.FORWARD]
    found: list[str] = []
    for cut in cuts:
        later = (new_of.get(name) for name in names[names.index(cut) :])
        found.append(next((name for name in later if name and name not in found), f"{cut}/absent"))
    return tuple(found)
