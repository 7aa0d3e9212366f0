"""What trials have taught the cost model."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

_MEMORY = 9
"""How many trials' timings of one call are kept."""
_TELLING_SHARE = 0.1
"""Of a step, how much must be calls that were timed before, to tell the machine's pace."""


class NodeCost(NamedTuple):
    """One node of a final program."""

    kind: str
    call: int
    """Equal for nodes that should take equally long."""
    modelled: float


class Corrections:
    """A call that has been timed costs what it took. Another costs what the model says, times the
    ratio by which the model has missed for its kind of kernel."""

    def __init__(self) -> None:
        self.version = 0
        self.overall = 1.0
        """A factor on everything: how slowly the machine has run in the last few trials."""
        self._timed: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MEMORY))
        self._typical: dict[int, float] = {}
        self._totals: dict[str, tuple[float, float]] = {}
        self._paces: deque[float] = deque(maxlen=3)

    def corrected(self, kind: str, call: int, modelled: float) -> float:
        if call in self._typical:
            return self._typical[call]
        return modelled * self.ratio([kind])

    def ratio(self, kinds: Collection[str]) -> float:
        """Measured over modelled time, for all calls of these kinds."""
        totals = [self._totals[kind] for kind in kinds if kind in self._totals]
        return sum(pair[0] for pair in totals) / sum(pair[1] for pair in totals) if totals else 1.0

    def learn(
        self,
        terms: Sequence[NodeCost],
        node_seconds: Sequence[float],
        step_seconds: float,
    ) -> None:
        # Node times come from one step, which the median of many says was this much off.
        scale = step_seconds / (sum(node_seconds) or step_seconds)
        repeats: dict[NodeCost, list[float]] = defaultdict(list)
        for term, seconds in zip(terms, node_seconds, strict=True):
            if term.modelled:
                repeats[term].append(seconds * scale)
        pace = self._pace(repeats, step_seconds)
        for (kind, call, modelled), times in repeats.items():
            if call not in self._typical:
                measured, expected = self._totals.get(kind, (0.0, 0.0))
                self._totals[kind] = measured + fmean(times) / pace, expected + modelled
            self._timed[call].append(fmean(times) / pace)
            self._typical[call] = median(self._timed[call])
        self._note_pace(pace)
        self.version += 1

    def learn_total(self, modelled: float, step_seconds: float) -> None:
        if modelled:
            self._note_pace(step_seconds / modelled)

    def _pace(self, repeats: Mapping[NodeCost, Sequence[float]], step_seconds: float) -> float:
        """How much slower than at first the machine ran, by the calls that were timed before."""
        known = [t for t in repeats if t.call in self._typical]
        took = sum(sum(repeats[term]) for term in known)
        if took <= _TELLING_SHARE * step_seconds:
            return self.overall
        return took / sum(self._typical[term.call] * len(repeats[term]) for term in known)

    def _note_pace(self, pace: float) -> None:
        self._paces.append(pace)
        self.overall = median(self._paces)
