"""Reads any box of a stored tensor, touching only the pieces that overlap it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from opgraph.ir.region import Region
from opgraph.ir.sources import Pieced, read_into
from opgraph.serialize import Json
from shardtune.storage.checkpoints.format import MANIFEST, Folder, file_of, read_manifest, whole_box
from shardtune.storage.checkpoints.location import Location, locate
from shardtune.storage.checkpoints.safetensors_file import Entry, read_entries

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class StoredTensors:
    """Tensors by name, each in one or more pieces that are stored under that name."""

    def __init__(
        self, path: Folder, pieces: Mapping[str, Sequence[tuple[Location, Box]]], data: Json
    ) -> None:
        self.path, self._pieces = path, pieces
        self.data = data
        """A checkpoint's plain data."""
        self.shapes = {name: concrete(each[0][1].global_shape, {}) for name, each in pieces.items()}
        self._entries: Callable[..., Mapping[str, Entry]] = cache(read_entries)

    @classmethod
    def of_checkpoint(cls, folder: Folder) -> StoredTensors:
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
        pieces = {
            name: [(file, whole_box(entry.shape))]
            for file in map(locate, _safetensors_files(path))
            for name, entry in read_entries(file).items()
        }
        return cls(path, pieces, {})

    def source(self, name: str) -> Pieced:
        """It checks that the files hold the whole tensor, and reads no value yet."""
        pieces = []
        for file, box in self._pieces[name]:
            entry = self._entries(file).get(name)
            if entry is None or entry.shape != box.shape:
                raise RunError(f"'{file}' is damaged: '{name}' is not the piece that is listed.")
            pieces.append((Region.of(box), entry))
        regions = {region for region, _ in pieces}
        if sum(region.size for region in regions) != prod(self.shapes[name]):
            raise RunError(f"'{self.path}' is damaged: the pieces of '{name}' do not make it up.")
        return Pieced(tuple((region, each.source) for region, each in pieces), pieces[0][1].dtype)

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        """A bound box of a tensor, as a rank stores it. Its factors need not be the pieces'."""
        source, shape = self.source(name), self.shapes[name]
        region = Region.of(box) if box else Region.whole(shape)
        return read_into(np.empty(region.shape, source.dtype), source, shape, region)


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
