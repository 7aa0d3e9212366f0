"""Ends a command that outlasts its `--timeout` in a step that does not check the deadline.

Such steps are imports, the user's own code, and calls into native code. A run survives a kill at
any moment, and Ray ends with the driver. Only the command line starts a watchdog, since a library
must not end its caller's process.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_TIMER: ContextVar[threading.Timer | None] = ContextVar("watchdog", default=None)


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _exit_now)
    timer.daemon = True
    token = _TIMER.set(timer)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _TIMER.reset(token)


def call_off_watchdog() -> None:
    """For work that must finish however late it is, such as the last upload of a run."""
    timer = _TIMER.get()
    if timer:
        timer.cancel()


def _exit_now() -> None:
    try:
        print(
            "error: --timeout ran out during a step that cannot be interrupted. The finished "
            "trials are kept, and the same command continues.",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(1)
