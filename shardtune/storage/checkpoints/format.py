"""A checkpoint folder, and how several ranks write one.

    checkpoint.json                 the manifest: every tensor's pieces, and plain data
    parts-1f3a9c0e5b7d2468/
        rank-00000.safetensors      the pieces that rank 0 wrote, each under its tensor's name
        rank-00001.safetensors

A piece is a box of its tensor, and the pieces of a tensor do not overlap. Each save writes a new
`parts` folder and then replaces the manifest, so an interrupted save leaves the old checkpoint.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from opgraph.serialize import Json
from shardtune.common.files import Chunk
from shardtune.storage.checkpoints.location import Location, locate
from shardtune.storage.checkpoints.safetensors_file import encoded

Folder = Path | Location

MANIFEST = "checkpoint.json"
VERSION = 1
_KIND = "shardtune checkpoint"
_PARTS = re.compile(r"parts-[0-9a-f]{16}")


class Piece(NamedTuple):
    rank: int
    """The rank in whose file it is."""
    box: Box


@dataclass(frozen=True)
class Manifest:
    parts: str
    """The name of the folder that holds the ranks' files."""
    tensors: Mapping[str, Sequence[Piece]]
    data: Json = field(default_factory=dict)
    """Whatever is not a tensor, such as an optimizer's settings."""


def whole_box(shape: Sequence[int]) -> Box:
    return Box(tuple((size,) for size in shape), (0,) * len(shape), tuple(shape))


def new_parts() -> str:
    """A name for the `parts` folder of one save, which all ranks must be told."""
    return f"parts-{secrets.token_hex(8)}"


def file_of(folder: Folder, parts: str, rank: int) -> Location:
    return locate(folder) / parts / f"rank-{rank:05}.safetensors"


def has_manifest(folder: Folder) -> bool:
    try:
        return (locate(folder) / MANIFEST).size() is not None
    except OSError as error:
        raise RunError(f"cannot read the checkpoint '{folder}': {error}.") from error


def check_destination(folder: Folder) -> None:
    """Refuse to write over a `checkpoint.json` that is not ours, or is from a newer version."""
    if has_manifest(folder):
        read_manifest(folder)


@contextmanager
def writing(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"cannot write the checkpoint '{folder}': {cause}.") from error


def write_file(folder: Folder, parts: str, rank: int, chunks: Iterable[Chunk]) -> None:
    """The first half of a save, which every rank that has pieces does."""
    with writing(folder):
        (locate(folder) / parts).make_folder()
        file_of(folder, parts, rank).write(chunks)


def write_pieces(folder: Folder, parts: str, rank: int, arrays: Mapping[str, np.ndarray]) -> None:
    types = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    write_file(folder, parts, rank, encoded(types, lambda name: [arrays[name]]))


def commit(folder: Folder, manifest: Manifest) -> None:
    """The second half, which one rank does once all have written. It removes older parts."""
    ranks = {piece.rank for pieces in manifest.tensors.values() for piece in pieces}
    tensors = {
        name: [[rank, box.factors, box.starts, box.extents] for rank, box in pieces]
        for name, pieces in manifest.tensors.items()
    }
    content = {"kind": _KIND, "version": VERSION, "parts": manifest.parts}
    text = json.dumps(content | {"data": manifest.data, "tensors": tensors})
    with writing(folder):
        for rank in sorted(ranks):
            if file_of(folder, manifest.parts, rank).size() is None:
                raise RunError(
                    f"rank {rank}'s file is not in '{folder}'. Save to a folder that all ranks "
                    "share."
                )
        (locate(folder) / MANIFEST).replace(text.encode())
    discard_unused(folder)


def discard(folder: Folder, parts: str) -> None:
    (locate(folder) / parts).remove_folder()


def discard_unused(folder: Folder) -> None:
    """Remove the parts of earlier saves, and of saves that were interrupted."""
    with suppress(OSError, RunError):
        used = read_manifest(folder).parts if has_manifest(folder) else None
        for name in locate(folder).names():
            if _PARTS.fullmatch(name) and name != used:
                discard(folder, name)


def read_manifest(folder: Folder) -> Manifest:
    damaged = RunError(f"{MANIFEST} in '{folder}' is damaged, or is not shardtune's.")
    try:
        if (size := (file := locate(folder) / MANIFEST).size()) is None:
            raise RunError(f"'{folder}' is not a checkpoint: it has no {MANIFEST}.")
        content = json.loads(file.read(0, size))
        if content["kind"] != _KIND:
            raise damaged
        if content["version"] > VERSION:
            raise RunError(
                f"the checkpoint '{folder}' has version {content['version']}, and this shardtune "
                f"reads version {VERSION}. Upgrade shardtune."
            )
        if not _PARTS.fullmatch(content["parts"]):
            raise damaged
        tensors = {name: _pieces(entries) for name, entries in content["tensors"].items()}
        return Manifest(content["parts"], tensors, dict(content["data"]))
    except OSError as error:
        raise RunError(f"cannot read the checkpoint '{folder}': {error}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged from error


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
