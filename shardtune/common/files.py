"""Reading and writing users' files."""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from opgraph.errors import InputError, OptionError
from opgraph.redaction import shown_uri

PathLike = str | os.PathLike[str]
Chunk = bytes | memoryview
"""A part of a file's content."""

_URI = re.compile(r"[a-zA-Z][\w+.-]*://")
_URI_AS_PATH = re.compile(r"(s3|gs|gcs|abfss?|hdfs|https?|file):/")
"""`pathlib` drops one of a URI's two slashes."""


def is_uri(location: PathLike) -> bool:
    return isinstance(location, str) and bool(_URI.match(location))


def user_path(path: PathLike) -> Path:
    """A path on this machine, with `~` expanded. As in a shell, `~nobody` stays as it is."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a path is a string or a Path, and not of type {type(path).__name__}.")
    if "\0" in str(path):
        raise OptionError("a path cannot hold a null character.")
    if is_uri(path) or _URI_AS_PATH.match(str(path)):
        raise OptionError(
            f"'{shown_uri(str(path))}' is not a path on this machine. Only a run or a checkpoint "
            "may be at a URI, which must be given as a string."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _file_behind(path: Path) -> Path:
    """The regular file to which `path` leads, through any links.

    Renaming a draft over a link, a pipe or a device would destroy it.
    """
    target = Path(os.path.realpath(user_path(path)))
    if (path.exists() or target.is_symlink()) and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise OptionError(f"'{path}' is {kind}. Name a file.")
    return target


def same_file(first: Path, second: Path) -> bool:
    """Whether two paths name one file, which need not exist yet."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def bytes_in(array: np.ndarray) -> memoryview:
    """Its values in row-major order, without a copy if they lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write_atomically(path: Path, data: bytes | Iterable[Chunk]) -> None:
    """Whatever happens, `path` has either its old content or the new."""
    path = _file_behind(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Refuse an output path before the work is done, not after."""
    folder = _file_behind(path).parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"cannot write '{path}': its folder is missing or read-only.")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    advice = "Save one with numpy.savez(file, name=array, ...)."
    try:
        archive = np.load(user_path(path), allow_pickle=False)
        if isinstance(archive, np.ndarray):
            raise InputError(f"'{path}' holds one array without a name, not an .npz file. {advice}")
        with archive:
            return dict(archive)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read '{path}': {error.strerror}.") from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"'{path}' is not a whole .npz file of plain arrays. {advice}") from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez`, which cannot store an array that is named like one of its arguments."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    write_atomically(path, data.getvalue())
