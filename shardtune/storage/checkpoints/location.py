"""A file or a folder of a checkpoint, on this machine or behind a `pyarrow.fs` URI."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from opgraph.ir.region import BLOCK_ELEMENTS, Region
from opgraph.ir.sources import File, FileRange, LocalFile, Shape, Source, from_runs
from shardtune.common.files import Chunk, PathLike, user_path, write_atomically
from shardtune.storage.uris import OBJECT_STORES, is_uri, without_password


class Location(File, Protocol):
    """It can be sent to a device. What fails raises OSError, and no text shows a password."""

    def __truediv__(self, name: str) -> Location: ...

    def size(self) -> int | None:
        """Of a file. None if there is none."""

    def names(self) -> list[str]:
        """Of what a folder holds."""

    def read(self, offset: int, count: int) -> bytes: ...

    def source(self, offset: int, dtype: np.dtype) -> Source:
        """The tensor whose values begin at `offset`."""

    def make_folder(self) -> None: ...

    def write(self, chunks: Iterable[Chunk]) -> None:
        """Write a new file durably. If that is interrupted, the file is cut short."""

    def replace(self, data: bytes) -> None:
        """Whatever happens, the file has either its old content or the new."""

    def remove_folder(self) -> None:
        """As far as that is possible."""


def locate(where: PathLike | Location) -> Location:
    if not isinstance(where, str | os.PathLike):
        return where
    if not is_uri(where):
        return Local(user_path(where).absolute())
    with _as_os_error():
        system, root = _file_system(str(where))
    return Local(Path(root)) if system.type_name == "local" else _Remote(str(where))


@dataclass(frozen=True)
class Local(LocalFile, Location):
    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Location:
        return Local(self.path / name)

    def size(self) -> int | None:
        return self.path.stat().st_size if self.path.is_file() else None

    def names(self) -> list[str]:
        return [each.name for each in self.path.iterdir()]

    def read(self, offset: int, count: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(count)

    def source(self, offset: int, dtype: np.dtype) -> Source:
        return FileRange(self.path, offset, dtype)

    def make_folder(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def write(self, chunks: Iterable[Chunk]) -> None:
        with self.path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        self._flush_folder()

    def replace(self, data: bytes) -> None:
        write_atomically(self.path, data)
        self._flush_folder()

    def remove_folder(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _flush_folder(self) -> None:
        """After a power cut, the new name must be there if older files have been removed."""
        with suppress(OSError):  # not every file system can
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


@lru_cache(8)
def _file_system(uri: str) -> tuple[Any, str]:
    from pyarrow import fs

    return fs.FileSystem.from_uri(uri)


@contextmanager
def _as_os_error() -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        raise OSError(without_password(str(error)).rstrip(".")) from None


@dataclass(frozen=True, repr=False)
class _Remote(Location):
    uri: str
    below: str = ""
    """The path below the URI's own, which may end in a query."""

    def __str__(self) -> str:
        root, _, _ = without_password(self.uri).partition("?")
        return root.rstrip("/") + self.below

    def __truediv__(self, name: str) -> Location:
        return _Remote(self.uri, f"{self.below}/{name}")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        with _as_os_error():
            system, root = _file_system(self.uri)
            yield system, root.rstrip("/") + self.below

    def stamp(self) -> Hashable:
        try:
            return self.size()  # the files of a checkpoint never change
        except OSError:
            return None

    def size(self) -> int | None:
        parent, _, name = self.below.rpartition("/")
        try:
            with self._opened() as (system, path):
                return system.get_file_info(path).size
        except OSError:
            # To credentials that may list only a prefix, S3 reports a missing object as forbidden.
            if name in _Remote(self.uri, parent).names():
                raise
            return None

    def names(self) -> list[str]:
        from pyarrow import fs

        with self._opened() as (system, path):
            found = system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return [each.base_name for each in found]

    def read(self, offset: int, count: int) -> bytes:
        with self._opened() as (system, path), system.open_input_file(path) as file:
            return file.read_at(count, offset)

    def source(self, offset: int, dtype: np.dtype) -> Source:
        return _RemoteRange(self, offset, dtype)

    def make_folder(self) -> None:
        with self._opened() as (system, path):
            if system.type_name not in OBJECT_STORES:
                system.create_dir(path)

    def write(self, chunks: Iterable[Chunk]) -> None:
        with self._opened() as (system, path), system.open_output_stream(path) as file:
            for chunk in chunks:
                file.write(chunk)

    def replace(self, data: bytes) -> None:
        """By way of a draft, since closing an interrupted stream commits it."""
        suffix = f".{secrets.token_hex(8)}.tmp"
        _Remote(self.uri, self.below + suffix).write([data])
        with self._opened() as (system, path):
            if system.type_name not in OBJECT_STORES:
                system.move(path + suffix, path)
                return
            system.copy_file(path + suffix, path)  # this replaces an object in one step
            with suppress(OSError):
                system.delete_file(path + suffix)

    def remove_folder(self) -> None:
        with suppress(OSError), self._opened() as (system, path):
            system.delete_dir(path)


@dataclass(frozen=True)
class _RemoteRange(Source):
    file: Location
    offset: int
    dtype: np.dtype

    @property
    def files(self) -> list[File]:
        return [self.file]

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        def run(start: int, count: int) -> np.ndarray:
            size = self.dtype.itemsize
            data = self.file.read(self.offset + start * size, count * size) if count else b""
            return np.frombuffer(data, self.dtype)

        return from_runs(run, shape, region, BLOCK_ELEMENTS)
