"""Remembers hashes of large files between commands, for as long as the files are unchanged."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from opgraph.deadline import check_deadline
from shardtune.common.cache import cache_folder
from shardtune.common.files import write_atomically

_LEAST_BYTES = 32 << 20
"""Smaller files are hashed in a few hundredths of a second."""
_BLOCK_BYTES = 1 << 20
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class _Stamp(NamedTuple):
    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Any write moves this time, and no program can set it back."""

    @classmethod
    def of(cls, path: Path) -> _Stamp:
        status = path.stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(path.resolve(), status.st_ino, status.st_size, *times)

    @property
    def is_settled(self) -> bool:
        """A write within one tick of the file system's clock would leave the stamp as it is."""
        tick = _FINE_TICK_NS if self.changed_ns % 1_000_000 else _COARSE_TICK_NS
        return time.time_ns() - self.changed_ns > tick


def remembered_digest(what: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """`compute` gives a SHA-256 in hex, which must depend only on `what` and on these files."""
    stamps = list(map(_Stamp.of, files))
    if sum(each.size for each in stamps) < _LEAST_BYTES or not all(x.is_settled for x in stamps):
        return compute()
    name = f"{hashlib.sha256(repr((what, stamps)).encode()).hexdigest()[:32]}.sha256"
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := (cache_folder() / name).read_text()):
            return digest
    digest = compute()
    with suppress(OSError):
        if list(map(_Stamp.of, files)) == stamps:
            write_atomically(cache_folder() / name, digest.encode())
    return digest


def _digest_of(file: BinaryIO) -> bytes:
    hashes = hashlib.sha256()
    while block := file.read(_BLOCK_BYTES):
        check_deadline()
        hashes.update(block)
    return hashes.digest()


def digest_of_files(files: Sequence[Path]) -> str:
    """Of their contents, in this order."""

    def compute() -> str:
        hashes = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                hashes.update(_digest_of(file))
        return hashes.hexdigest()

    return remembered_digest("contents", files, compute)
