"""Finds a solution between one that overflows and one that wastes memory."""

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.minimiser import Minimiser
from strategy.solver.progress import Assignment, Progress
from strategy.solver.substitution import among, substitute

BISECTIONS = 8
SWEEPS = 16


def blend(
    progress: Progress,
    candidates: list[Assignment],
    prices: np.ndarray,
    tolerance: float,
    rng: np.random.Generator,
    clock: Clock,
) -> None:
    """Let part of the graph follow the candidate that uses less memory, and the rest the faster.

    Equal layers all change their sharding at the same price, so no price splits them. Here the
    price is high up to a border and low beyond it, and the border is found by bisection.
    """
    part = substitute(progress.graph, among([candidate.choices for candidate in candidates]))
    graph = part.inner
    usage = progress.usage
    overflowing = np.any([candidate.overflow > 0 for candidate in candidates], axis=0)
    cheap = part.narrow(usage.charges(prices)) / 2
    dear = part.narrow(usage.charges(prices) + prices.sum() * usage.during(overflowing))
    places = np.argsort(list(graph.walk(0))).repeat(graph.sizes)
    minimiser = Minimiser(rng)
    choices = np.zeros(len(graph.costs), int)
    slack = tolerance * abs(candidates[0].cost) / 4
    low, high = 0, len(graph.costs)
    for _ in range(BISECTIONS):
        if high - low < 2 or clock.expired or progress.within(tolerance):
            return
        border = (low + high) // 2
        tilted = graph.charged(np.where(places < border, dear, cheap))
        choices, _ = minimiser.minimise(tilted, choices, SWEEPS, slack, clock)
        fits = not progress.offer(part.expand(choices)).excess
        low, high = (low, border) if fits else (border, high)
