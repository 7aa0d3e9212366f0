"""Replaces the memory limit by a price on memory at each step (Lagrangian relaxation).

At any prices, the least of `cost + prices @ overflow` is a lower bound, and the choices that reach
it are the cheapest for the memory they use. Each solution seen caps that bound from above, and the
next prices to try are those at which the lowest cap is highest (Kelley's cutting planes).
"""

import math

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.highs import LinearProgram
from strategy.solver.minimiser import Minimiser
from strategy.solver.progress import Candidate, Progress

# The total price may grow by this factor a round, up to this multiple of its first guess.
GROWTH = 4
MAX_GROWTH = 1e9
# How far the next prices stay with the best so far. Without this they swing between extremes.
STABILITY = 0.3


class PriceSearch:
    """`prices` are the best so far. At them, a mixture of the `rivals` would just fit."""

    def __init__(self, progress: Progress, rng: np.random.Generator) -> None:
        self.prices = np.zeros(progress.usage.steps)
        self.rivals: list[Candidate] = []
        self._progress = progress
        self._minimiser = Minimiser(rng)
        self._seen: list[Candidate] = []
        self._tried: list[np.ndarray] = []

    def try_prices(self, prices: np.ndarray, sweeps: int, slack: float, clock: Clock) -> Candidate:
        progress, usage = self._progress, self._progress.usage
        start = min(
            self._seen or [progress.best], key=lambda seen: seen.cost + prices @ seen.overflow
        )
        graph = progress.graph.charged(usage.charges(prices))
        choices, bound = self._minimiser.minimise(graph, start.choices, sweeps, slack, clock)
        progress.raise_bound(bound - prices.sum() * usage.limit)
        candidate = progress.offer(choices)
        if candidate.cost < math.inf:
            self._seen.append(candidate)
            self._tried.append(prices)
        return candidate

    def converge(self, rounds: int, sweeps: int, tolerance: float, clock: Clock) -> None:
        """Adjust the prices until no others could raise the bound by the relative `tolerance`."""
        progress = self._progress
        if not self._seen or not (progress.watched or progress.watch(self._seen[-1].overflow)):
            return
        unit = _typical([seen.cost for seen in self._seen] + [progress.best.cost])
        guess = unit / max(1.0, progress.usage.limit)
        most = max(guess, 2 * self.prices.sum())
        for _ in range(rounds):
            if clock.expired or progress.within(tolerance) or most > MAX_GROWTH * guess:
                return
            value = self._recentre()
            if self.prices.sum() > most / 2:
                most *= GROWTH
            proposal, ceiling = self._propose(most, unit)
            capped = proposal.sum() > 0.99 * most
            if ceiling - value <= tolerance * abs(value):
                if not capped:
                    return
                most *= GROWTH
            if not capped:
                proposal = STABILITY * self.prices + (1 - STABILITY) * proposal
            # While the prices are far off, a rough minimum says as much about them as an exact one.
            doubt = min(max(0.0, ceiling - value), abs(value))
            self.try_prices(proposal, sweeps, doubt / 10, clock)
        self._recentre()

    def make_fit(self, rounds: int, sweeps: int, tolerance: float, clock: Clock) -> None:
        """Raise the prices, most where memory runs out, until the cheapest choices fit."""
        prices = self.prices
        for attempt in range(rounds):
            if clock.expired or not prices.any() or any(rival.feasible for rival in self.rivals):
                return
            candidate = self.try_prices(prices, sweeps, tolerance * abs(self._recentre()), clock)
            self.rivals.append(candidate)
            self._progress.watch(candidate.overflow)
            prices = prices.copy()
            prices[candidate.overflow.argmax()] += 0.05 * 2**attempt * prices.sum()

    def _recentre(self) -> float:
        """Take the prices whose lowest cap is highest. Later solutions can unseat earlier ones."""
        watched = self._progress.watched
        costs = np.array([seen.cost for seen in self._seen])
        overflows = np.array([seen.overflow[watched] for seen in self._seen])
        values = [(costs + overflows @ prices[watched]).min() for prices in self._tried]
        self.prices = self._tried[int(np.argmax(values))]
        return max(values)

    def _propose(self, most: float, unit: float) -> tuple[np.ndarray, float]:
        """The prices, `most` in total, that are best by the solutions seen, and their value.

        They are the duals of the cheapest mixture of those solutions, which pays for its excess.
        """
        progress = self._progress
        size = max(1.0, progress.usage.limit)
        count = len(self._seen)
        costs = np.array([seen.cost for seen in self._seen] + [most * size]) / unit
        overflows = np.array([seen.overflow for seen in self._seen]) / size
        program = LinearProgram(costs, np.full(count + 1, math.inf))
        program.equal(np.zeros(count, int), np.arange(count), np.ones(count), np.ones(1))
        for step in progress.watched:
            program.at_most(np.append(overflows[:, step], -1), 0)
        while True:
            answer = program.solve()
            if answer.values is None:  # too badly scaled to refine further
                return self.prices, -math.inf
            weights, excess = answer.values[:-1], answer.values[-1]
            if not progress.watch(weights @ overflows, excess + 1e-7):
                break
            program.at_most(np.append(overflows[:, progress.watched[-1]], -1), 0)
        self.rivals = [self._seen[index] for index in np.flatnonzero(weights > 0)]
        prices = np.zeros_like(self.prices)
        prices[progress.watched] = np.maximum(0, -answer.duals[1:]) * unit / size
        return prices, answer.bound * unit


def _typical(costs: list[float]) -> float:
    return min((abs(cost) for cost in costs if 0 < abs(cost) < math.inf), default=1.0)
