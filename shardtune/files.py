"""Reading and writing users' files."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opgraph.errors import InputError, OptionError


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` has either its old content or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Refuse an output path before the work is done, not after."""
    if path.is_dir():
        raise OptionError(f"'{path}' is a folder. Name a file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OptionError(f"cannot write '{path}': its folder is missing or read-only.")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    advice = "Save one with numpy.savez(file, name=array, ...)."
    try:
        archive = np.load(path, allow_pickle=False)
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
