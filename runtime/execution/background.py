"""Runs collectives on threads, while the device goes on computing.

Links deliver in order, and two collectives use the same links only if they share a mesh axis. So
the collectives on each axis run one at a time, in the program's order, whether in the background or
not. That order is the same on all ranks, and therefore none waits for ever.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from runtime.transport.link import Call

Axes = tuple[int, ...]


def _run(earlier: list[Future[None]], calls: Sequence[Call]) -> None:
    """If an earlier collective has failed, its links are in disorder, so this one fails too."""
    while earlier:
        earlier.pop().result()
    with np.errstate(all="ignore"):
        for call in calls:
            call()


class Background:
    """One rank's collectives that are under way. Each group that it belongs to has a thread."""

    def __init__(self) -> None:
        self._threads: dict[Axes, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._latest: dict[int, Future[None]] = {}
        """For each axis, the collective that was started last."""
        self._unawaited: dict[str, Future[None]] = {}

    def start(self, name: str, axes: Axes, calls: Sequence[Call]) -> None:
        future = self._threads[axes].submit(_run, self._on(axes), calls)
        self._unawaited[name] = future
        self._latest.update(dict.fromkeys(axes, future))

    def wait(self, name: str) -> None:
        self._unawaited.pop(name).result()

    def clear(self, axes: Axes) -> None:
        """Wait until the links along these axes are free."""
        for future in self._on(axes):
            future.result()

    def _on(self, axes: Axes) -> list[Future[None]]:
        return [self._latest[axis] for axis in axes if axis in self._latest]
