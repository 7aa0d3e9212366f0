"""One writer for a run folder on this machine. At a URI, a lease does that (see `remote.py`)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from opgraph.errors import RunError


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create the folder, and hold its lock. The system releases it if the process is killed."""
    lock = FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise RunError(
            f"another search is writing '{path}'. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise RunError(f"cannot write to '{path}': {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
