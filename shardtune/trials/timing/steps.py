"""The timed steps of one plan: which of them were disturbed, and what the others show."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import exp, sqrt

import numpy as np

from opgraph.serialize import Json
from runtime.group import DeviceGroup, Measurement, summarize

DISTURBED_SHARE = 0.1
"""A step is disturbed if a device lost more than this share of it to others, or to a slow core."""
_LEAST_DISTURBANCE = 3e-4
"""Seconds. Waking a device up on an idle core can take this long."""


def student_t(degrees_of_freedom: int, probability: float) -> float:
    """The value below which Student's t distribution has this probability."""
    from scipy.special import stdtrit  # slow to import, and only measured searches need it

    return float(stdtrit(degrees_of_freedom, probability))


@dataclass(frozen=True)
class Steps:
    """Figures come from the quiet steps. Without enough of those, they come from all steps, and
    are marked as disturbed."""

    timings: np.ndarray
    """Indexed by rank, by step, and by the fields of a `Timing`."""

    @classmethod
    def take(cls, group: DeviceGroup, count: int, warm_up: int = 0) -> Steps:
        timings = group.time(warm_up + count)[:, warm_up:]
        if group.pool.devices_per_core > 1:  # The devices preempt each other.
            timings[..., 3] = 0
        return cls(timings)

    def __add__(self, later: Steps) -> Steps:
        return Steps(np.concatenate([self.timings, later.timings], axis=1))

    def __len__(self) -> int:
        return self.timings.shape[1]

    @property
    def seconds(self) -> np.ndarray:
        return self.timings[..., 0].max(axis=0)

    @property
    def lost(self) -> np.ndarray:
        return np.minimum(self.timings[..., 3].max(axis=0), 0.9 * self.seconds)

    @property
    def is_quiet(self) -> np.ndarray:
        return self.lost <= np.maximum(DISTURBED_SHARE * self.seconds, _LEAST_DISTURBANCE)

    @property
    def is_disturbed(self) -> bool:
        return bool(self.is_quiet.sum() < min(2, len(self)))

    @cached_property
    def counted(self) -> Steps:
        return self if self.is_disturbed else Steps(self.timings[:, self.is_quiet])

    @cached_property
    def measurement(self) -> Measurement:
        return summarize(self.counted.timings)

    @property
    def estimate(self) -> float:
        """The seconds of a step on a quiet machine. It steers the search, and is never shown."""
        counted = self.counted
        return float(np.median(counted.seconds - (counted.lost if self.is_disturbed else 0)))

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval around the median, by Student's t on the logarithms."""
        logs, median = np.log(self.counted.seconds), self.measurement.median
        if len(logs) < 2:
            return np.nan, np.nan
        reach = student_t(len(logs) - 1, 0.975) * logs.std(ddof=1) / sqrt(len(logs))
        return median * exp(-reach), median * exp(reach)

    def to_json(self) -> list[Json]:
        each = zip(self.seconds.tolist(), self.lost.tolist(), self.is_quiet, strict=True)
        return [
            {"step_ms": seconds * 1e3, "lost_ms": lost * 1e3, "disturbed": not is_quiet}
            for seconds, lost, is_quiet in each
        ]
