"""The files of a checkpoint.

    checkpoint.json                 the manifest: every tensor's pieces, checksums and plain data
    parts-1f3a9c0e5b7d2468/
        rank-00000.safetensors      the pieces that rank 0 wrote, each under its tensor's name
        rank-00001.safetensors

A piece is a box of its tensor, and the pieces of a tensor do not overlap. Each piece has a CRC-32,
and so has the manifest. Format 1 had no checksums.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from opgraph.serialize import Json
from shardtune.common.files import bytes_in
from shardtune.storage.checkpoints.contents import Contents, from_format_1
from shardtune.storage.location import Location, reporting

MANIFEST = "checkpoint.json"
VERSION = 2
PARTS = re.compile(r"parts-[0-9a-f]{16}")
_KIND = "shardtune checkpoint"


class Piece(NamedTuple):
    rank: int
    """The rank in whose file it is."""
    box: Box


class Checksum:
    """The CRC-32 of a piece's dtype and values, which are added in row-major order."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self.value = dtype, zlib.crc32(dtype.name.encode())

    def add(self, block: np.ndarray) -> None:
        self.value = zlib.crc32(bytes_in(np.asarray(block, self._dtype)), self.value)


@dataclass(frozen=True)
class Manifest:
    parts: str
    """The name of the folder that holds the ranks' files."""
    tensors: Mapping[str, Sequence[Piece]]
    checksums: Mapping[int, Mapping[str, int]]
    """Of each piece, by rank and name."""
    contents: Contents
    names_in_files: Mapping[str, str] = field(default_factory=dict)
    """What the files of an older format call each tensor."""

    def to_bytes(self) -> bytes:
        tensors = {
            name: [[rank, box.factors, box.starts, box.extents] for rank, box in pieces]
            for name, pieces in self.tensors.items()
        }
        content = {
            "kind": _KIND,
            "version": VERSION,
            "parts": self.parts,
            "data": asdict(self.contents),
            "tensors": tensors,
            "checksums": self.checksums,
        }
        return json.dumps(content | {"checksum": _checksum(content)}).encode()


def file_of(folder: Location, parts: str, rank: int) -> Location:
    return folder / parts / f"rank-{rank:05}.safetensors"


def has_manifest(folder: Location) -> bool:
    with reporting("read the checkpoint", folder):
        return (folder / MANIFEST).size() is not None


def read_manifest(folder: Location) -> Manifest:
    """The manifest in today's terms, whichever format the checkpoint has."""
    if not has_manifest(folder):
        raise RunError(f"'{folder}' is not a checkpoint: it has no {MANIFEST}.")
    with reporting("read the checkpoint", folder):
        text = (folder / MANIFEST).read_all()
    try:
        content = json.loads(text)
        if content["kind"] == _KIND and content["version"] > VERSION:
            raise RunError(
                f"the checkpoint '{folder}' has version {content['version']}, and this shardtune "
                f"reads up to version {VERSION}. Upgrade shardtune."
            )
        return _manifest(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RunError(f"{MANIFEST} in '{folder}' is damaged, or is not shardtune's.") from error


def _checksum(content: Json) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _manifest(content: Json) -> Manifest:
    if content["kind"] != _KIND or not PARTS.fullmatch(content["parts"]):
        raise ValueError("not a manifest")
    tensors = {name: _pieces(entries) for name, entries in content["tensors"].items()}
    if content["version"] == 1 and "checksum" not in content:
        contents, renamed = from_format_1(content["data"], tensors)
        tensors = {new: tensors[old] for old, new in renamed.items()}
        in_files = {new: old for old, new in renamed.items()}
        return Manifest(content["parts"], tensors, {}, contents, in_files)
    if content.pop("checksum") != _checksum(content):
        raise ValueError("its checksum does not match")
    checksums = {int(rank): dict(each) for rank, each in content["checksums"].items()}
    return Manifest(content["parts"], tensors, checksums, Contents.from_json(content["data"]))


def _pieces(entries: Sequence[Sequence]) -> list[Piece]:
    pieces = []
    for rank, factors, starts, extents in entries:
        box = Box(tuple(map(tuple, factors)), tuple(starts), tuple(extents))
        ranges = list(
            zip(*(concrete(x, {}) for x in (box.factored_shape, starts, extents)), strict=True)
        )
        if any(
            type(number) is not int or number < 0 for each in ([rank], *ranges) for number in each
        ):
            raise ValueError("not a count")
        if any(start + extent > size for size, start, extent in ranges):
            raise ValueError("a piece is outside its tensor")
        pieces.append(Piece(rank, box))
    if len({piece.box.global_shape for piece in pieces}) != 1:
        raise ValueError("the pieces are not of one tensor")
    return pieces
