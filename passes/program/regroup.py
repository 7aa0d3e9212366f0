"""Finds groups of independent nodes that can be merged, and reorders the graph around them."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from math import inf

from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ops.collectives import COLLECTIVES, SEND, STAGE_RECEIVE, STAGE_SEND
from opgraph.ops.micro_batches import ACCUMULATE

Group = tuple[Node, ...]
Needs = Mapping[Node, Sequence[Node]]
"""For each node, the nodes that must run before it."""


def dependencies(graph: Graph) -> Needs:
    """A node needs its operands' producers. One that makes a weight's new value also stays
    behind the readers of the old one, so that a device can still write it in place."""
    updated = {value.name: name for name, value in graph.updates.items()}
    shows = {name: name for name in graph.updates}
    readers: defaultdict[str, list[Node]] = defaultdict(list)
    needs = {}
    sends: list[Node] = []
    for node in graph.nodes:
        needs[node] = [graph.producers[v.name] for v in node.inputs if v.name in graph.producers]
        if node.op is STAGE_SEND:
            sends.append(node)
        elif node.op is STAGE_RECEIVE:  # The other stage may be waiting for those sends.
            needs[node] += sends
        for value in node.outputs:
            if value.name in updated:
                needs[node] += readers[updated[value.name]]
        for weight in [shows[value.name] for value in node.inputs if value.name in shows]:
            readers[weight].append(node)
            if node.op.view:
                shows |= {value.name: weight for value in node.outputs}
    return needs


@dataclass
class _Open:
    """A group that may still grow."""

    members: list[Node] = field(default_factory=list)
    size: int = 0
    upstream: set[Node] = field(default_factory=set)
    """The members and what they need, given that every other group runs as one."""


def independent_groups(
    needs: Needs,
    keys: Mapping[Node, Hashable],
    size: Callable[[Node], int] = lambda node: 0,
    limit: float = inf,
) -> list[Group]:
    """Groups of nodes with one key and a total size within `limit`, filled from the last node on.

    No member needs another, and no two groups need each other, however indirectly.
    """
    left = Counter(keys.values())
    growing: dict[Hashable, _Open] = {}
    groups = []
    for node in reversed(list(needs)):
        if node in keys:
            key, own = keys[node], size(node)
            group = growing.get(key)
            if group is None or node in group.upstream or group.size + own > limit:
                group = growing[key] = _Open()
                groups.append(group.members)
            for other in growing.values():
                if node in other.upstream:
                    other.upstream |= group.upstream
                elif group.members and group.members[0] in other.upstream:
                    other.upstream.add(node)
            group.members.append(node)
            group.upstream.add(node)
            group.size += own
            left[key] -= 1
            if not left[key]:
                del growing[key]
        for group in growing.values():
            if node in group.upstream:
                group.upstream.update(needs[node])
    return [tuple(reversed(members)) for members in reversed(groups)]


def _can_wait(unit: Group) -> bool:
    node = unit[0]
    moves_data = node.op.view is not None or node.op in COLLECTIVES
    is_state = node.op is ACCUMULATE or node.origin.phase == Phase.UPDATE
    return len(unit) > 1 or moves_data or is_state


def _earliest_first(before: Mapping[int, set[int]]) -> list[int]:
    sorter = TopologicalSorter(before)
    sorter.prepare()
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def regrouped(graph: Graph, needs: Needs, groups: Sequence[Group]) -> list[Group]:
    """Every node, alone or in its group, in an order in which they can run.

    The order changes little, since it decides how long values live: updates and sums over
    micro-batches wait for a group, and any other reader pulls forward just what the group needs.
    """
    # Links keep their order, so no other collective may come between a Send and its Receive.
    messages = [(n, *graph.consumers[n.outputs[0].name]) for n in graph.nodes if n.op is SEND]
    together = {node: group for group in (*groups, *messages) for node in group}
    units = list(dict.fromkeys(together.get(node, (node,)) for node in graph.nodes))
    numbers = {node: number for number, unit in enumerate(units) for node in unit}
    before = {
        number: {numbers[need] for node in unit for need in needs[node]} - {number}
        for number, unit in enumerate(units)
    }
    order = _earliest_first(before)
    place = list(range(len(units)))
    for number in order:
        if _can_wait(units[number]):
            place[number] = max(place[each] for each in (number, *before[number]))
    for number in reversed(order):
        for need in before[number]:
            place[need] = min(place[need], place[number])
    return [units[number] for number in sorted(order, key=place.__getitem__)]
