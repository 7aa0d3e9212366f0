"""The deadline that every loop of the solver consults."""

import math
import time


class Clock:
    """Without a timeout it never expires, so that nothing depends on the machine's speed."""

    def __init__(self, timeout: float | None) -> None:
        self._start = time.monotonic()
        self._deadline = self._start + (math.inf if timeout is None else timeout)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.left == 0

    def part(self, fraction: float) -> "Clock":
        """A clock that runs out after this fraction of the time that is left."""
        return Clock(self.left * fraction)

    def within(self, seconds: float) -> "Clock":
        """A clock that runs out after `seconds`, or with this one if that is sooner."""
        return Clock(min(self.left, seconds))
