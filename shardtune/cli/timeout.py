"""The --timeout option, which also covers what a command does before and after the search."""

from __future__ import annotations

import os
import sys
import threading
import time
from math import inf

import click

from shardtune.common.time_limit import GRACE_SECONDS

_STARTED = "shardtune.started"
_EXIT_SECONDS = 2.0
"""The part of the grace that is left for Python's own start and end."""


def _start_clock(context: click.Context, option: click.Parameter, timeout: float | None) -> object:
    context.meta[_STARTED] = time.monotonic()
    if timeout is not None and 0 < timeout < inf:
        delay = min(timeout + GRACE_SECONDS - _EXIT_SECONDS, threading.TIMEOUT_MAX)
        last_resort = threading.Timer(delay, _exit_now)
        last_resort.daemon = True
        last_resort.start()
        context.find_root().call_on_close(last_resort.cancel)
    return timeout


def _exit_now() -> None:
    """For what cannot be interrupted. A run survives a kill, and Ray ends with the driver."""
    try:
        print(
            "error: --timeout ran out during a step that cannot be interrupted. The finished "
            "trials are kept, and the same command continues.",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(1)


def seconds_left(timeout: float | None) -> float | None:
    """What loading plugins and libraries has left of the timeout. A bad value stays as it is."""
    if timeout is None or not timeout > 0:
        return timeout
    spent = time.monotonic() - click.get_current_context().meta[_STARTED]
    return max(timeout - spent, sys.float_info.min)


timeout_option = click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    is_eager=True,  # so that the clock starts before plugins run
    callback=_start_clock,
    help=f"Stop after this long. The command ends at most {GRACE_SECONDS:.0f} s later.",
)
