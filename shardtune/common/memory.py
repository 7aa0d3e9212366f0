"""Turns a failed allocation into an error that says what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opgraph.errors import Error


class OutOfMemory(Error, MemoryError):
    """The work needs more memory than this process could get."""


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Also a decorator. Sizes are checked ahead, but not against what other programs are using."""
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        detail = f" ({str(error).rstrip('.')})" if str(error) else ""
        raise OutOfMemory(
            f"this process ran out of memory{detail}. Free some memory, use smaller sizes, or "
            "plan without running, with --predict-only."
        ) from error
