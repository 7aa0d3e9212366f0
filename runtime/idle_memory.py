"""Keeps a device's resident memory close to what its plan needs, under Linux."""

from __future__ import annotations

import ctypes
import mmap
import sys
from pathlib import Path


def release_idle_memory() -> None:
    """Return freed heap to the system, and unmap the pages of Ray's object store that were touched
    in passing. Those are shared, so their content stays and is mapped again when it is read."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, _ = line.split(maxsplit=2)
        if b"/plasma" in line and mode.endswith(b"s"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
