"""Eliminates the variables with one or two neighbours, which leaves a graph of pairs again."""

from collections import deque
from functools import cache

import numpy as np

from strategy.solver.cost_graph import CostGraph, Table

# The most sums that joining two edges into one may take.
MAX_JOIN = 2_000_000
# Sums are formed in blocks of this many entries, which stay in the processor's cache.
BLOCK = 32_768


class Peeling:
    """`core` has the same least cost as `graph`. Its shape depends on that of `graph` alone.

    Results are cached by their operands, so repeated layers cost the arithmetic of one.
    """

    def __init__(self, graph: CostGraph) -> None:
        self._costs = costs = list(graph.costs)
        self._links = links = [dict(near) for near in graph.links]
        self._peeled: dict[int, None] = {}
        sizes = graph.sizes
        join, plus = cache(_join), cache(Table.plus)
        pending = deque(sorted(range(len(costs)), key=lambda v: len(links[v])))
        while pending:
            v = pending.popleft()
            if v in self._peeled or not 0 < len(links[v]) <= 2:
                continue
            if len(links[v]) == 1:
                ((a, table),) = links[v].items()
                costs[a] = costs[a] + (table.values + costs[v][:, None]).min(0)
            else:
                (a, to_a), (b, to_b) = links[v].items()
                if sizes[v] * sizes[a] * sizes[b] > MAX_JOIN:
                    continue
                table = join(to_a, costs[v].tobytes(), to_b)
                if b in links[a]:
                    table = plus(links[a][b], table)
                links[a][b], links[b][a] = table, table.flipped
            self._peeled[v] = None
            for u in links[v]:
                del links[u][v]
                if len(links[u]) == 1:
                    pending.appendleft(u)  # a leaf is far cheaper than a join
                elif len(links[u]) == 2:
                    pending.append(u)
        self.kept = [v for v in range(len(costs)) if v not in self._peeled]
        number = {v: index for index, v in enumerate(self.kept)}
        self.core = CostGraph(
            [costs[v] for v in self.kept],
            [{number[u]: table for u, table in links[v].items()} for v in self.kept],
        )

    def expand(self, core_choices: np.ndarray) -> np.ndarray:
        """The best choices for the whole graph, given those of the core."""
        choices = dict(zip(self.kept, core_choices.tolist(), strict=True))
        for v in reversed(self._peeled):
            total = self._costs[v]
            for u, table in self._links[v].items():
                total = total + table.values[:, choices[u]]
            choices[v] = int(total.argmin())
        return np.array([choices[v] for v in range(len(choices))])


def _join(to_a: Table, cost: bytes, to_b: Table) -> Table:
    """The least cost of going from each choice of a, through a variable, to each choice of b."""
    left = (to_a.values + np.frombuffer(cost)[:, None])[:, :, None]
    right = np.ascontiguousarray(to_b.values)[:, None, :]
    step = max(1, BLOCK // (left.shape[1] * right.shape[2]))
    least = (left[:step] + right[:step]).min(0)
    for start in range(step, len(left), step):
        rows = slice(start, start + step)
        np.minimum(least, (left[rows] + right[rows]).min(0), out=least)
    return Table(least)
