"""What a search knows so far: its best solution and its lower bound."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from strategy.solver.cost_graph import CostGraph
from strategy.solver.usage import Usage


@dataclass(frozen=True)
class Assignment:
    """A choice for every variable, with its cost and its use of memory."""

    choices: np.ndarray
    cost: float
    overflow: np.ndarray  # per step: memory in use less the limit

    @property
    def excess(self) -> float:
        return max(0.0, float(self.overflow.max()))

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Allowed comes before forbidden, then the less excess, then the cheaper."""
        return self.cost == math.inf, self.excess, self.cost

    @property
    def feasible(self) -> bool:
        return self.cost < math.inf and not self.excess


class Progress:
    """The best solution and the highest lower bound so far, which all methods share.

    It starts from the choices that use least memory, which fit unless their pairs are forbidden.
    """

    def __init__(self, graph: CostGraph, usage: Usage) -> None:
        self.graph = graph
        self.usage = usage
        tables = Counter(table for _, _, table in graph.edges())
        self.bound = sum(float(cost.min()) for cost in graph.costs)
        self.bound += sum(count * float(table.values.min()) for table, count in tables.items())
        # The steps at which memory has been seen to run out. Only these get a price or a row.
        self.watched: list[int] = []
        held = graph.split(usage.charges(np.ones(usage.steps)))
        self.best = self._measure(np.array([amounts.argmin() for amounts in held]))

    def offer(self, choices: np.ndarray) -> Assignment:
        candidate = self._measure(choices)
        if candidate.rank <= self.best.rank:
            self.best = candidate
        return candidate

    def raise_bound(self, bound: float) -> None:
        self.bound = max(self.bound, float(bound))

    def watch(self, overflow: np.ndarray, allowed: float = 0) -> bool:
        """Watch the step of the worst overflow. False if it is watched already, or is allowed."""
        step = int(overflow.argmax())
        if overflow[step] <= allowed or step in self.watched:
            return False
        self.watched.append(step)
        return True

    def within(self, tolerance: float) -> bool:
        """Whether the best solution is proven to be this close to the optimum."""
        cost = self.best.cost
        return self.best.feasible and cost - self.bound <= tolerance * abs(cost)

    def _measure(self, choices: np.ndarray) -> Assignment:
        overflow = self.usage.load(choices) - self.usage.limit
        return Assignment(choices, self.graph.cost(choices), overflow)
