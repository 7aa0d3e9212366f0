"""What collectives need from a transport, and the transport that is made of mailboxes."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

Call = Callable[[], object]

POLL_SECONDS = 0.25
"""How often a blocked device looks whether it should go on waiting."""
PATIENCE_SECONDS = 600.0
"""The longest that a device waits for a peer that is alive but sends nothing."""


class PeerLost(RuntimeError):
    """A peer died or fell silent."""


class Link(Protocol):
    """An ordered channel to one peer and one back. Both ends know each message's shape."""

    capacity: int
    """The largest message in bytes. `send` blocks only while earlier messages are unread."""
    buffer_bytes: int
    """The memory that this end sets aside for messages."""

    def send(self, array: np.ndarray) -> None: ...

    def receive(self, like: np.ndarray) -> np.ndarray:
        """The next message, which has the shape and dtype of `like`. Valid until `release`."""

    def release(self) -> None:
        """Give up the message that `receive` returned. Most transports need not be told."""
        return

    def receive_into(self, out: np.ndarray) -> None:
        """Put the next message in `out`. A transport that can save the copy overrides this."""
        out[...] = self.receive(out)
        self.release()


def wait_for(attempt: Callable[[float], bool], peer: int, alive: Callable[[], bool]) -> None:
    """Repeat `attempt(timeout)` until it succeeds, or there is a reason to give up."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not attempt(POLL_SECONDS):
        if not alive():
            raise PeerLost(f"device {peer} died")
        if time.monotonic() > deadline:
            raise PeerLost(f"device {peer} sent nothing for {PATIENCE_SECONDS:.0f} s")


class MailLink(Link):
    """Messages travel whole: `post` delivers one to the peer's end, which calls `deliver`."""

    capacity, buffer_bytes = 16 << 20, 0

    def __init__(
        self, peer: int, post: Callable[[int, np.ndarray], None], alive: Callable[[], bool]
    ) -> None:
        self._peer, self._post, self._alive = peer, post, alive
        self._inbox: queue.SimpleQueue[tuple[int, np.ndarray]] = queue.SimpleQueue()
        self._arrived: dict[int, np.ndarray] = {}  # deliveries may overtake each other
        self._sent = self._received = 0

    def deliver(self, number: int, array: np.ndarray) -> None:
        self._inbox.put((number, array))

    def send(self, array: np.ndarray) -> None:
        self._post(self._sent, array)
        self._sent += 1

    def receive(self, like: np.ndarray) -> np.ndarray:
        wait_for(self._collect, self._peer, self._alive)
        return self._arrived[self._received]

    def release(self) -> None:
        del self._arrived[self._received]
        self._received += 1

    def _collect(self, timeout: float) -> bool:
        while self._received not in self._arrived:
            try:
                number, array = self._inbox.get(timeout=timeout)
            except queue.Empty:
                return False
            self._arrived[number] = array
        return True
