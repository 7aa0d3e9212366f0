"""One writer for a folder: by a file lock on this machine, and by a lease at a URI.

Object stores have no locks. A writer there creates a lease file with a name of its own, and then
lists the folder. It goes on only if it sees no other lease, so of two that start together at most
one does. It keeps changing its file, and a lease that stays unchanged for a while was a dead
writer's. No clocks are compared.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from opgraph.deadline import check_deadline
from opgraph.errors import RunError, RunFault
from shardtune.storage.location import Local, Location

Confirm = Callable[[], None]
"""Raises unless the caller is still the only writer. Call it before replacing or removing files."""

_LEASE = ".lease"
_RENEWAL_SECONDS = 2.0
_LAPSE_SECONDS = 15.0

logger = logging.getLogger(__name__)


def exclusive(folder: Location, writer: str, remedy: str) -> AbstractContextManager[Confirm]:
    """Create the folder and be its only writer. Raises OSError if it cannot be written.

    `writer` is a noun for the messages, such as "search".
    """
    busy = RunError(f"another {writer} is writing '{folder}'. Wait, or {remedy}.")
    folder.make_folder()
    return _locked(folder, busy) if isinstance(folder, Local) else _leased(folder, writer, busy)


@contextmanager
def _locked(folder: Local, busy: RunError) -> Iterator[Confirm]:
    """The system releases the lock if the process is killed."""
    lock = FileLock(folder.path / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise busy from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _leased(folder: Location, writer: str, busy: RunError) -> Iterator[Confirm]:
    name, done = f"{_LEASE}-{secrets.token_hex(16)}", threading.Event()
    lease = folder / name

    def confirm() -> None:
        if lease.size() is None:
            raise RunFault(f"another {writer} has taken over '{folder}', so this one stops.")

    def renew() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(OSError, RunFault):  # the writer finds out when it next confirms
                confirm()
                lease.write([secrets.token_bytes(8)])

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        while True:
            _wait_for_lapse(folder, writer, busy)
            lease.write([b"new"])
            if _lease_names(folder) <= {name}:
                break
            lease.remove()  # another writer began at the same moment, so both try again
            time.sleep(_RENEWAL_SECONDS * secrets.randbelow(100) / 400)
        renewer.start()
        folder.remove_drafts()
        yield confirm
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(OSError):  # it lapses anyway
            lease.remove()


def _lease_names(folder: Location) -> set[str]:
    return {name for name in folder.names() if name.startswith(_LEASE)}


def _leases(folder: Location) -> dict[str, bytes]:
    found = {}
    for name in _lease_names(folder):
        with suppress(FileNotFoundError):
            found[name] = (folder / name).read_all()
    return found


def _wait_for_lapse(folder: Location, writer: str, busy: RunError) -> None:
    """Return when there is no lease. Raise `busy` as soon as one is renewed or taken."""
    first, deadline = _leases(folder), time.monotonic() + _LAPSE_SECONDS
    if first:
        logger.warning("waiting to see whether another %s is writing '%s'.", writer, folder)
    leases = first
    while leases and time.monotonic() < deadline:
        check_deadline()
        time.sleep(_RENEWAL_SECONDS / 4)
        leases = _leases(folder)
        if leases.items() - first.items():
            raise busy
    for name in leases:
        (folder / name).remove()
