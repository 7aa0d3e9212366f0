"""Finds a solution between one that overflows and one that wastes memory."""

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.minimiser import Minimiser
from strategy.solver.progress import Candidate, Progress
from strategy.solver.substitution import among, substitute

# Memory is this many times dearer on one side of the border, and cheaper on the other.
TILT = 2.0
BISECTIONS = 8
SWEEPS = 16


def blend(
    progress: Progress,
    rivals: list[Candidate],
    prices: np.ndarray,
    tolerance: float,
    rng: np.random.Generator,
    clock: Clock,
) -> None:
    """Let part of the graph follow the frugal rival and the rest the fast one.

    Equal layers all change their sharding at the same price, so no price splits them. Here the
    price is high up to a border and low beyond it, and the border is found by bisection.
    """
    part = substitute(progress.graph, among([rival.choices for rival in rivals]))
    graph = part.inner
    charges = part.narrow(progress.usage.charges(prices))
    places = np.argsort(list(graph.walk(0))).repeat(graph.sizes)
    minimiser = Minimiser(rng)
    choices = np.zeros(len(graph.costs), int)
    slack = tolerance * abs(rivals[0].cost) / 4
    low, high = 0, len(graph.costs)
    for _ in range(BISECTIONS):
        if high - low < 2 or clock.expired or progress.within(tolerance):
            return
        border = (low + high) // 2
        tilted = graph.charged(charges * np.where(places < border, TILT, 1 / TILT))
        choices, _ = minimiser.minimise(tilted, choices, SWEEPS, slack, clock)
        fits = not progress.offer(part.expand(choices)).excess
        low, high = (low, border) if fits else (border, high)
