"""Where a weight's values come from. Nothing is read or generated before it is asked for.

A source can read any region of its tensor, so that no process has to hold the whole. A source that
names its `files` can be sent to another process, which reads for itself if it sees the same files.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Protocol

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.ir.dtypes import stored_as
from opgraph.ir.region import BLOCK_ELEMENTS, Region

Shape = tuple[int, ...]
Allocate = Callable[[Shape, np.dtype], np.ndarray]
"""Gives an array to fill, as `np.empty` does."""

_LONGEST_SKIPPED = 8192
"""Making this many random values takes about as long as jumping over them."""


class File(Protocol):
    def stamp(self) -> Hashable:
        """Equal in two processes that see the same file. None if this one cannot see it."""


@dataclass(frozen=True)
class LocalFile:
    path: Path

    def stamp(self) -> Hashable:
        try:
            with self.path.open("rb"):
                status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


class Source(Protocol):
    """A source defines `load`, `read` or both. Do not write to the arrays that they give."""

    @property
    def files(self) -> Sequence[File] | None:
        """All that another process needs in order to read it. None if only this process can."""
        return None

    def load(self, shape: Shape) -> np.ndarray:
        """The values, in the dtype in which they are kept."""
        return self.read(shape, Region.whole(shape))

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        """The values in a region of the tensor, whose shape is `shape`."""
        return self.load(shape)[region.index]


def read_into(out: np.ndarray, source: Source, shape: Shape, region: Region) -> np.ndarray:
    """Fill `out` with a region, in the dtype of `out`. It needs memory for just one more block."""
    for block, values in _blocks(source, shape, region):
        out[block.within(region).index] = stored_as(values, out.dtype)
    return out


def is_mapped(source: Source, dtype: np.dtype) -> bool:
    """Whether the whole tensor can be had in this dtype without reading it into memory."""
    source = resolved(source)
    return isinstance(source, FileRange) and source.dtype == dtype


def whole_of(source: Source, shape: Shape, dtype: np.dtype, allocate: Allocate) -> np.ndarray:
    """A whole tensor. If a large one must be made or converted, `allocate` gives the memory."""
    if prod(shape) <= BLOCK_ELEMENTS or is_mapped(source, dtype):
        return stored_as(source.load(shape), dtype)
    return read_into(allocate(shape, dtype), source, shape, Region.whole(shape))


def blocks_of(source: Source, shape: Shape) -> Iterator[np.ndarray]:
    """A whole tensor's values in row-major order, a block at a time."""
    return (values for _, values in _blocks(source, shape, Region.whole(shape)))


def _blocks(source: Source, shape: Shape, region: Region) -> Iterator[tuple[Region, np.ndarray]]:
    whole = source.load(shape) if isinstance(resolved(source), InMemory) else None
    for block in region.blocks():
        check_deadline()
        yield block, source.read(shape, block) if whole is None else whole[block.index]


def from_runs(
    run: Callable[[int, int], np.ndarray], shape: Shape, region: Region, gap: int, start: int = 0
) -> np.ndarray:
    """A region of a row-major tensor, of which `run(start, count)` gives consecutive elements.

    Rows of up to `gap` elements are read whole, and longer ones only where they are wanted.
    """
    if not shape or not region.size:
        return run(start, region.size).reshape(region.shape)
    rows, rest, length = region.axes[0], Region(region.axes[1:]), prod(shape[1:])
    if length > gap and rest.size < length:
        return np.stack([from_runs(run, shape[1:], rest, gap, start + at * length) for at in rows])
    around = Region((range(rows[0], rows[-1] + 1), *map(range, shape[1:])))
    values = run(start + rows[0] * length, around.size).reshape(around.shape)
    return values[region.within(around).index]


@dataclass(frozen=True)
class FileRange(Source):
    """Row-major values from `offset` on. Mapped, so that taking a region reads only the region."""

    path: Path
    offset: int
    dtype: np.dtype

    @property
    def files(self) -> Sequence[File]:
        return [LocalFile(self.path)]

    def load(self, shape: Shape) -> np.ndarray:
        if not prod(shape):  # nothing cannot be mapped
            return np.empty(shape, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, shape))


@dataclass(frozen=True, eq=False)
class InMemory(Source):
    values: Callable[[], np.ndarray]

    def load(self, shape: Shape) -> np.ndarray:
        return self.values().reshape(shape)


@dataclass(frozen=True)
class Seeded(Source):
    """Uniform values with this mean and standard deviation, the same for the same seed.

    They are one stream in row-major order. Its generator, PCG64, can jump to any place in it.
    """

    seed: str
    deviation: float
    mean: float = 0.0

    @property
    def files(self) -> Sequence[File]:
        return []

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        if not self.deviation:
            fits = not isinstance(self.mean, int) or abs(self.mean) <= 2**24
            value = np.float32(self.mean) if fits else np.int32(self.mean)  # a step counter
            return np.broadcast_to(value, region.shape)
        return from_runs(self._run, shape, region, _LONGEST_SKIPPED)

    def _run(self, start: int, count: int) -> np.ndarray:
        draws, odd = divmod(start, 2)  # each draw of 64 bits gives two values
        bits = np.random.PCG64(zlib.crc32(self.seed.encode())).advance(draws)
        values = np.random.Generator(bits).random(count + odd, np.float32)[odd:]
        width = self.deviation * 12**0.5
        values *= width
        values += self.mean - width / 2
        return values


@dataclass(frozen=True)
class Pieced(Source):
    """A tensor that is kept in pieces, each with a source of its own. They must cover it."""

    pieces: tuple[tuple[Region, Source], ...]
    dtype: np.dtype

    @property
    def files(self) -> Sequence[File] | None:
        each = [source.files for _, source in self.pieces]
        return None if None in each else [file for files in each for file in files or ()]

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        result = np.empty(region.shape, self.dtype)
        for piece, source in self.pieces:
            if (common := region.overlap(piece)).size:
                result[common.within(region).index] = source.read(piece.shape, common.within(piece))
        return result


@dataclass(eq=False)
class Deferred(Source):
    """A source that is costly to find, so that this waits until it is needed."""

    find: Callable[[], Source]

    @cached_property
    def found(self) -> Source:
        return self.find()

    @property
    def files(self) -> Sequence[File] | None:
        return self.found.files

    def load(self, shape: Shape) -> np.ndarray:
        return self.found.load(shape)

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        return self.found.read(shape, region)


def resolved(source: Source) -> Source:
    return source.found if isinstance(source, Deferred) else source


@dataclass(frozen=True)
class Detached(Source):
    """Values that stayed behind in the model file when the graph was stored or sent."""

    def load(self, shape: Shape) -> np.ndarray:
        raise RuntimeError("this weight is not attached to its model")
