"""The deadline of a block of work, which `--timeout` sets.

Nothing is interrupted. The long loops of every stage call `check_deadline`, so work stops only at
places that expect it. Code that writes what has to stay whole never checks.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

_DEADLINE = ContextVar("deadline", default=inf)


class TimeIsUp(BaseException):
    """It is no `Exception`, so that code which handles a stage's failures lets it pass."""


def seconds_left() -> float:
    """Infinite outside a `time_limit`."""
    return _DEADLINE.get() - time.monotonic()


def check_deadline() -> None:
    if time.monotonic() >= _DEADLINE.get():
        raise TimeIsUp


@contextmanager
def time_limit(deadline: float) -> Iterator[None]:
    """Once the monotonic clock reaches `deadline`, checks in this thread raise `TimeIsUp`."""
    token = _DEADLINE.set(min(deadline, _DEADLINE.get()))
    try:
        check_deadline()
        yield
    finally:
        _DEADLINE.reset(token)
