"""Least cost with no regard to memory: the step that the search repeats under changing prices."""

import math
from itertools import cycle, islice

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.cost_graph import CostGraph, Table
from strategy.solver.elimination import Order, eliminate, find_order
from strategy.solver.messages import Messages
from strategy.solver.peeling import Peeling
from strategy.solver.substitution import substitute

# Elimination of the whole core is affordable up to this many table entries, in one and in all.
MAX_TABLE = 10_000_000
MAX_WORK = 100_000_000
WORK_PER_SECOND = 100_000_000
# A sweep takes as long as eliminating this many entries for each entry of the graph.
SWEEP_WORK = 8
# The largest table of a move, and how many choices successive moves offer each variable.
MOVE_TABLE = 10_000
SHORTLISTS = (2, 6, 3, 12, 4, 20)
SWEEPS_PER_MOVE = 8
FIRST_DECODING = 8
# Relative differences in cost below this are rounding.
ROUNDING = 1e-9


class Minimiser:
    """Minimises graphs that differ only in the costs of their choices."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._messages: Messages | None = None
        self._order: Order | None = None

    def minimise(
        self, graph: CostGraph, start: np.ndarray, sweeps: int, slack: float, clock: Clock
    ) -> tuple[np.ndarray, float]:
        """Choices no worse than `start`, and a lower bound.

        It stops when the two are within `slack` of each other, or after `sweeps` sweeps.
        """
        peeling = Peeling(graph)
        choices, bound = self._minimise_core(
            _finite(peeling.core), start[peeling.kept], sweeps, slack, clock
        )
        return peeling.expand(choices), bound

    def _minimise_core(
        self, core: CostGraph, best: np.ndarray, sweeps: int, slack: float, clock: Clock
    ) -> tuple[np.ndarray, float]:
        if self._messages is None:
            self._messages = Messages(core)
        else:
            self._messages.load(core)
        messages = self._messages
        cost, bound = core.cost(best), -math.inf
        widths = cycle(SHORTLISTS)

        def settled() -> bool:
            return cost - bound <= slack + ROUNDING * abs(cost) or clock.expired

        for done in range(1, sweeps + 1):
            bound = max(bound, messages.sweep())
            # Decoding costs several sweeps, so it is tried at doubling intervals.
            due = done == sweeps or (done >= FIRST_DECODING and done.bit_count() == 1)
            if not (due or settled()):
                continue
            cost, best = _cheaper(core, cost, best, messages.decode(self._rng)[0])
            if settled():
                break
            if order := self._exact_order(core, clock):
                # More sweeps may still settle it, so they go on until they have cost as much.
                if done == sweeps or order.work <= done * SWEEP_WORK * core.entries:
                    best = eliminate(core, order.variables)
                    return best, core.cost(best)
            elif done > FIRST_DECODING:
                for width in islice(widths, done // SWEEPS_PER_MOVE):
                    cost, best = _cheaper(core, cost, best, self._move(core, messages, best, width))
                    if settled():
                        return best, bound
        return best, bound

    def _exact_order(self, core: CostGraph, clock: Clock) -> Order | None:
        """An order in which the whole core can be eliminated, if that is affordable."""
        if self._order is None:
            self._order = find_order(core.links, core.sizes, MAX_TABLE, self._rng)
        affordable = min(MAX_WORK, clock.left * WORK_PER_SECOND)
        return None if self._order.fixed or self._order.work > affordable else self._order

    def _move(
        self, core: CostGraph, messages: Messages, current: np.ndarray, width: int
    ) -> np.ndarray:
        """Every variable may keep its choice or take one of the `width` best of a new decoding.

        Elimination finds the best such move, with a few variables held if its tables need that.
        """
        _, scores = messages.decode(self._rng)
        picks = [
            np.array(sorted({choice, *score.argsort(kind="stable")[:width].tolist()}))
            for choice, score in zip(current.tolist(), scores, strict=True)
        ]
        order = find_order(core.links, [len(pick) for pick in picks], MOVE_TABLE, self._rng)
        for v in order.fixed:
            picks[v] = current[v : v + 1]
        part = substitute(core, picks)
        return part.expand(eliminate(part.inner, [part.owners[v] for v in order.variables]))


def _cheaper(
    graph: CostGraph, cost: float, best: np.ndarray, other: np.ndarray
) -> tuple[float, np.ndarray]:
    other_cost = graph.cost(other)
    return (other_cost, other) if other_cost < cost else (cost, best)


def _finite(graph: CostGraph) -> CostGraph:
    """Replace infinity by a cost so large that one such term is worse than any allowed solution."""
    tables = {table for _, _, table in graph.edges()}
    forbidding = {table for table in tables if np.isinf(table.values).any()}
    costs = np.concatenate(graph.costs)
    if not forbidding and np.isfinite(costs).all():
        return graph

    def extent(values: np.ndarray) -> float:
        return np.abs(values).max(initial=0.0, where=np.isfinite(values))

    extents = {table: extent(table.values) for table in tables}
    total = sum(map(extent, graph.costs)) + sum(extents[table] for _, _, table in graph.edges())
    penalty = 3 * total or 1.0
    capped = {table: Table(np.minimum(table.values, penalty)) for table in forbidding}
    capped |= {table.flipped: new.flipped for table, new in capped.items()}
    links = [{u: capped.get(table, table) for u, table in near.items()} for near in graph.links]
    return CostGraph(graph.split(np.minimum(costs, penalty)), links)
