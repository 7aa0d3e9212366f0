"""The transport within a host: a ring of slots in shared memory for each direction of each pair.

A device creates the rings through which it receives. Each is unlinked as soon as its sender has
attached, and until then a cleaner watches over it, so that no name is left behind however the
processes end. Only the user can open them.
"""

from __future__ import annotations

import mmap
import os
import secrets
import shutil
import tempfile

# The semaphore behind `multiprocessing`, used directly because the public wrapper can only be
# handed to a child process. Unlike the bindings on PyPI it has a timed wait on macOS too.
from _multiprocessing import SemLock  # type: ignore[import-not-found]
from _multiprocessing import sem_unlink as _unlink_semaphore
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opgraph.errors import ClusterError
from runtime.transport.link import Link, wait_for

_SLOTS = 2
_SMALLEST_SLOT, _LARGEST_SLOT = 16 << 10, 256 << 10
_SEMAPHORE = 1
_SPINS = 20_000
"""About a millisecond. Waking a sleeping process takes longer than most messages do."""
_YIELDS = 200
"""Without a core of its own, a device offers its turn this often before it sleeps."""


def _directory() -> Path:
    return Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())


def slot_bytes(devices: int) -> int:
    """Slots that fit a core's cache. A small /dev/shm only means smaller slots."""
    slots = max(1, devices * (devices - 1) * _SLOTS)
    free = shutil.disk_usage(_directory()).free
    size = _LARGEST_SLOT
    while size > _SMALLEST_SLOT and size * slots > min(free // 2, 256 << 20):
        size //= 2
    if size * slots > free:
        raise ClusterError(
            f"{devices} devices need {size * slots >> 10} KiB in {_directory()}, which has "
            f"{free >> 10} KiB free. Enlarge it, or use --transport tcp."
        )
    return size


class Address(NamedTuple):
    """How to attach to a ring."""

    name: str
    slot_bytes: int
    pid: int

    @classmethod
    def fresh(cls, slot_bytes: int) -> Address:
        return cls(f"shardtune-{secrets.token_hex(8)}", slot_bytes, os.getpid())

    @property
    def files(self) -> list[Path]:
        """The ring's memory and, where the system shows them as files, its semaphores."""
        names = [self.name, *(f"sem.{self.name}-{kind}" for kind in "fe")]
        return [_directory() / name for name in names]


def link_bytes(address: Address) -> int:
    """Both rings of a link."""
    return 2 * _SLOTS * address.slot_bytes


class Ring:
    """The slots in shared memory through which one device sends to one other."""

    def __init__(self, address: Address, create: bool) -> None:
        self.address = address
        flags = os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0)
        descriptor = os.open(_directory() / address.name, flags, 0o600)
        with os.fdopen(descriptor, "r+b") as file:
            if create:  # written out, so that a full disk is an error now and not a SIGBUS later
                file.write(bytes(_SLOTS * address.slot_bytes))
                file.flush()
            self.memory = mmap.mmap(descriptor, _SLOTS * address.slot_bytes)
        self.filled, self.free = (
            SemLock(_SEMAPHORE, value, _SLOTS, name, False)
            if create
            else SemLock._rebuild(0, _SEMAPHORE, _SLOTS, name)
            for name, value in zip(self._semaphore_names, (0, _SLOTS), strict=True)
        )
        self._views: dict[Any, list[np.ndarray]] = {}
        self._turn = 0

    @property
    def _semaphore_names(self) -> list[str]:
        return [f"/{self.address.name}-{kind}" for kind in "fe"]

    def unlink(self) -> None:
        (_directory() / self.address.name).unlink()
        for name in self._semaphore_names:
            _unlink_semaphore(name)

    def next_slot(self, like: np.ndarray) -> np.ndarray:
        self._turn = turn = (self._turn + 1) % _SLOTS
        try:
            return self._views[like.shape, like.dtype][turn]
        except KeyError:
            if len(self._views) > 1000:  # of programs long gone
                self._views.clear()
            offsets = range(0, len(self.memory), self.address.slot_bytes)
            views = [np.ndarray(like.shape, like.dtype, self.memory, at) for at in offsets]
            self._views[like.shape, like.dtype] = views
            return views[turn]


class SharedLink(Link):
    """A link between two devices of one host, made of a ring for each direction."""

    def __init__(
        self, peer: int, incoming: Ring, outgoing: Ring, own_core: bool, alive: Callable[[], bool]
    ) -> None:
        self.capacity = min(incoming.address.slot_bytes, outgoing.address.slot_bytes)
        self.buffer_bytes = link_bytes(incoming.address)
        self.release = incoming.free.release  # type: ignore[method-assign]  # saves a call
        self._peer, self._incoming, self._outgoing, self._alive = peer, incoming, outgoing, alive
        self._spins, self._yields = range(_SPINS if own_core else _YIELDS), not own_core

    def send(self, array: np.ndarray) -> None:
        ring = self._outgoing
        if not ring.free.acquire(False):
            self._wait(ring.free)
        ring.next_slot(array)[...] = array
        ring.filled.release()

    def receive(self, like: np.ndarray) -> np.ndarray:
        ring = self._incoming
        slot = ring.next_slot(like)
        if not ring.filled.acquire(False):
            self._wait(ring.filled)
        return slot

    def _wait(self, semaphore: Any) -> None:
        acquire = semaphore.acquire
        for _ in self._spins:
            if acquire(False):
                return
            if self._yields:
                os.sched_yield()
        wait_for(lambda timeout: acquire(True, timeout), self._peer, self._alive)
