"""Reads any box of a stored tensor, touching only the pieces that overlap it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

import opgraph.ir.dtypes  # noqa: F401  (teaches numpy the name `bfloat16`)
from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from opgraph.serialize import Json
from shardtune.checkpoints.format import MANIFEST, file_of, read_manifest, whole_box

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def positions(box: Box) -> list[np.ndarray]:
    """For each dimension, the positions in the whole tensor that a bound box holds, ascending."""
    ranges = zip(concrete(box.starts, {}), concrete(box.extents, {}), strict=True)
    found = []
    for sizes in box.factors:
        held = np.zeros(1, int)
        for size, (start, extent) in zip(concrete(sizes, {}), ranges, strict=False):
            held = (held[:, None] * size + np.arange(start, start + extent)).ravel()
        found.append(held)
    return found


def _index(places: Sequence[np.ndarray]) -> Any:
    """Slices where they will do, since those copy much faster than lists of positions."""
    if all(each[-1] - each[0] + 1 == len(each) for each in places):
        return tuple(slice(each[0], each[-1] + 1) for each in places)
    return np.ix_(*places)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError, TypeError, AttributeError) as error:  # or an unknown dtype
        raise RunError(f"cannot read '{path}' as a safetensors file: {error}") from error


class StoredTensors:
    """Tensors by name, each in one or more pieces that are stored under that name."""

    def __init__(
        self, path: Path, pieces: Mapping[str, Sequence[tuple[Path, Box]]], data: Json
    ) -> None:
        self.path, self._pieces = path, pieces
        self.data = data
        """A checkpoint's plain data."""
        self.shapes = {name: concrete(each[0][1].global_shape, {}) for name, each in pieces.items()}

    @classmethod
    def of_checkpoint(cls, folder: Path) -> StoredTensors:
        manifest = read_manifest(folder)
        pieces = {
            name: [(file_of(folder, manifest.parts, rank), box) for rank, box in each]
            for name, each in manifest.tensors.items()
        }
        return cls(folder, pieces, manifest.data)

    @classmethod
    def open(cls, path: Path) -> StoredTensors:
        """A checkpoint, a Hugging Face folder, a safetensors file, or the index of several."""
        if (path / MANIFEST).exists():
            return cls.of_checkpoint(path)
        pieces = {}
        for each in _safetensors_files(path):
            with _opened(each) as file:
                for name in file.keys():  # noqa: SIM118  (it is not a dict)
                    pieces[name] = [(each, whole_box(file.get_slice(name).get_shape()))]
        return cls(path, pieces, {})

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        """A bound box of a tensor, as a rank stores it. Its factors need not be the pieces'."""
        wanted = positions(box or whole_box(self.shapes[name]))
        result, filled = np.empty([len(each) for each in wanted], "float32"), 0
        for path, piece in self._pieces[name]:
            pairs = zip(wanted, positions(piece), strict=True)
            common = [np.intersect1d(a, b, True, return_indices=True) for a, b in pairs]
            if any(not len(shared) for shared, _, _ in common):
                continue
            part = self._read_piece(path, name, piece, [there for _, _, there in common])
            if part.shape == result.shape:
                return part
            result = result if filled else np.empty(result.shape, part.dtype)
            result[_index([here for _, here, _ in common])] = part
            filled += part.size
        if filled != result.size:
            raise RunError(f"'{self.path}' is damaged: the pieces of '{name}' do not make it up.")
        return result

    @staticmethod
    def _read_piece(path: Path, name: str, piece: Box, places: Sequence[np.ndarray]) -> np.ndarray:
        with _opened(path) as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != piece.shape:
                raise RunError(f"'{path}' is damaged: '{name}' is not the piece that is listed.")
            if not places:
                return file.get_tensor(name)
            around = stored[tuple(slice(int(each[0]), int(each[-1]) + 1) for each in places)]
        return around[_index([each - each[0] for each in places])]


def _safetensors_files(path: Path) -> list[Path]:
    if path.is_dir():
        for name in (_SINGLE, _INDEX):
            if (path / name).exists():
                return _safetensors_files(path / name)
        raise RunError(
            f"'{path}' has no {MANIFEST}, {_SINGLE} or {_INDEX}. Files such as pytorch_model.bin "
            "are pickles, which can run code, so they are never read."
        )
    if not path.is_file():
        raise RunError(f"there is no file or folder '{path}'.")
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / Path(name).name for name in sorted(names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"'{path}' is not an index of safetensors files.") from error
