"""Makes repeated layers share their variables, so that solving does not grow with depth."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opgraph.structure.layers import layer_paths
from strategy.solver import Memory, Problem
from strategy.space.usage import Usage

if TYPE_CHECKING:
    from strategy.space.space import Space


def roles(space: Space) -> list[Hashable]:
    """Equal for the variables that play the same part in modules that differ only by a number."""
    graph, found = space.graph, list[Hashable]()
    paths = layer_paths({node.origin.scope for node in graph.nodes})
    seen: Counter[Hashable] = Counter()
    for node, kind in zip(graph.nodes, space.classes, strict=True):
        scope, place = node.origin.scope, (node.origin.phase, kind)
        seen[scope, place] += 1
        found.append((paths[scope].role, place, seen[scope, place]))
    numbers = {node.name: number for number, node in enumerate(graph.nodes)}
    for name, end in space.hubs:
        producer, value = graph.producers.get(name), graph.values[name]
        if neighbour := producer or next(iter(graph.consumers[name]), None):
            operand = (neighbour.inputs + neighbour.outputs).index(value)
            role = found[numbers[neighbour.name]], operand, end.port
            found.append((*role, end is space.held.get(name)))
        else:
            found.append(name)
    return found


def tie(problem: Problem, roles: Sequence[Hashable], window: int = 0) -> tuple[Problem, list[int]]:
    """The problem with one variable per role, and which of them stands for each old one.

    Variables that are restricted differently, by a pin for instance, stay apart. Memory is
    counted at the moment at which the unsharded graph needs most, in each `window` of times.
    """
    numbers: dict[Hashable, int] = {}
    pairs = zip(roles, problem.costs, strict=True)
    shared = [
        numbers.setdefault((role, np.isinf(cost).tobytes()), len(numbers)) for role, cost in pairs
    ]
    costs: list[Any] = [0] * len(numbers)
    for new, cost in zip(shared, problem.costs, strict=True):
        costs[new] = costs[new] + cost
    tables = {id(table): table for *_, table in problem.edges}
    edges = []
    for (a, b, table), count in Counter(
        (shared[a], shared[b], id(table)) for a, b, table in problem.edges
    ).items():
        if a == b:
            costs[a] = costs[a] + tables[table].diagonal() * count
        else:
            edges.append((a, b, tables[table] * count))
    return Problem(
        costs, edges, problem.memory and _tie_memory(problem.memory, shared, window)
    ), shared


def _tie_memory(memory: Memory, shared: Sequence[int], window: int) -> Memory:
    load = Usage(memory.usages, memory.intervals).over_time([0] * len(shared))
    window = window or len(load)
    moments = [at + load[at : at + window].argmax() for at in range(0, len(load), window)]
    usages: dict[int, np.ndarray] = {}
    stages: dict[int, int] = {}
    for new, usage, (start, end) in zip(shared, memory.usages, memory.intervals, strict=True):
        is_held = start <= moments[start // window] < end
        usages[new] = usages.get(new, 0) + usage * is_held
        stages[new] = max(stages.get(new, 0), start // window)
    intervals = [(stage, stage + 1) for stage in stages.values()]
    return Memory(list(usages.values()), intervals, memory.limit)
