"""Notices that a core is slow although no other process of this machine has taken it.

That happens in a virtual machine, whose host may put two of its cores on one physical core.
"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from statistics import median

import numpy as np

_SIDE, _REPEATS = 128, 4
"""The kernel is a product of square matrices. A reading is the fastest of a few."""
_FEWEST_READINGS, _MOST_READINGS = 5, 200
_SLOW = 1.4
"""A reading up to this factor above the usual one is ordinary noise."""


class SlowdownMeter:
    """A small kernel that a device times before and after its steps."""

    def __init__(self) -> None:
        self._factor, self._product = np.ones((2, _SIDE, _SIDE), np.float32)
        self._readings: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_READINGS))

    def lost_share(self, devices: int) -> float:
        """The share of its usual speed that the core lacks now, or 0 if it is not clearly slow.

        What is usual depends on the number of devices that work at once.
        """
        seconds, earlier = self._read(), self._readings[devices]
        usual = median(earlier) if len(earlier) >= _FEWEST_READINGS else seconds
        earlier.append(seconds)
        return 1 - usual / seconds if seconds > _SLOW * usual else 0.0

    def _read(self) -> float:
        seconds = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            np.matmul(self._factor, self._factor, out=self._product)
            seconds.append(time.perf_counter() - start)
        return min(seconds)
