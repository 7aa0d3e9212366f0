"""Sources that show another source's values in another arrangement, and read only what is asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from opgraph.ir.region import Positions, Region
from opgraph.ir.sources import File, Shape, Source, from_runs


@dataclass(frozen=True)
class _Derived(Source):
    original: Source
    original_shape: Shape

    @property
    def files(self) -> Sequence[File] | None:
        return self.original.files


@dataclass(frozen=True)
class Window(_Derived):
    """A box of the original, with its axes in another order and with new axes of size 1."""

    axes: tuple[int | None, ...]
    """The original's axis for each of these, or None for a new one."""
    starts: tuple[int, ...]
    """Where the box begins, on each of the original's axes."""

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        wanted = dict(zip(self.axes, region.axes, strict=True))
        inner = Region(tuple(_shifted(wanted[n], start) for n, start in enumerate(self.starts)))
        values = self.original.read(self.original_shape, inner)
        order = [axis for axis in self.axes if axis is not None]
        return values.transpose(order).reshape(region.shape)


def _shifted(positions: Positions, by: int) -> Positions:
    if isinstance(positions, range):
        return range(positions.start + by, positions.stop + by)
    return tuple(position + by for position in positions)


@dataclass(frozen=True)
class Reshaped(_Derived):
    """The same values in row-major order. It reads whole rows of the original's first axis."""

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        return from_runs(self._run, shape, region, gap=prod(shape))

    def _run(self, start: int, count: int) -> np.ndarray:
        if not self.original_shape or not count:
            return self.original.load(self.original_shape).ravel()[:count]
        rest = self.original_shape[1:]
        first, skipped = divmod(start, prod(rest))
        rows = range(first, (start + count - 1) // prod(rest) + 1)
        values = self.original.read(self.original_shape, Region((rows, *map(range, rest))))
        return values.ravel()[skipped : skipped + count]
