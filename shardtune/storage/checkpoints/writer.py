"""How the ranks of a job write a checkpoint together.

One process reserves the folder and begins a save. Every rank then writes its pieces into a new
`parts` folder. Replacing the manifest comes last, so a save that fails or is interrupted leaves the
previous checkpoint whole.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from opgraph.errors import DivergedError, RunError
from opgraph.ir.sources import Shape
from shardtune.storage.checkpoints.format import (
    MANIFEST,
    PARTS,
    Checksum,
    Manifest,
    file_of,
    has_manifest,
    read_manifest,
)
from shardtune.storage.checkpoints.safetensors_file import encoded
from shardtune.storage.location import Location, reporting
from shardtune.storage.locks import Confirm, exclusive

Types = Mapping[str, tuple[np.dtype, Shape]]

_WRITE = "write the checkpoint"


@dataclass(frozen=True)
class Writer:
    """The one process that may replace a folder's checkpoint."""

    folder: Location
    _confirm: Confirm

    @contextmanager
    def saving(self) -> Iterator[str]:
        """Gives the name of a new `parts` folder. At the end, only the manifest's one remains."""
        parts = f"parts-{secrets.token_hex(8)}"
        self._discard_unused()
        try:
            with reporting(_WRITE, self.folder):
                (self.folder / parts).make_folder()
                marker_of(self.folder, parts).write([])
            yield parts
        finally:
            with suppress(RunError):
                self._discard_unused()

    def commit(self, manifest: Manifest) -> None:
        """Call this once every rank has written its file."""
        with reporting(_WRITE, self.folder):
            for rank in manifest.checksums:
                if file_of(self.folder, manifest.parts, rank).size() is None:
                    raise RunError(
                        f"rank {rank}'s file is not in '{self.folder}'. Save to a folder or URI "
                        "that all ranks share."
                    )
            self._confirm()
            (self.folder / MANIFEST).replace(manifest.to_bytes())

    def _discard_unused(self) -> None:
        """It raises if the manifest is not ours or is newer, so that none such is replaced."""
        with reporting(_WRITE, self.folder):
            names = self.folder.names()
            used = read_manifest(self.folder).parts if has_manifest(self.folder) else None
            self._confirm()
            for name in names:
                if PARTS.fullmatch(name) and name != used:
                    (self.folder / name).remove_folder()


@contextmanager
def reserved(folder: Location) -> Iterator[Writer]:
    with ExitStack() as stack:
        with reporting(_WRITE, folder):
            confirm = stack.enter_context(exclusive(folder, "training", "save somewhere else"))
        yield Writer(folder, confirm)


def marker_of(folder: Location, parts: str) -> Location:
    """An empty file, by which another process finds out whether it shares the folder."""
    return folder / parts / "marker"


def write_pieces(
    folder: Location,
    parts: str,
    rank: int,
    types: Types,
    blocks_of: Callable[[str], Iterable[np.ndarray]],
    unchecked: Collection[str] = (),
) -> dict[str, int]:
    """Write one rank's file, and give each piece's checksum. `blocks_of` gives a piece's values.

    Values that are not finite are refused, except in the `unchecked` tensors, such as masks.
    """
    checksums = {name: Checksum(dtype) for name, (dtype, _) in types.items()}

    def checked(name: str) -> Iterator[np.ndarray]:
        for block in blocks_of(name):
            if name not in unchecked and not np.isfinite(block).all():
                raise DivergedError(
                    f"'{name}' is no longer finite, so nothing was saved, and '{folder}' is as it "
                    "was. Go on from the last checkpoint."
                )
            checksums[name].add(block)
            yield block

    with reporting(_WRITE, folder):
        (folder / parts).make_folder()
        file_of(folder, parts, rank).write(encoded(types, checked))
    return {name: checksum.value for name, checksum in checksums.items()}
