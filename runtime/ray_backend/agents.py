"""Ends the private Ray's agents with the driver.

If the driver is killed, Ray's other processes die with it. The raylet's two agents instead spend
a minute trying to tell the head, which is dead too.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.05


def _raylets() -> list[psutil.Process]:
    return [child for child in psutil.Process().children() if child.name() == "raylet"]


@contextmanager
def reporting_agents(report: Callable[[int], None]) -> Iterator[None]:
    """Report, as it appears, the id of each agent of a raylet that this block starts."""
    known, done = set(_raylets()), threading.Event()

    def look() -> None:
        with suppress(psutil.Error):  # one has ended meanwhile
            for raylet in set(_raylets()) - known:
                for child in set(raylet.children()) - known:
                    start = " ".join(child.cmdline()[:3])  # it soon replaces this with a title
                    if "/agent.py" in start or "/agent/main.py" in start or "Agent" in start:
                        known.add(child)
                        report(child.pid)

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            look()
        look()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
