"""Sends tensors between the stages of a pipeline.

Under most schedules two stages send to each other at the same moment, and a link holds only a
little. So a send never waits: it hands a copy to a thread, which writes it as the peer reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from runtime.transport.link import Link


def _pieces(link: Link, array: np.ndarray) -> list[np.ndarray]:
    flat, length = array.reshape(-1, copy=False), link.capacity // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _write(link: Link, pieces: list[np.ndarray]) -> None:
    """The list is emptied, so that the copy is freed although its task is still remembered."""
    pieces.reverse()
    while pieces:
        link.send(pieces.pop())


class StageLinks:
    """One rank's links to the ranks that have its coordinates in the other stages."""

    def __init__(self, links: Mapping[int, Link]) -> None:
        self._links = links
        self._writers: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._under_way: list[Future[None]] = []

    def send(self, stage: int, x: np.ndarray) -> None:
        link = self._links[stage]
        pieces = _pieces(link, np.array(x, order="C"))
        self._under_way.append(self._writers[stage].submit(_write, link, pieces))

    def receive(self, stage: int, out: np.ndarray) -> None:
        link = self._links[stage]
        for piece in _pieces(link, out):
            link.receive_into(piece)

    def flush(self) -> None:
        """Wait until all is written. After that, others may use the links."""
        while self._under_way:
            self._under_way.pop().result()
