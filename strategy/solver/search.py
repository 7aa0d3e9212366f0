"""The order in which the methods are tried, and how much work each gets."""

import math
from dataclasses import replace

import numpy as np

from strategy.solver.blend import blend
from strategy.solver.clock import Clock, Expired
from strategy.solver.cost_graph import CostGraph
from strategy.solver.minimiser import ROUNDING
from strategy.solver.neighbourhoods import MAX_ENTRIES, NODES, Neighbourhoods
from strategy.solver.presolve import presolve
from strategy.solver.prices import PriceSearch
from strategy.solver.problem import Problem, Solution
from strategy.solver.program import solve_part
from strategy.solver.progress import Assignment, Progress
from strategy.solver.substitution import among, substitute
from strategy.solver.usage import Usage, fitting_choices

# The first pass stops refining when it is proven to be this close.
TOLERANCE = 0.005
# A solution this close to the bound is better than one that is forced to fit would be.
NEAR = 0.02
ROUNDS = 20
SWEEPS = 16
# The largest integer programs of the first pass: the whole problem, and the candidates' choices.
WHOLE_ENTRIES = 1_500
CANDIDATE_ENTRIES = 3_000
# Seconds. In less time, refinement would only set itself up.
_LEAST_REFINEMENT = 0.1


def solve(
    problem: Problem, *, timeout: float | None = None, seed: int = 0, refine_seconds: float = 0
) -> Solution:
    """The best choices that can be found, and a lower bound on the cost of any that are feasible.

    With a `timeout` in seconds, the search goes on until then or until it has a proof. Without
    one it makes a single quick pass, whose result depends only on the problem and the seed. If
    that pass leaves a gap to the bound, it is refined for `refine_seconds`.
    """
    if not problem.costs:
        return Solution((), 0.0, 0.0, 0, True)
    clock = Clock(timeout)
    rng = np.random.default_rng(seed)
    graph = CostGraph.of(problem)
    if problem.memory is None:
        usage, limit, fitting = None, 0.0, graph
    else:
        usage = Usage.of(problem.memory, graph)
        fitting, limit = fitting_choices(usage, graph)
        usage = replace(usage, limit=limit)

    def measure(choices: np.ndarray, bound: float) -> Solution:
        cost = graph.cost(choices)
        peak = int(usage.load(choices).max()) if usage else 0
        fits = problem.memory is None or peak <= problem.memory.limit
        feasible = bool(fits) and cost < math.inf
        return Solution(tuple(choices.tolist()), cost, min(bound, cost), peak, feasible)

    found = measure(*_search(fitting, usage, rng, clock, refine_seconds))
    if usage and (found.cost == math.inf or found.peak > limit) and not clock.expired:
        # Nothing fits, so the choices that were ruled out may be the ones with the least peak.
        choices, _ = _search(graph, usage, rng, clock, 0)
        other = measure(choices, found.lower_bound)
        return min(found, other, key=lambda s: (s.cost == math.inf, s.peak, s.cost))
    return found


def _search(
    graph: CostGraph,
    usage: Usage | None,
    rng: np.random.Generator,
    clock: Clock,
    refine_seconds: float,
) -> tuple[np.ndarray, float]:
    try:
        reduced = presolve(graph, clock)
    except Expired:
        unsolved = Progress(graph, usage or Usage.none(graph))
        return unsolved.best.choices, unsolved.bound
    if reduced is None:
        return np.zeros(len(graph.costs), int), math.inf
    usage = usage.through(reduced) if usage else Usage.none(reduced.inner)
    progress = Progress(reduced.inner, usage)
    prices = PriceSearch(progress, rng)
    # The last step of the search and the way back take no longer than the way here did.
    clock = clock.within(clock.left - clock.elapsed)
    done = clock.expired or _first_pass(progress, prices, rng, clock)
    if not done and clock.left < math.inf:
        _refine(progress, prices, rng, clock)
    elif not done and refine_seconds >= _LEAST_REFINEMENT and not progress.within(TOLERANCE):
        _refine(progress, prices, rng, Clock(refine_seconds))
    return reduced.expand(progress.best.choices), progress.bound


def _first_pass(
    progress: Progress, prices: PriceSearch, rng: np.random.Generator, clock: Clock
) -> bool:
    """Returns whether nothing is left to find."""
    free = np.zeros(progress.usage.steps)
    # A rough look tells whether memory binds. If it does not, one minimum gets all the effort.
    binds = False
    if progress.usage.amounts.any():
        rough = prices.try_prices(free, SWEEPS // 2, 0, clock)
        binds = rough.excess > 0 and rough.cost < math.inf
    if not (binds or progress.within(ROUNDING) or clock.expired):
        prices.try_prices(free, 4 * SWEEPS, 0, clock)
    if progress.within(ROUNDING):
        return True
    if progress.graph.entries <= WHOLE_ENTRIES and _solve_whole(progress, NODES, clock):
        return True
    _price(progress, prices, SWEEPS, TOLERANCE, rng, clock)
    return progress.within(ROUNDING)


def _price(
    progress: Progress,
    prices: PriceSearch,
    sweeps: int,
    tolerance: float,
    rng: np.random.Generator,
    clock: Clock,
) -> None:
    """Find the prices, then a solution that fits from among the candidates at those prices."""

    def unsettled() -> bool:
        return bool(prices.candidates) and not (progress.within(tolerance) or clock.expired)

    def recombine(candidates: list[Assignment]) -> None:
        part = substitute(progress.graph, among([candidate.choices for candidate in candidates]))
        if part.inner.entries <= CANDIDATE_ENTRIES:
            solve_part(progress, part, NODES, clock)

    # Each stage leaves most of the time to those after it: prices alone are not a solution.
    if not prices.converge(ROUNDS, sweeps, tolerance, clock.part(0.4)):
        prices.balance(ROUNDS, sweeps, tolerance, clock.part(0.4))
    if unsettled():
        recombine(prices.candidates)
    if unsettled() and not progress.within(NEAR):
        prices.make_fit(sweeps, tolerance, clock)
    if unsettled():
        blend(progress, prices.candidates, prices.prices, tolerance, rng, clock)
    if unsettled():
        recombine([progress.best, *prices.candidates])


def _refine(
    progress: Progress, prices: PriceSearch, rng: np.random.Generator, clock: Clock
) -> None:
    """Run the methods one after another, repeatedly, with twice the effort in each round."""
    neighbourhoods = Neighbourhoods(progress, rng)
    small = progress.graph.entries <= MAX_ENTRIES
    sweeps, tolerance, turn = SWEEPS, TOLERANCE, max(1.0, clock.elapsed / 4)
    while not (clock.expired or progress.within(ROUNDING)):
        sweeps, tolerance, turn = 2 * sweeps, tolerance / 4, 2 * turn
        prices.try_prices(prices.prices, 4 * sweeps, 0, clock.within(turn))
        _price(progress, prices, sweeps, tolerance, rng, clock.within(2 * turn))
        if progress.within(ROUNDING):
            return
        if small and _solve_whole(progress, None, clock.within(turn)):
            return
        parts = clock.within(turn)
        while not (parts.expired or progress.within(ROUNDING)):
            neighbourhoods.improve(prices.candidates, parts)


def _solve_whole(progress: Progress, nodes: int | None, clock: Clock) -> bool:
    graph = progress.graph
    whole = substitute(graph, [np.arange(size) for size in graph.sizes])
    outcome = solve_part(progress, whole, nodes, clock)
    progress.raise_bound(outcome.bound)
    return outcome.finished
