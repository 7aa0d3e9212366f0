"""Solves part of a problem, memory limit and all, as an integer program."""

import math
from dataclasses import dataclass

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.highs import LinearProgram
from strategy.solver.progress import Progress
from strategy.solver.substitution import Substitution

# HiGHS has absolute tolerances near 1e-6, so costs and memory are scaled to about these sizes.
COST_SCALE = 1e6
MEMORY_SCALE = 1e3
# Each row that is added on the way means solving the program again.
MAX_NEW_ROWS = 30


@dataclass(frozen=True)
class ExactResult:
    """`finished` means that nothing better is left in the part. `bound` holds for it alone."""

    finished: bool
    bound: float = -math.inf


def solve_part(
    progress: Progress, part: Substitution, nodes: int | None, clock: Clock
) -> ExactResult:
    """Offer the best solution within `part`.

    If none fits, that is the cheapest of those with the least excess.
    """
    program = _Program(progress, part, nodes, clock)
    if not progress.best.feasible:
        program.least_cost(excess=0)
    if not progress.best.feasible:
        outcome = program.least_excess()
        if not outcome.finished or progress.best.cost == math.inf:
            return outcome
    return program.least_cost(progress.best.excess)


class _Program:
    """One binary column per label, one column per allowed pair, and a last one for the excess.

    Each variable takes one label, and on each edge the pairs that hold a label add up to it.
    Memory has rows only for the watched steps; a solution that overflows at another adds that one.
    """

    def __init__(
        self, progress: Progress, part: Substitution, nodes: int | None, clock: Clock
    ) -> None:
        self._progress, self._part, self._nodes, self._clock = progress, part, nodes, clock
        self._memory_unit = max(1.0, progress.usage.limit / MEMORY_SCALE)
        graph = part.inner
        offsets = graph.offsets
        self._labels = width = int(offsets[-1])
        height = len(graph.costs)
        terms = list(graph.costs)
        plus = [(np.arange(height).repeat(graph.sizes), np.arange(width))]
        minus = []
        for a, b, table in graph.edges():
            pairs = np.nonzero(np.isfinite(table.values))
            terms.append(table.values[pairs])
            for v, choices in zip((a, b), pairs, strict=True):
                own = np.arange(graph.sizes[v])
                plus.append((height + choices, width + np.arange(len(choices))))
                minus.append((height + own, offsets[v] + own))
                height += len(own)
            width += len(terms[-1])
        rows, columns = np.hstack(plus + minus)
        signs = np.where(np.arange(len(rows)) < sum(len(row) for row, _ in plus), 1.0, -1.0)
        self._equations = rows, columns, signs, 1.0 * (np.arange(height) < len(graph.costs))
        # Costs are measured from the least of their term, which keeps HiGHS's tolerances small.
        least = [term.min() if np.isfinite(term).any() else 0.0 for term in terms]
        self._floor = float(sum(least))
        self._extras = np.concatenate(terms) - np.repeat(least, [len(term) for term in terms])

    def least_cost(self, excess: float) -> ExactResult:
        best = self._progress.best
        allowed = np.isfinite(self._extras)
        span = self._extras[allowed].max(initial=0)
        if best.cost < math.inf and best.excess <= excess:
            span = max(0.0, best.cost - self._floor) + 1e-9 * abs(best.cost)
            allowed &= self._extras <= span
        unit = span / COST_SCALE or 1.0
        costs = np.append(np.where(allowed, self._extras, 0) / unit, 0)
        outcome = self._solve(costs, np.append(allowed, 0), excess)
        return ExactResult(outcome.finished, self._floor + outcome.bound * unit)

    def least_excess(self) -> ExactResult:
        costs = np.append(np.zeros_like(self._extras), 1)
        upper = np.append(np.isfinite(self._extras), math.inf)
        return ExactResult(self._solve(costs, upper, 0).finished)

    def _solve(self, costs: np.ndarray, upper: np.ndarray, excess: float) -> ExactResult:
        progress, part = self._progress, self._part
        elastic = upper[-1] > 0
        program = LinearProgram(costs, upper, self._labels)
        program.equal(*self._equations)
        for step in progress.watched:
            self._limit(program, step, excess)
        bound = -math.inf
        for _ in range(MAX_NEW_ROWS):
            if self._clock.expired:
                break
            start = self._start(math.inf if elastic else excess)
            answer = program.solve(self._clock.left, self._nodes, start)
            if answer.values is None:
                return ExactResult(answer.finished and start is None, bound)
            bound = max(bound, answer.bound)
            choices = np.array([shares.argmax() for shares in part.inner.split(answer.values)])
            candidate = progress.offer(part.expand(choices))
            if candidate.excess <= excess:
                return ExactResult(answer.finished, bound)
            step = int(candidate.overflow.argmax())
            if progress.watch(candidate.overflow):
                self._limit(program, step, excess)
            elif elastic:
                return ExactResult(answer.finished, bound)
            else:
                self._exclude(program, step, choices)
        return ExactResult(False, bound)

    def _held(self, step: int) -> np.ndarray:
        usage = self._progress.usage
        return self._part.narrow(usage.during(np.arange(usage.steps) == step))

    def _limit(self, program: LinearProgram, step: int, excess: float) -> None:
        row = np.zeros(len(self._extras) + 1)
        row[: self._labels] = self._held(step) / self._memory_unit
        row[-1] = -1
        # Amounts are whole numbers, so half a unit of room admits nothing new.
        program.at_most(row, (self._progress.usage.limit + excess + 0.5) / self._memory_unit)

    def _exclude(self, program: LinearProgram, step: int, choices: np.ndarray) -> None:
        """The choices overflow by less than HiGHS's tolerance: some variable must hold less."""
        graph, held = self._part.inner, self._held(step)
        no_less = held >= held[graph.offsets[:-1] + choices].repeat(graph.sizes)
        program.at_most(no_less.astype(float), len(choices) - 1)

    def _start(self, excess: float) -> np.ndarray | None:
        """The labels of the best solution, if it lies in the part and is within this excess."""
        best, graph = self._progress.best, self._part.inner
        choices = self._part.contract(best.choices)
        if choices is None or best.cost == math.inf or best.excess > excess:
            return None
        taken = np.zeros(self._labels)
        taken[graph.offsets[:-1] + choices] = 1
        return taken
