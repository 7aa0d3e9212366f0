"""A file or a folder, on this machine or behind a `pyarrow.fs` URI.

Local files do not go through pyarrow, since they must be flushed to disk and mapped into memory.
"""

from __future__ import annotations

import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from opgraph.errors import OptionError, RunError
from opgraph.ir.region import BLOCK_ELEMENTS, Region
from opgraph.ir.sources import File, FileRange, LocalFile, Shape, Source, from_runs
from opgraph.redaction import shown_uri, without_secrets
from shardtune.common.files import Chunk, PathLike, is_uri, user_path, write_atomically

_OBJECT_STORES = ("s3", "gcs", "abfs")
"""These need no folders. Making one reads the bucket, which credentials for a prefix may not."""
_DRAFT = re.compile(r"\..+\.[0-9a-f]{32}\.tmp")
_READ_ATTEMPTS = 20


class Location(File, Protocol):
    """It can be sent to a device. What fails raises OSError, and no text shows a secret."""

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Location: ...

    def __truediv__(self, name: str) -> Location: ...

    def size(self) -> int | None:
        """Of a file. None if there is none."""

    def names(self) -> list[str]:
        """Of what a folder holds. A folder that does not exist holds nothing."""

    def read(self, offset: int, count: int) -> bytes: ...

    def read_all(self) -> bytes:
        """One version of a file that may be replaced meanwhile. Raises FileNotFoundError."""

    def source(self, offset: int, dtype: np.dtype) -> Source:
        """The tensor whose values begin at `offset`."""

    def make_folder(self) -> None: ...

    def write(self, chunks: Iterable[Chunk]) -> None:
        """Write a new file durably. If that is interrupted, the file is cut short."""

    def replace(self, data: bytes) -> None:
        """Whatever happens, the file has either its old content or the new."""

    def remove(self) -> None:
        """Remove a file, if it exists."""

    def remove_folder(self) -> None:
        """As far as that is possible."""

    def remove_drafts(self) -> None:
        """Remove from a folder what `replace` left there when its process was killed."""
        with suppress(OSError):
            for name in filter(_DRAFT.fullmatch, self.names()):
                (self / name).remove()


def locate(where: PathLike | Location) -> Location:
    if isinstance(where, Local | Remote):
        return where
    where = cast("PathLike", where)
    if where == "":
        raise OptionError("the path is empty. For the current folder, give '.'.")
    if not is_uri(where):
        return Local(user_path(where).absolute())
    remote = Remote(str(where))
    with reporting("open", remote), remote.opened() as (system, path):
        return Local(Path(path or "/")) if system.type_name == "local" else remote


def check_outlives_job(where: PathLike | None, option: str = "--out") -> None:
    """A Ray job runs in a temporary copy of its working folder."""
    lasting = where is not None and (is_uri(where) or user_path(where).is_absolute())
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not lasting:
        raise OptionError(
            f"inside a Ray job, a relative folder would vanish with the job. Give {option} a URI "
            "such as s3://bucket/path, or an absolute path on a disk that outlives the job."
        )


@contextmanager
def reporting(action: str, location: Location) -> Iterator[None]:
    """Turn an OSError into a RunError that says what could not be done."""
    try:
        yield
    except OSError as error:
        advice = " Check the URI and the credentials." if isinstance(location, Remote) else ""
        cause = str(error.strerror or error).rstrip(".")
        raise RunError(f"cannot {action} '{location}': {cause}.{advice}") from error


@dataclass(frozen=True)
class Local(LocalFile, Location):
    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Location:
        return Local(self.path.parent)

    def __truediv__(self, name: str) -> Location:
        return Local(self.path / name)

    def size(self) -> int | None:
        return self.path.stat().st_size if self.path.is_file() else None

    def names(self) -> list[str]:
        return [each.name for each in self.path.iterdir()] if self.path.is_dir() else []

    def read_all(self) -> bytes:
        return self.path.read_bytes()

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

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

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


