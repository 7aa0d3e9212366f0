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
from strategy.solver.peaks import PeakPrices
from strategy.solver.progress import Assignment, Progress

# The total price may grow by this factor a round, up to this multiple of its first guess.
GROWTH = 4
MAX_GROWTH = 1e9
# How far the next prices stay with the best so far. Without this they swing between extremes.
STABILITY = 0.3
# The first surcharge, relative to the highest price, its growth, and how many are tried.
FIRST_SURCHARGE = 0.1
SURCHARGE_GROWTH = 3
SURCHARGES = 8


class PriceSearch:
    """Searches for the prices of memory that give the highest lower bound.

    `prices` are the best so far. `candidates` are solutions that cost about the same at those
    prices: some overflow and some leave memory unused, so a mixture of them would just fit.
    """

    def __init__(self, progress: Progress, rng: np.random.Generator) -> None:
        self.prices = np.zeros(progress.usage.steps)
        self.candidates: list[Assignment] = []
        self._progress = progress
        self._minimiser = Minimiser(rng)
        self._seen: list[Assignment] = []
        self._tried: list[np.ndarray] = []
        self._peaks: PeakPrices | None = None

    def try_prices(self, prices: np.ndarray, sweeps: int, slack: float, clock: Clock) -> Assignment:
        """Minimise at these prices, to within `slack`, and raise the lower bound if possible."""
        usage = self._progress.usage
        candidate, bound = self._minimise(usage.charges(prices), sweeps, slack, clock)
        self._progress.raise_bound(bound - prices.sum() * usage.limit)
        self._tried.append(prices)
        return candidate

    def converge(self, rounds: int, sweeps: int, tolerance: float, clock: Clock) -> bool:
        """Adjust the prices until no others could raise the bound by the relative `tolerance`.

        Returns False if the rounds or the time ran out first.
        """
        progress = self._progress
        if not self._seen or not (progress.watched or progress.watch(self._seen[-1].overflow)):
            return True
        guess = self._guess()
        most = max(guess, 2 * self.prices.sum())
        for _ in range(rounds):
            value = self._recentre()
            if progress.within(tolerance) or most > MAX_GROWTH * guess:
                return True
            if self.prices.sum() > most / 2:
                most *= GROWTH
            proposal, ceiling = self._propose(most, guess)
            capped = proposal.sum() > 0.99 * most
            if ceiling - value <= tolerance * abs(value):
                if not capped:
                    return True
                most *= GROWTH
            if clock.expired:
                break
            if not capped:
                proposal = STABILITY * self.prices + (1 - STABILITY) * proposal
            # While the prices are far off, a rough minimum says as much about them as an exact one.
            gap = min(max(0.0, ceiling - value), abs(value))
            self.try_prices(proposal, sweeps, gap / 10, clock)
        return False

    def balance(self, rounds: int, sweeps: int, tolerance: float, clock: Clock) -> None:
        """Search for each peak's price on its own, for when there are too many to `converge`."""
        if self._peaks is None:
            self._peaks = PeakPrices(len(self.prices), max(self._guess(), self.prices.sum()))
        recent = [min(self._seen, key=lambda seen: seen.cost + self.prices @ seen.overflow)]
        for _ in range(rounds):
            if clock.expired or self._progress.within(tolerance):
                break
            prices = self._peaks.adjust(recent[-1].overflow)
            recent.append(self.try_prices(prices, sweeps, tolerance * abs(recent[-1].cost), clock))
            self._recentre()
            if self.prices is prices:
                self.candidates = recent[-3:]

    def make_fit(self, sweeps: int, tolerance: float, clock: Clock) -> None:
        """Unless a candidate fits, add one that does, by a surcharge on what is live at overflows.

        Unlike a price, a surcharge does not care how many peaks there are or where exactly.
        """
        if not self.candidates or any(each.feasible for each in self.candidates):
            return
        usage = self._progress.usage
        charges = usage.charges(self.prices)
        rate = FIRST_SURCHARGE * (self.prices.max() or self._guess())
        candidate = min(self.candidates, key=lambda each: each.rank)
        for _ in range(SURCHARGES):
            if clock.expired or not candidate.excess:
                break
            charges = charges + rate * usage.during(candidate.overflow > 0)
            candidate, _ = self._minimise(charges, sweeps, tolerance * abs(candidate.cost), clock)
            rate *= SURCHARGE_GROWTH
        self.candidates.append(candidate)

    def _minimise(
        self, charges: np.ndarray, sweeps: int, slack: float, clock: Clock
    ) -> tuple[Assignment, float]:
        progress, graph = self._progress, self._progress.graph
        start = min(
            self._seen or [progress.best],
            key=lambda seen: seen.cost + charges[graph.offsets[:-1] + seen.choices].sum(),
        )
        choices, bound = self._minimiser.minimise(
            graph.charged(charges), start.choices, sweeps, slack, clock
        )
        candidate = progress.offer(choices)
        if candidate.cost < math.inf:
            self._seen.append(candidate)
        return candidate, bound

    def _guess(self) -> float:
        """A total price at which all of the memory costs as much as a good solution."""
        costs = [abs(seen.cost) for seen in [*self._seen, self._progress.best]]
        least = min((cost for cost in costs if 0 < cost < math.inf), default=1.0)
        return least / max(1.0, self._progress.usage.limit)

    def _recentre(self) -> float:
        """Choose again the prices whose lowest cap is highest, since new solutions lower caps."""
        priced = np.flatnonzero(np.any(self._tried, axis=0))
        costs = np.array([seen.cost for seen in self._seen])
        overflows = np.array([seen.overflow[priced] for seen in self._seen])
        values = [(costs + overflows @ prices[priced]).min() for prices in self._tried]
        self.prices = self._tried[int(np.argmax(values))]
        return max(values)

    def _propose(self, most: float, guess: float) -> tuple[np.ndarray, float]:
        """The prices, `most` in total, that are best by the solutions seen, and their value.

        They are the duals of the cheapest mixture of those solutions, which pays for its excess.
        """
        progress = self._progress
        size = max(1.0, progress.usage.limit)
        unit, count = guess * size, len(self._seen)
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
        self.candidates = [self._seen[index] for index in np.flatnonzero(weights > 0)]
        prices = np.zeros_like(self.prices)
        prices[progress.watched] = np.maximum(0, -answer.duals[1:]) * unit / size
        return prices, answer.bound * unit
