"""Keeps a device's resident memory at what its plan needs, no less and little more, under glibc."""

from __future__ import annotations

import ctypes
import mmap
import platform
from pathlib import Path

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED = 32 << 20


def keep_freed_memory(most: int = _LARGEST_REUSED) -> None:
    """A kernel's temporaries then come from the same pages in every step. Faulting them in anew
    can take longer than the kernel. The heap shrinks only when `most` bytes at its end are free."""
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
        _LIBC.mallopt(_TRIM_THRESHOLD, most)


def release_idle_memory() -> None:
    """Return freed heap to the system, and unmap the pages of Ray's object store that were touched
    in passing. Those are shared, so their content stays and is mapped again when it is read."""
    if not _LIBC:
        return
    _LIBC.malloc_trim(0)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, _ = line.split(maxsplit=2)
        if b"/plasma" in line and mode.endswith(b"s"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
