"""The --timeout option, which also covers what a command does before and after the search."""

from __future__ import annotations

import sys
import time
from math import inf

import click

from shardtune.cli.flags import flag
from shardtune.common.watchdog import watchdog
from shardtune.options.search import GRACE_SECONDS, SearchOptions

_STARTED = "shardtune.started"
_EXIT_SECONDS = 2.0
"""The part of the grace that is left for Python's own start and end."""


def _start_clock(context: click.Context, option: click.Parameter, timeout: float | None) -> object:
    context.meta[_STARTED] = time.monotonic()
    if timeout is not None and 0 < timeout < inf:
        context.find_root().with_resource(watchdog(timeout + GRACE_SECONDS - _EXIT_SECONDS))
    return timeout


def seconds_left(timeout: float | None) -> float | None:
    """What loading plugins and libraries has left of the timeout. A bad value stays as it is."""
    if timeout is None or not timeout > 0:
        return timeout
    spent = time.monotonic() - click.get_current_context().meta[_STARTED]
    return max(timeout - spent, sys.float_info.min)


# It is eager so that the clock starts before plugins run.
timeout_option = flag(SearchOptions, "timeout", type=float, is_eager=True, callback=_start_clock)
