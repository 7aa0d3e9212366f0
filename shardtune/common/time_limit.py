"""Interrupts a block of code at a given moment, as Ctrl-C would, wherever it happens to be.

This is how `--timeout` reaches every stage of a search without a check in each of their loops.
Python runs no handler during a call into native code, so such a call returns first.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import isfinite
from types import FrameType

GRACE_SECONDS = 10.0
"""How long after `--timeout` a search may take to end its devices and write its report."""
_RETRY_SECONDS = 0.05
_SIGNAL = signal.SIGURG
"""Programs have no use for it and ignore it by default, so a late one does no harm."""


class TimeIsUp(KeyboardInterrupt):
    """Libraries, Ray among them, pass a KeyboardInterrupt on where they would swallow an error."""


@contextmanager
def time_limit(deadline: float) -> Iterator[None]:
    """Raise `TimeIsUp` in the block when the monotonic clock reaches `deadline`.

    It works in any thread. Blocks must not be nested, and must not write what has to stay whole.
    """
    if not isfinite(deadline):
        yield
        return
    if time.monotonic() >= deadline:
        raise TimeIsUp
    alarm = _Alarm(deadline)
    try:
        with alarm.running():
            yield
    except BaseException as error:
        if alarm.has_rung and not isinstance(error, TimeIsUp):  # a library has replaced it
            raise TimeIsUp from error
        raise


class _Alarm:
    """A thread that raises `TimeIsUp` in the thread that made it."""

    def __init__(self, deadline: float) -> None:
        self.has_rung = False
        self._deadline, self._target = deadline, threading.get_ident()
        self._is_main = threading.current_thread() is threading.main_thread()
        self._cancelled = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        watcher = threading.Thread(target=self._watch, daemon=True)
        with ExitStack() as stack:
            if self._is_main:
                before = signal.signal(_SIGNAL, self._on_signal)
                stack.callback(signal.signal, _SIGNAL, before or signal.SIG_DFL)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._cancelled.set)
            yield

    def _watch(self) -> None:
        delay = min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX)
        while not self._cancelled.wait(delay):
            delay = _RETRY_SECONDS
            if self._is_main:  # a signal also ends a sleep or a wait, but reaches no other thread
                signal.pthread_kill(self._target, _SIGNAL)
            elif not self.has_rung and _can_interrupt(sys._current_frames()[self._target]):
                self.has_rung = True
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._target), ctypes.py_object(TimeIsUp)
                )

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Raise again if the exception was swallowed, but not while the block is cleaning up."""
        cleaning_up = self.has_rung and sys.exception() is not None
        if time.monotonic() >= self._deadline and not cleaning_up and _can_interrupt(frame):
            self.has_rung = True
            raise TimeIsUp


def _can_interrupt(frame: FrameType | None) -> bool:
    """Not while the block is being entered or left, nor in an import, which would stay broken."""
    if frame is None or frame.f_code.co_filename == contextlib.__file__:
        return False
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return not any(c.co_filename == __file__ or c.co_name == "_find_and_load" for c in codes)
