"""Reads any box of a stored tensor, touching only the pieces that overlap it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opgraph.errors import RunError
from opgraph.ir.box import Box, whole_box
from opgraph.ir.dims import concrete
from opgraph.ir.region import Region
from opgraph.ir.sources import Pieced, blocks_of, read_into
from shardtune.common.files import PathLike
from shardtune.storage.checkpoints.contents import Contents
from shardtune.storage.checkpoints.format import (
    MANIFEST,
    Checksum,
    file_of,
    has_manifest,
    read_manifest,
)
from shardtune.storage.checkpoints.safetensors_file import Entry, read_entries
from shardtune.storage.location import Location, locate, reporting

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


class _Stored(NamedTuple):
    """One piece of a tensor."""

    file: Location
    name: str
    box: Box
    checksum: int | None = None


class StoredTensors:
    """Tensors by name, each in one or more pieces. No piece is used before its checksum matches."""

    def __init__(
        self, path: Location, pieces: Mapping[str, Sequence[_Stored]], contents: Contents | None
    ) -> None:
        self.path, self._pieces = path, pieces
        self.is_checkpoint = contents is not None
        self.contents = contents or Contents()
        self.shapes = {name: concrete(x[0].box.global_shape, {}) for name, x in pieces.items()}
        self._entries: Callable[..., Mapping[str, Entry]] = cache(read_entries)
        self._verified: set[_Stored] = set()

    @classmethod
    def of_checkpoint(cls, where: PathLike | Location) -> StoredTensors:
        folder = locate(where)
        manifest = read_manifest(folder)
        pieces = {
            name: [
                _Stored(
                    file_of(folder, manifest.parts, rank),
                    manifest.names_in_files.get(name, name),
                    box,
                    manifest.checksums.get(rank, {}).get(name),
                )
                for rank, box in each
            ]
            for name, each in manifest.tensors.items()
        }
        return cls(folder, pieces, manifest.contents)

    @classmethod
    def open(cls, where: PathLike | Location) -> StoredTensors:
        """A checkpoint, a Hugging Face folder, a safetensors file, or the index of several."""
        path = locate(where)
        if has_manifest(path):
            return cls.of_checkpoint(path)
        with reporting("read", path):
            files = _safetensors_files(path)
        pieces = {
            name: [_Stored(file, name, whole_box(entry.shape))]
            for file in files
            for name, entry in read_entries(file).items()
        }
        return cls(path, pieces, None)

    def source(self, name: str, region: Region | None = None) -> Pieced:
        """A source from which `region` of a tensor can be read, or by default all of it."""
        pieces = []
        for piece in self._pieces[name]:
            entry, place = self._entries(piece.file).get(piece.name), Region.of(piece.box)
            if entry is None or entry.shape != piece.box.shape:
                raise RunError(
                    f"'{piece.file}' is damaged: '{name}' is not the piece that is listed."
                )
            if region is None or region.overlap(place).size:
                self._verify(piece, entry)
            pieces.append((place, entry))
        if sum(place.size for place in {place for place, _ in pieces}) != prod(self.shapes[name]):
            raise RunError(f"'{self.path}' is damaged: the pieces of '{name}' do not make it up.")
        return Pieced(tuple((place, each.source) for place, each in pieces), pieces[0][1].dtype)

    def read(self, name: str, box: Box | None = None) -> np.ndarray:
        """A bound box of a tensor, as a rank stores it. Its factors need not be the pieces'."""
        shape = self.shapes[name]
        region = Region.of(box) if box else Region.whole(shape)
        source = self.source(name, region)
        with reporting("read", self.path):
            return read_into(np.empty(region.shape, source.dtype), source, shape, region)

    def _verify(self, piece: _Stored, entry: Entry) -> None:
        if piece.checksum is None or piece in self._verified:
            return
        checksum = Checksum(entry.dtype)
        with reporting("read", piece.file):
            for block in blocks_of(entry.source, entry.shape):
                checksum.add(block)
        if checksum.value != piece.checksum:
            raise RunError(
                f"'{piece.file}' is damaged: '{piece.name}' does not match its checksum. Restore "
                "the checkpoint from a copy."
            )
        self._verified.add(piece)


def _safetensors_files(path: Location) -> list[Location]:
    if path.size() is None:
        names = path.names()
        for name in (WEIGHTS_FILE, INDEX_FILE):
            if name in names and (path / name).size() is not None:
                return _safetensors_files(path / name)
        if not names:
            raise RunError(f"there is no file or folder '{path}', or it is empty.")
        raise RunError(
            f"'{path}' has no {MANIFEST}, {WEIGHTS_FILE} or {INDEX_FILE}. Files such as "
            "pytorch_model.bin are pickles, which can run code, so they are never read."
        )
    if not path.name.endswith(".json"):
        return [path]
    try:
        shards = set(json.loads(path.read_all())["weight_map"].values())
        return [path.parent / Path(name).name for name in sorted(shards)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"'{path}' is not an index of safetensors files.") from error
