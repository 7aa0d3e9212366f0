"""The form in which the solver holds costs.

A *label* is one choice of one variable, numbered through all variables: `offsets[v] + choice`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, pairwise

import numpy as np

from strategy.solver.problem import Problem

# A variable with more neighbours than this, as a mask has, says nothing about what is near what.
HUB_DEGREE = 12


class Table:
    """The costs on an edge. It hashes by identity, so work on a shared table can be cached."""

    __slots__ = ("flipped", "values")

    def __init__(self, values: np.ndarray, flipped: "Table | None" = None) -> None:
        self.values = values
        self.flipped: Table = flipped or Table(values.T, self)

    def plus(self, other: "Table") -> "Table":
        return Table(self.values + other.values)


Links = list[dict[int, Table]]


@dataclass(frozen=True)
class CostGraph:
    """`links[a][b]` has a row per choice of a, and `links[b][a]` is the same table flipped."""

    costs: list[np.ndarray]
    links: Links

    @staticmethod
    def of(problem: Problem) -> "CostGraph":
        costs = [np.asarray(cost, float) for cost in problem.costs]
        links: Links = [{} for _ in costs]
        tables: dict[int, Table] = {}
        plus = cache(Table.plus)
        for a, b, values in problem.edges:
            if a == b:
                costs[a] = costs[a] + values.diagonal()
                continue
            if id(values) not in tables:
                tables[id(values)] = Table(np.asarray(values, float))
            table = tables[id(values)]
            if b in links[a]:
                table = plus(links[a][b], table)
            links[a][b], links[b][a] = table, table.flipped
        return CostGraph(costs, links)

    @cached_property
    def sizes(self) -> list[int]:
        return [len(cost) for cost in self.costs]

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes])

    @cached_property
    def entries(self) -> int:
        """How many costs there are on labels and edges: a measure of the work on this graph."""
        return sum(self.sizes) + sum(table.values.size for _, _, table in self.edges())

    def edges(self) -> Iterator[tuple[int, int, Table]]:
        return ((a, b, t) for a, near in enumerate(self.links) for b, t in near.items() if a < b)

    def walk(self, start: int) -> Iterator[int]:
        """Every variable, breadth first from `start`. It stops at variables with many edges."""
        seen = set()
        for root in chain(range(start, len(self.links)), range(start)):
            queue = [] if root in seen else [root]
            seen.add(root)
            for v in queue:
                yield v
                if len(self.links[v]) <= HUB_DEGREE:
                    queue += [u for u in self.links[v] if u not in seen]
                    seen.update(self.links[v])

    def split(self, per_label: np.ndarray) -> list[np.ndarray]:
        bounds = self.offsets.tolist()
        return [per_label[start:end] for start, end in pairwise(bounds)]

    def charged(self, per_label: np.ndarray) -> "CostGraph":
        return CostGraph(self.split(np.concatenate(self.costs) + per_label), self.links)

    def cost(self, choices: np.ndarray) -> float:
        picks = choices.tolist()
        own = sum(cost.item(pick) for cost, pick in zip(self.costs, picks, strict=True))
        return float(own + sum(t.values.item(picks[a], picks[b]) for a, b, t in self.edges()))
