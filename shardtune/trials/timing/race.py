"""Finds the fastest of some plans by racing: they are timed in rounds, and losers drop out.

In a round each plan has one turn. Plans are compared within rounds, so a change in the machine's
speed falls on all alike. The plans that remain at the end are tied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, log, sqrt
from typing import Any

import numpy as np

from shardtune.trials.timing.steps import student_t

_RISK = 0.007
"""In one round, the chance that a plan drops out although it is as fast as the others."""
_NEGLIGIBLE = log(1.01)
"""A plan drops out only if it is surely slower by more than this."""
_WORTH_SIMPLICITY = log(1.02)
"""A tied plan may win by being simpler if it measured at most this much slower than the fastest."""


class Race:
    """The rounds so far, and the plans that may still be the fastest."""

    def __init__(self, trials: Sequence[int]) -> None:
        self.remaining = list(trials)
        self.rounds = 0
        self._logs: dict[int, list[float]] = {trial: [] for trial in trials}

    def run_round(self, seconds_of: Callable[[int], float]) -> None:
        """If `seconds_of` raises, the round does not count."""
        order = self.remaining[:: -1 if self.rounds % 2 else 1]
        for trial, seconds in {trial: seconds_of(trial) for trial in order}.items():
            self._logs[trial].append(log(seconds))
        self.rounds += 1
        limit = self._uncertainty + _NEGLIGIBLE
        self.remaining = [trial for trial, gap in self._gaps.items() if gap <= limit]

    @property
    def is_decided(self) -> bool:
        """Whether one plan is left, or the others are known to be too close to it to matter."""
        is_close = max(self._gaps.values()) + self._uncertainty <= _WORTH_SIMPLICITY
        return len(self.remaining) == 1 or is_close

    def winner(self, complexity: Callable[[int], Any]) -> int:
        return min((t for t, gap in self._gaps.items() if gap <= _WORTH_SIMPLICITY), key=complexity)

    @property
    def _table(self) -> np.ndarray:
        return np.array([self._logs[trial] for trial in self.remaining])

    @property
    def _gaps(self) -> dict[int, float]:
        """The logarithm of each plan's time over the fastest plan's."""
        means = self._table.mean(axis=1)
        return dict(zip(self.remaining, (means - means.min()).tolist(), strict=True))

    @property
    def _uncertainty(self) -> float:
        """How large a gap noise can explain, by a two-way analysis of variance."""
        table = self._table
        if not (freedom := (len(table) - 1) * (self.rounds - 1)):
            return inf
        noise = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
        variance = float((noise**2).sum()) / freedom
        return student_t(freedom, 1 - _RISK / (len(table) - 1)) * sqrt(2 * variance / self.rounds)
