"""Small arrays that kernels reuse, since allocating one takes longer than computing a block."""

from __future__ import annotations

import threading
from functools import lru_cache

import numpy as np

ALIGNMENT = 64
"""The bytes of a cache line. A vector load that straddles two lines takes twice as long."""
_LARGEST_KEPT = 1 << 17
"""The most elements of a reused array. Only the unsharded evaluator asks for larger ones."""


def aligned_bytes(size: int) -> np.ndarray:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


@lru_cache(maxsize=32)
def _memory(size: int, owner: object) -> np.ndarray:
    return aligned_bytes(size)


def _rounded(size: int) -> int:
    return 1 << max(size - 1, 1).bit_length()


def temporaries(like: np.ndarray, count: int) -> list[np.ndarray]:
    """Uninitialised arrays like `like`. They are valid until this thread's next call."""
    if like.size > _LARGEST_KEPT:
        return [np.empty(like.shape, like.dtype) for _ in range(count)]
    size = _rounded(like.nbytes)
    memory = _memory(size * count, threading.get_ident())
    return [np.ndarray(like.shape, like.dtype, memory, size * index) for index in range(count)]


@lru_cache(maxsize=32)
def _filled(size: int, dtype: np.dtype, value: int) -> np.ndarray:
    array = aligned_bytes(size * dtype.itemsize).view(dtype)
    array.fill(value)
    array.flags.writeable = False
    return array


def filled(size: int, dtype: np.dtype, value: int) -> np.ndarray:
    """A read-only vector of one value."""
    if size > _LARGEST_KEPT:
        return np.full(size, value, dtype)
    return _filled(_rounded(size), dtype, value)[:size]
