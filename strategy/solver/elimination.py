"""Exact minimisation by variable elimination, and the search for an order that makes it cheap."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strategy.solver.cost_graph import CostGraph, Links


@dataclass(frozen=True)
class Order:
    """Eliminating `variables` in turn fills `work` table entries, if the `fixed` ones stay put."""

    variables: list[int]
    fixed: list[int]
    work: int


def find_order(
    links: Links, sizes: Sequence[int], max_table: int, rng: np.random.Generator
) -> Order:
    """Take the variable with the smallest table next; when none is small enough, hold one fixed.

    The fixed one is a well-connected neighbour, drawn at random so that calls differ.
    """
    near = [
        {u for u in links[v] if sizes[u] > 1} if size > 1 else set() for v, size in enumerate(sizes)
    ]
    entries = [size * math.prod(sizes[u] for u in near[v]) for v, size in enumerate(sizes)]
    luck = rng.uniform(0.2, 1, len(sizes)).tolist()
    heap = sorted((count, v) for v, count in enumerate(entries) if sizes[v] > 1)
    variables, fixed, work = [], [], 0
    while heap:
        count, v = heapq.heappop(heap)
        if count != entries[v]:
            continue
        if count <= max_table or not near[v]:
            variables.append(v)
            work += count
            joined = near[v]
        else:
            heapq.heappush(heap, (count, v))
            v = max([v, *near[v]], key=lambda u: len(near[u]) * luck[u])
            fixed.append(v)
            joined = set()
        entries[v] = 0
        for u in near[v]:
            near[u].remove(v)
            added = joined - near[u] - {u}
            near[u] |= added
            entries[u] = entries[u] // sizes[v] * math.prod([sizes[w] for w in added])
            heapq.heappush(heap, (entries[u], u))
    return Order(variables, fixed, work)


def eliminate(graph: CostGraph, order: Sequence[int]) -> np.ndarray:
    """The choices of least cost. `order` names every variable that has an edge or a choice."""
    rank = {v: position for position, v in enumerate(order)}
    sizes = [graph.sizes[v] for v in order]
    # A term is an array and the ranks of its axes, ascending; it waits in its first rank's bucket.
    buckets: list[list[tuple[np.ndarray, list[int]]]] = [
        [(graph.costs[v], [rank[v]])]
        + [(t.values, [rank[v], rank[u]]) for u, t in graph.links[v].items() if rank[u] > rank[v]]
        for v in order
    ]
    for bucket in buckets:
        scope = sorted({axis for _, axes in bucket for axis in axes})
        if len(scope) > 1:
            bucket.sort(key=lambda term: term[0].size)
            first, *rest = (
                values.reshape([sizes[axis] if axis in axes else 1 for axis in scope])
                for values, axes in bucket
            )
            for values in rest:
                first = np.add(first, values, order="C")
            buckets[scope[1]].append((first.min(0), scope[1:]))
    picks = [0] * len(order)
    for position in reversed(range(len(order))):
        rows = [
            values.T[tuple([picks[axis] for axis in axes[:0:-1]])]
            for values, axes in buckets[position]
        ]
        picks[position] = int(sum(rows[1:], rows[0]).argmin())
    choices = np.zeros(len(graph.costs), int)
    choices[list(order)] = picks
    return choices
