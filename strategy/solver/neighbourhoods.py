"""Improves a solution by solving parts of the problem exactly while the rest is held."""

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.program import solve_part
from strategy.solver.progress import Assignment, Progress
from strategy.solver.substitution import among, substitute

FIRST_ENTRIES = 4_000
MIN_ENTRIES = 500
# Past this size HiGHS can go seconds without looking at its time limit.
MAX_ENTRIES = 100_000
NODES = 200


class Neighbourhoods:
    """Draws parts at random. They grow while HiGHS finishes them, and shrink when it does not."""

    def __init__(self, progress: Progress, rng: np.random.Generator) -> None:
        self._progress = progress
        self._rng = rng
        self._entries: float = FIRST_ENTRIES

    def improve(self, candidates: list[Assignment], clock: Clock) -> None:
        progress, graph = self._progress, self._progress.graph
        best = progress.best
        picks = self._draw(candidates)
        outcome = solve_part(progress, substitute(graph, picks), NODES, clock)
        if not outcome.finished:
            self._entries = max(MIN_ENTRIES, self._entries / 2)
        elif progress.best.rank >= best.rank:
            self._entries = min(MAX_ENTRIES, self._entries * 1.3)

    def _draw(self, candidates: list[Assignment]) -> list[np.ndarray]:
        """Free two regions, so that one can take the memory that the other gives up.

        Half of the draws offer only the candidates' choices, which makes room for large regions.
        """
        graph, best = self._progress.graph, self._progress.best.choices
        if candidates and self._rng.random() < 0.5:
            offered = among([best, *(candidate.choices for candidate in candidates)])
        else:
            offered = [np.arange(size) for size in graph.sizes]
        picks = among([best])
        entries = 0
        for share in (0.5, 1.0):
            for v in graph.walk(int(self._rng.integers(len(picks)))):
                if len(picks[v]) < len(offered[v]):
                    free = sum(len(picks[u]) for u in graph.links[v] if len(picks[u]) > 1)
                    added = len(offered[v]) * (1 + free)
                    if entries + added <= share * self._entries:
                        picks[v] = offered[v]
                        entries += added
                    elif entries > 0.9 * share * self._entries:
                        break
        return picks