@dataclass(frozen=True, repr=False)
class Remote(Location):
    uri: str
    below: str = ""
    """The path below the URI's own, which may end in a query."""

    def __repr__(self) -> str:
        root, mark, query = shown_uri(self.uri).partition("?")
        return root.rstrip("/") + self.below + mark + query

    @property
    def name(self) -> str:
        return posixpath.basename(repr(self).partition("?")[0])

    @property
    def parent(self) -> Location:
        return Remote(self.uri, self.below.rpartition("/")[0]) if self.below else self / ".."

    def __truediv__(self, name: str) -> Location:
        return Remote(self.uri, f"{self.below}/{name}")

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, str]]:
        """pyarrow's file system, and the path within it."""
        from pyarrow import ArrowException

        try:
            system, root = _file_system(self.uri)
            yield system, posixpath.normpath(root + self.below)
        except (OSError, ArrowException, UnicodeError) as error:
            # The library's own error stays in the chain of exceptions, so it is cleaned too.
            text = without_secrets(str(error), self.uri)
            error.args, error.__cause__, error.__context__ = (text,), None, None
            if isinstance(error, OSError) and error.strerror:
                error.strerror = text
            raise (FileNotFoundError if type(error) is FileNotFoundError else OSError)(
                text
            ) from None

    def stamp(self) -> Hashable:
        try:
            return self.size()  # the files of a checkpoint never change
        except OSError:
            return None

    def size(self) -> int | None:
        try:
            with self.opened() as (system, path):
                return system.get_file_info(path).size
        except OSError:
            if self._is_missing():
                return None
            raise

    def _is_missing(self) -> bool:
        """To credentials that may list only a prefix, S3 reports a missing object as forbidden."""
        return self.name not in self.parent.names()

    def names(self) -> list[str]:
        from pyarrow import fs

        with self.opened() as (system, path):
            found = system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return [each.base_name for each in found]

    def read(self, offset: int, count: int) -> bytes:
        with self.opened() as (system, path), system.open_input_file(path) as file:
            return file.read_at(count, offset)

    def read_all(self) -> bytes:
        try:
            with self.opened() as (system, path):
                return _one_version(system, path)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or not self._is_missing():
                raise
            raise FileNotFoundError(self.name) from error

    def source(self, offset: int, dtype: np.dtype) -> Source:
        return _RemoteRange(self, offset, dtype)

    def make_folder(self) -> None:
        with self.opened() as (system, path):
            if system.type_name not in _OBJECT_STORES:
                system.create_dir(path)

    def write(self, chunks: Iterable[Chunk]) -> None:
        with self.opened() as (system, path), system.open_output_stream(path) as file:
            for chunk in chunks:
                file.write(chunk)

    def replace(self, data: bytes) -> None:
        """Write a draft, then put it in place, since closing an interrupted stream commits it."""
        draft = self.parent / f".{self.name}.{secrets.token_hex(16)}.tmp"
        draft.write([data])
        with self.opened() as (system, path):
            written = posixpath.join(posixpath.dirname(path), draft.name)
            if system.type_name not in _OBJECT_STORES:
                with suppress(NotImplementedError):
                    system.move(written, path)
                    return
            system.copy_file(written, path)  # an object store replaces an object in one step
        with suppress(OSError):  # the next writer removes it
            draft.remove()

    def remove(self) -> None:
        with suppress(FileNotFoundError), self.opened() as (system, path):
            system.delete_file(path)

    def remove_folder(self) -> None:
        with suppress(OSError), self.opened() as (system, path):
            system.delete_dir(path)


def _one_version(system: Any, path: str) -> bytes:
    """An object's size and its bytes come in separate requests, so it can change between them."""

    def is_unchanged(file: Any) -> bool:
        with system.open_input_file(path) as now:  # an object's metadata include its ETag
            return (now.size(), now.metadata()) == (file.size(), file.metadata())

    for _ in range(_READ_ATTEMPTS):
        with system.open_input_file(path) as file:
            try:
                data = file.read()
            except OSError:
                if is_unchanged(file):
                    raise
                continue
            if is_unchanged(file):
                return data
    raise OSError(f"{posixpath.basename(path)} changed each time that it was read")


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
