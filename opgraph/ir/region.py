"""A part of a tensor, as the positions that it has in each dimension.

A `Box` describes a device's part in terms of one plan's factors. A region forgets the factors, so
that parts from different plans, files and devices can be intersected.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from opgraph.ir.box import Box
from opgraph.ir.dims import concrete

Positions = range | tuple[int, ...]
"""Ascending, and a range wherever there is no gap."""

BLOCK_ELEMENTS = 1 << 21
"""Tensors are read, compared and written in blocks of at most this size."""


def _compact(positions: Any) -> Positions:
    if not len(positions):
        return range(0)
    if positions[-1] - positions[0] + 1 == len(positions):
        return range(positions[0], positions[-1] + 1)
    return tuple(np.asarray(positions).tolist())


def _common(a: Positions, b: Positions) -> Positions:
    if isinstance(a, range) and isinstance(b, range):
        return _compact(range(max(a.start, b.start), min(a.stop, b.stop)))
    return _compact(np.intersect1d(a, b, assume_unique=True).astype(int))


def _places(inner: Positions, outer: Positions) -> Positions:
    if isinstance(inner, range) and isinstance(outer, range):
        return _compact(range(inner.start - outer.start, inner.stop - outer.start))
    return _compact(np.searchsorted(outer, inner))


def _held(sizes: Sequence[int], ranges: Sequence[tuple[int, int]]) -> Positions:
    """The positions in a dimension, from a start and an extent for each of its factors."""
    inner = [extent for _, extent in ranges[1:]]
    if ranges and inner == list(sizes[1:]):
        start, extent = ranges[0]
        return _compact(range(start * prod(inner), (start + extent) * prod(inner)))
    held = np.zeros(1, int)
    for size, (start, extent) in zip(sizes, ranges, strict=True):
        held = (held[:, None] * size + np.arange(start, start + extent)).ravel()
    return _compact(held)


@dataclass(frozen=True)
class Region:
    axes: tuple[Positions, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls(tuple(map(range, shape)))

    @classmethod
    def of(cls, box: Box) -> Region:
        """The elements of a bound box, in the order in which a device stores them."""
        ranges = zip(concrete(box.starts, {}), concrete(box.extents, {}), strict=True)
        factors = (concrete(sizes, {}) for sizes in box.factors)
        return cls(tuple(_held(sizes, [next(ranges) for _ in sizes]) for sizes in factors))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def index(self) -> Any:
        """For numpy: slices where they will do, since those give a view."""
        runs = [slice(each.start, each.stop) for each in self.axes if isinstance(each, range)]
        if len(runs) == len(self.axes):
            return (*runs, ...)
        return np.ix_(*(np.asarray(each, int) for each in self.axes))

    def overlap(self, other: Region) -> Region:
        return Region(tuple(map(_common, self.axes, other.axes)))

    def within(self, outer: Region) -> Region:
        """Where this region lies in an array that holds just `outer`, which contains it."""
        return Region(tuple(map(_places, self.axes, outer.axes)))

    def blocks(self, limit: int | None = None) -> Iterator[Region]:
        """Parts of at most `limit` elements, which make up the region in row-major order."""
        shape, limit = self.shape, limit or BLOCK_ELEMENTS
        if self.size <= limit:
            if self.size:
                yield self
            return
        cut = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= limit)
        step = limit // prod(shape[cut + 1 :])
        for outer in product(*self.axes[:cut]):
            for start in range(0, shape[cut], step):
                rows = _compact(self.axes[cut][start : start + step])
                yield Region((*(range(at, at + 1) for at in outer), rows, *self.axes[cut + 1 :]))
