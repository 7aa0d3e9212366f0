"""Keeps arrays in temporary files, for work that must not depend on fitting into memory.

The files are in the folder that TMPDIR names. They go with their process, however that ends.
"""

from __future__ import annotations

import mmap
import os
import resource
import secrets
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from opgraph.ir.sources import FileRange, InMemory, Source
from opgraph.ops.buffers import ALIGNMENT
from runtime.blocks import blocks
from runtime.system.cleanup import removing

IN_MEMORY_BYTES = 32 << 20
_LEAST_MAPPED = 256 << 10
_WRITTEN_AT_ONCE = 1 << 21


@contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot write a temporary file in '{tempfile.gettempdir()}': {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error


def _append(file: IO[bytes], array: np.ndarray) -> int:
    """Write an array after the end of a file, in row-major order. Gives its offset."""
    offset = file.seek(-file.seek(0, os.SEEK_END) % ALIGNMENT, os.SEEK_END)
    for index in blocks(array.shape, _WRITTEN_AT_ONCE):
        file.write(np.ascontiguousarray(array[index]).reshape(-1).view(np.uint8).data)
    file.flush()
    return offset


class Spool:
    """Copies of arrays by key. Those that come after the first `budget` bytes go to a file."""

    def __init__(self, budget: int = IN_MEMORY_BYTES) -> None:
        self._budget = self._free = budget
        self._spare: dict[Hashable, np.ndarray] = {}
        self._file: IO[bytes] | None = None
        self._entries: dict[Hashable, np.ndarray | tuple[np.dtype, int, tuple[int, ...]]] = {}
        self._opened = ExitStack()
        self.close = weakref.finalize(self, self._opened.close)

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        if array.nbytes <= self._free:
            self._free -= array.nbytes
            copy = self._spare.pop(key, None)
            if copy is None or (copy.shape, copy.dtype) != (array.shape, array.dtype):
                copy = np.empty(array.shape, array.dtype)
            copy[...] = array
            self._entries[key] = copy
            return
        with _naming_the_folder():
            self._file = self._file or self._opened.enter_context(self._new_file())
            self._entries[key] = array.dtype, _append(self._file, array), array.shape

    def clear(self) -> None:
        """Forget all arrays. A key that comes again is written over its old copy, since the first
        touch of new memory takes several times as long as the copying."""
        self._spare = {key: x for key, x in self._entries.items() if isinstance(x, np.ndarray)}
        self._entries, self._file, self._free = {}, None, self._budget
        self._opened.close()

    def _new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def __getitem__(self, key: Hashable) -> np.ndarray:
        entry = self._entries[key]
        if isinstance(entry, np.ndarray):
            return entry
        dtype, offset, shape = entry
        assert self._file
        return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))


class SharedSpool(Spool):
    """A spool whose file has a name, so that other processes on this host can read it."""

    def source(self, key: Hashable) -> Source:
        entry = self._entries[key]
        if isinstance(entry, np.ndarray):
            return InMemory(entry.view)
        assert self._file
        return FileRange(Path(self._file.name), entry[1], entry[0])

    def _new_file(self) -> IO[bytes]:
        path = Path(tempfile.gettempdir(), f"shardtune-{secrets.token_hex(8)}.spool")
        self._opened.enter_context(removing([path]))
        path.touch(mode=0o600, exist_ok=False)
        return path.open("r+b")


class Allocator:
    """Like `np.empty`, but while `budget` bytes are in use, large arrays are mapped from files.

    The system can write the pages of such an array out whenever it needs the memory.
    """

    def __init__(self, budget: int) -> None:
        self._free = budget

    def __call__(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        size = prod(shape) * np.dtype(dtype).itemsize
        if size < _LEAST_MAPPED:
            return np.empty(shape, dtype)
        if size > self._free:
            return np.ndarray(shape, dtype, _mapped(size))
        array = np.empty(shape, dtype)
        self._free -= size
        weakref.finalize(array, self._release, size)
        return array

    def _release(self, size: int) -> None:
        self._free += size


def _mapped(size: int) -> mmap.mmap:
    with suppress(ValueError, OSError):  # each mapping keeps a file open
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _naming_the_folder(), tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error, and not a crash
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
