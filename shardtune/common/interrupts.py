"""Makes Ctrl-C and SIGTERM wait for the end of work that must not be cut, such as a step."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from types import FrameType
from typing import Any, Self

_ECHO_SECONDS = 1.0
"""A launcher may pass on a signal that the process also got itself. That is not a second one."""

logger = logging.getLogger(__name__)


class Interrupts:
    """Within its block, both signals end in an exception, so that cleaning up is possible.

    The handlers that were there before still decide which. Only the main thread gets signals, so
    in any other this does nothing, as it does outside its block.
    """

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._depth, self._first = 0, inf
        self._waiting: int | None = None
        self._is_open = False

    def __enter__(self) -> Self:
        self._is_open = True
        self._take_over()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open, self._waiting = False, None
        while self._before:
            signal.signal(*self._before.popitem())

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal takes effect when this block ends. A second does at once."""
        self._take_over()  # Ray sets a handler of its own when it joins a cluster
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self._waiting and not self._depth:
            self._deliver(self._waiting, None)

    def _take_over(self) -> None:
        if self._is_open and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (self._on_signal, signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if 0 <= now - self._first < _ECHO_SECONDS:
            return
        is_first, self._first = self._first == inf, min(self._first, now)
        if self._depth and is_first:
            self._waiting = number
            logger.warning("stopping after this step, with a checkpoint. Ctrl-C again stops now.")
        else:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        self._waiting = None
        if not callable(handler := self._before[number]):
            raise SystemExit(128 + number)
        handler(number, frame)
        self._first = inf  # that handler lets the program go on
