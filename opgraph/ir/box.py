"""The part of a tensor that one device holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opgraph.ir.dims import (
    Dim,
    Expr,
    Shape,
    concrete,
    maximum,
    minimum,
    product,
    substitute,
    symbol,
)


def coordinate(axis: int) -> Expr:
    """The symbol for a device's position on one axis of the mesh."""
    return symbol(f"@{axis}")


def coordinates(mesh: Sequence[int], rank: int) -> dict[str, int]:
    """The values of the `coordinate` symbols on one rank. Ranks fill the mesh row-major."""
    return {f"@{axis}": int(at) for axis, at in enumerate(np.unravel_index(rank, mesh))}


def group_of(mesh: Sequence[int], axes: Sequence[int], rank: int) -> list[int]:
    """The ranks, in order, that differ from `rank` only on these axes of the mesh."""
    position = np.unravel_index(rank, mesh)
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(position))
    return np.arange(np.prod(mesh)).reshape(mesh)[index].ravel().tolist()


def position_in(mesh: Sequence[int], axes: Sequence[int]) -> Dim:
    """A device's place in its group along these axes, in terms of its coordinates."""
    position: Dim = 0
    for axis in axes:
        position = position * mesh[axis] + coordinate(axis)
    return position


def chunk(size: Dim, parts: int, index: Dim) -> tuple[Dim, Dim]:
    """Start and extent of one of `parts` near-equal chunks. The first get the remainder."""
    least = size // parts
    remainder = size - least * parts
    if remainder == 0:
        return index * least, least
    return index * least + minimum(index, remainder), (size + parts - 1 - index) // parts


class Rows(NamedTuple):
    """A range of one dimension."""

    start: Dim
    extent: Dim

    @property
    def stop(self) -> Dim:
        return self.start + self.extent

    @classmethod
    def within(cls, size: Dim, start: Dim, stop: Dim) -> Rows:
        """What a dimension of this size has of a range that may reach beyond it."""
        first = minimum(maximum(start, 0), size)
        return cls(first, maximum(minimum(stop, size) - first, 0))


@dataclass(frozen=True, slots=True)
class Box:
    """A range of each factor of a tensor whose dimensions are products of factors.

    A range of an inner factor is strided in the flat dimension. The device stores its elements
    in their order, in an array with the tensor's rank.
    """

    factors: tuple[Shape, ...]
    """The sizes of each dimension's factors, outermost first."""
    starts: Shape
    extents: Shape

    @property
    def factored_shape(self) -> Shape:
        return tuple(size for sizes in self.factors for size in sizes)

    @property
    def global_shape(self) -> Shape:
        return tuple(product(sizes) for sizes in self.factors)

    @property
    def shape(self) -> Shape:
        if len(self.extents) == len(self.factors):
            return self.extents
        extents = iter(self.extents)
        return tuple(product(islice(extents, len(sizes))) for sizes in self.factors)

    def offset(self, dim: int) -> Dim:
        """Where the box starts in a dimension of which only the outermost factor is cut."""
        first = sum(map(len, self.factors[:dim]))
        return self.starts[first] * product(self.factors[dim][1:])

    def rows(self, dim: int) -> Rows:
        """The range of a dimension of which only the outermost factor is cut."""
        return Rows(self.offset(dim), self.shape[dim])

    def with_rows(self, dim: int, rows: Rows) -> Box:
        """The box with another range of one dimension, which becomes a single factor."""
        first = sum(map(len, self.factors[:dim]))
        end = first + len(self.factors[dim])
        return Box(
            (*self.factors[:dim], (product(self.factors[dim]),), *self.factors[dim + 1 :]),
            (*self.starts[:first], rows.start, *self.starts[end:]),
            (*self.extents[:first], rows.extent, *self.extents[end:]),
        )

    def merged(self, dim: int) -> Box:
        """The same elements, with one dimension as a single factor."""
        return self.with_rows(dim, self.rows(dim))

    def at(self, sizes: Mapping[str, int]) -> Box:
        def bound(shape: Shape) -> Shape:
            return tuple(substitute(dim, sizes) for dim in shape)

        return Box(tuple(map(bound, self.factors)), bound(self.starts), bound(self.extents))

    def overlap(self, other: Box) -> Box:
        """What two bound boxes of one tensor have in common."""
        pairs = list(zip(self._ranges(), other._ranges(), strict=True))
        starts = tuple(max(a[0], b[0]) for a, b in pairs)
        extents = tuple(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in pairs)
        return Box(self.factors, starts, extents)

    def select(self, array: np.ndarray, outer: Box | None = None) -> np.ndarray:
        """A view, in factored shape, of this bound box in the whole tensor or in box `outer`."""
        shape = concrete(outer.extents if outer else self.factored_shape, {})
        origin = concrete(outer.starts, {}) if outer else (0,) * len(shape)
        index: list[Any] = [
            slice(start - at, stop - at)
            for (start, stop), at in zip(self._ranges(), origin, strict=True)
        ]
        return array.reshape(shape, copy=False)[(*index, ...)]

    def take(self, array: np.ndarray) -> np.ndarray:
        """This bound box of a whole tensor, as a device stores it."""
        return self.select(array).reshape(concrete(self.shape, {}))

    def _ranges(self) -> list[tuple[int, int]]:
        """The start and the stop of each factor."""
        pairs = zip(concrete(self.starts, {}), concrete(self.extents, {}), strict=True)
        return [(start, start + extent) for start, extent in pairs]

    def __str__(self) -> str:
        ranges = iter(
            str(size) if size == extent else f"{extent} of {size} from {start}"
            for size, start, extent in zip(
                self.factored_shape, self.starts, self.extents, strict=True
            )
        )
        dims = (" x ".join(islice(ranges, len(sizes))) for sizes in self.factors)
        return f"<{', '.join(dims)}>"

    __repr__ = __str__


def whole_box(shape: Sequence[Dim]) -> Box:
    return Box(tuple((size,) for size in shape), (0,) * len(shape), tuple(shape))
