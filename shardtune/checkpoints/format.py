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
import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from opgraph.serialize import Json
from shardtune.common.files import write_atomically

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


def file_of(folder: Path, parts: str, rank: int) -> Path:
    return folder / parts / f"rank-{rank:05}.safetensors"


def check_destination(folder: Path) -> None:
    """Refuse to write over a `checkpoint.json` that is not ours, or is from a newer version."""
    if (folder / MANIFEST).exists():
        read_manifest(folder)


def write_pieces(folder: Path, parts: str, rank: int, arrays: Mapping[str, np.ndarray]) -> None:
    """The first half of a save, which every rank that has pieces does."""
    path = file_of(folder, parts, rank)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write the checkpoint '{folder}': {error}") from error


def commit(folder: Path, manifest: Manifest) -> None:
    """The second half, which one rank does once all have written. It removes older parts."""
    for rank in sorted({piece.rank for pieces in manifest.tensors.values() for piece in pieces}):
        if not file_of(folder, manifest.parts, rank).is_file():
            raise RunError(
                f"rank {rank}'s file is not in '{folder}'. Save to a folder that all ranks share."
            )
    tensors = {
        name: [[rank, box.factors, box.starts, box.extents] for rank, box in pieces]
        for name, pieces in manifest.tensors.items()
    }
    content = {"kind": _KIND, "version": VERSION, "parts": manifest.parts}
    text = json.dumps(content | {"data": manifest.data, "tensors": tensors})
    try:
        write_atomically(folder / MANIFEST, text.encode())
    except OSError as error:
        raise RunError(f"cannot write the checkpoint '{folder}': {error}") from error
    for other in folder.iterdir():
        if _PARTS.fullmatch(other.name) and other.name != manifest.parts:
            discard(folder, other.name)


def discard(folder: Path, parts: str) -> None:
    shutil.rmtree(folder / parts, ignore_errors=True)


def read_manifest(folder: Path) -> Manifest:
    damaged = RunError(f"{MANIFEST} in '{folder}' is damaged, or is not shardtune's.")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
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
        raise RunError(f"'{folder}' is not a checkpoint: it has no {MANIFEST}.") from error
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
