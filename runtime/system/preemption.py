"""How long other processes have kept a thread from running."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_STATISTICS = Path("/proc/thread-self/schedstat")
"""Linux counts here the nanoseconds for which a thread was ready to run, but had no core."""


@contextmanager
def preemption_clock() -> Iterator[Callable[[], float]]:
    """Yields a clock in seconds that advances while the calling thread is kept from running.

    Waiting for a peer does not advance it, as it would the gap between wall time and CPU time.
    It stands still on a system that does not count this.
    """
    if not _STATISTICS.exists():
        yield lambda: 0.0
        return
    has_one_core = len(os.sched_getaffinity(0)) == 1
    with _STATISTICS.open("rb", buffering=0) as file:

        def read() -> float:
            waited = int(os.pread(file.fileno(), 128, 0).split()[1]) / 1e9
            # On one core, the threads that communicate take turns with it. That is its own work.
            return waited - (time.process_time() - time.thread_time()) if has_one_core else waited

        yield read
