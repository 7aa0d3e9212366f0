"""The deadline that every loop of the solver consults."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from opgraph.deadline import check_deadline

Item = TypeVar("Item")
_ITEMS_BETWEEN_LOOKS = 1024


class Expired(Exception):
    """Time ran out in a loop that has no use for a part of its result."""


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
        """It raises instead if the whole search is out of time, and has no use for an answer."""
        check_deadline()
        return self.left == 0

    def watching(self, items: Iterable[Item]) -> Iterator[Item]:
        """The items, until time runs out. Then it raises `Expired`, but not in a short loop."""
        for number, item in enumerate(items, 1):
            if number % _ITEMS_BETWEEN_LOOKS == 0 and self.expired:
                raise Expired
            yield item

    def part(self, fraction: float) -> "Clock":
        """A clock that runs out after this fraction of the time that is left."""
        return Clock(self.left * fraction)

    def within(self, seconds: float) -> "Clock":
        """A clock that runs out after `seconds`, or with this one if that is sooner."""
        return Clock(min(self.left, seconds))
