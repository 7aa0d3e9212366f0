"""Corrects the cost model by the times that trials have measured."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

_TIMINGS_KEPT = 9
"""How many trials' timings of one kernel call are kept."""
_KNOWN_SHARE = 0.1
"""Estimate the machine's slowdown only if calls that were timed earlier make up this share of the
step."""


class NodeCost(NamedTuple):
    """The modelled time of one node of a job."""

    kind: str
    key: int
    """Equal for nodes that should take equally long, in every process."""
    modelled: float
    """Seconds for one call."""
    repeats: int = 1
    """Calls in one step."""


class Corrections:
    """A call that has been timed costs what it took. Another costs what the model says, times the
    ratio by which the model has missed for its kind of kernel."""

    def __init__(self) -> None:
        self.version = 0
        """Grows whenever something is learned."""
        self.overall = 1.0
        """A factor on everything: how slowly the machine has run in the last few trials."""
        self._timed: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS_KEPT))
        self._typical: dict[int, float] = {}
        self._totals: dict[str, tuple[float, float]] = {}
        self._slowdowns: deque[float] = deque(maxlen=3)

    def corrected(self, kind: str, key: int, modelled: float, repeats: int = 1) -> float:
        seconds = self._typical[key] if key in self._typical else modelled * self.ratio([kind])
        return seconds * repeats

    def ratio(self, kinds: Collection[str]) -> float:
        """Measured over modelled time, for all calls of these kinds."""
        totals = [self._totals[kind] for kind in kinds if kind in self._totals]
        return sum(pair[0] for pair in totals) / sum(pair[1] for pair in totals) if totals else 1.0

    def untimed_share(self, costs: Sequence[NodeCost]) -> float:
        """The share of these nodes' time that is modelled, since no such call has been timed."""
        untimed = sum(self.corrected(*cost) for cost in costs if cost.key not in self._typical)
        return untimed and untimed / sum(self.corrected(*cost) for cost in costs)

    @property
    def has_timed_calls(self) -> bool:
        return bool(self._typical)

    def to_json(self) -> dict[str, Any]:
        timed = [[key, *seconds] for key, seconds in self._timed.items()]
        return {"timed": timed, "totals": self._totals, "overall": self.overall}

    def restore(self, stored: Mapping[str, Any], with_ratios: bool) -> None:
        """Ratios to the model hold only while the hardware's figures are the same."""
        for key, *seconds in stored["timed"]:
            self._timed[key].extend(seconds)
            self._typical[key] = median(seconds)
        if with_ratios:
            self._totals = {kind: tuple(pair) for kind, pair in stored["totals"].items()}
        self._note_slowdown(stored["overall"] if with_ratios or self._typical else 1.0)

    def learn(
        self, costs: Sequence[NodeCost], node_seconds: Sequence[float], total_seconds: float
    ) -> None:
        """`node_seconds` are medians, so they are scaled to add up to `total_seconds`."""
        scale = total_seconds / (sum(node_seconds) or total_seconds)
        timings: dict[NodeCost, list[float]] = defaultdict(list)
        for cost, seconds in zip(costs, node_seconds, strict=True):
            if cost.modelled:
                timings[cost].append(seconds * scale / cost.repeats)
        slowdown = self._slowdown(timings, total_seconds)
        for (kind, key, modelled, _), times in timings.items():
            if key not in self._typical:
                measured, expected = self._totals.get(kind, (0.0, 0.0))
                self._totals[kind] = measured + fmean(times) / slowdown, expected + modelled
            self._timed[key].append(fmean(times) / slowdown)
            self._typical[key] = median(self._timed[key])
        self._note_slowdown(slowdown)

    def learn_total(self, modelled: float, step_seconds: float) -> None:
        if modelled:
            self._note_slowdown(step_seconds / modelled)

    def _slowdown(self, timings: Mapping[NodeCost, Sequence[float]], total_seconds: float) -> float:
        """How much slower than at first the machine ran, by the calls that were timed before."""
        known = [cost for cost in timings if cost.key in self._typical]
        took = sum(sum(timings[cost]) * cost.repeats for cost in known)
        if took <= _KNOWN_SHARE * total_seconds:
            return self.overall
        return took / sum(self.corrected(*cost) * len(timings[cost]) for cost in known)

    def _note_slowdown(self, slowdown: float) -> None:
        self._slowdowns.append(slowdown)
        self.overall = median(self._slowdowns)
        self.version += 1
