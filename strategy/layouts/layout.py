"""How a tensor is spread over the devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from math import prod

from opgraph.ir.box import Box, chunk, coordinate
from opgraph.ir.dims import Dim, Shape, evaluate
from opgraph.ops.rule import Reduction

Mesh = tuple[int, ...]
"""A device matrix. Ranks fill it row-major."""
Axes = tuple[int, ...]
"""Axes of a mesh, counted from the left."""


@dataclass(frozen=True)
class Layout:
    """A device matrix, a tensor map, and the device axes over which a reduction is pending.

    Each dimension is a product of factors, and it is factors that are split. That gives a split
    its unit: the outer factor of 576 = 3 x 192 splits in two as 384 and 192.
    """

    mesh: Mesh
    factors: tuple[Shape, ...]
    """The sizes of each dimension's factors, outermost first."""
    axes: tuple[Axes, ...]
    """For each factor, the mesh axes that split it, each one within the one before."""
    pending: Axes = ()
    reduction: Reduction = "sum"

    @classmethod
    def replicated(cls, mesh: Mesh, factors: tuple[Shape, ...]) -> Layout:
        return cls(mesh, factors, ((),) * sum(map(len, factors)))

    @classmethod
    def from_tensor_map(cls, mesh: Sequence[int], shape: Shape, entries: Sequence[int]) -> Layout:
        axes = tuple(() if entry < 0 else (len(mesh) - 1 - entry,) for entry in entries)
        return cls(tuple(mesh), tuple((dim,) for dim in shape), axes)

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.factors, self.axes, self.pending))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def used(self) -> frozenset[int]:
        """The mesh axes along which devices hold different data."""
        return frozenset(self.pending).union(*self.axes)

    @cached_property
    def factored_shape(self) -> Shape:
        return sum(self.factors, ())

    @property
    def dim_axes(self) -> tuple[Axes, ...]:
        """The mesh axes that split each dimension."""
        axes = iter(self.axes)
        return tuple(sum(islice(axes, len(sizes)), ()) for sizes in self.factors)

    @property
    def splits(self) -> tuple[int, ...]:
        return tuple(self.count(axes) for axes in self.dim_axes)

    @cached_property
    def is_strided(self) -> bool:
        """Whether a device holds several separate ranges of some dimension."""
        axes = iter(self.axes)
        for sizes in self.factors:
            counts = [self.count(each) for each in islice(axes, len(sizes))]
            last = max((index for index, count in enumerate(counts) if count > 1), default=0)
            if list(sizes[:last]) != counts[:last]:
                return True
        return False

    def count(self, axes: Sequence[int]) -> int:
        return prod(self.mesh[axis] for axis in axes)

    @property
    def tensor_map(self) -> list[int | list[int]]:
        """In MindSpore's numbering: mesh axes count from the right, and -1 means not split."""
        entries = [[len(self.mesh) - 1 - axis for axis in axes] or [-1] for axes in self.dim_axes]
        return [entry[0] if len(entry) == 1 else entry for entry in entries]

    @cached_property
    def box(self) -> Box:
        """What a device holds, symbolic in its coordinates."""
        starts, extents = [], []
        for size, axes in zip(self.factored_shape, self.axes, strict=True):
            start: Dim = 0
            for axis in axes:
                offset, size = chunk(size, self.mesh[axis], coordinate(axis))
                start = start + offset
            starts.append(start)
            extents.append(size)
        return Box(self.factors, tuple(starts), tuple(extents))

    def largest_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape on rank 0, which gets every remainder."""
        axes = iter(self.axes)
        return tuple(
            prod(-(-evaluate(size, sizes) // self.count(next(axes))) for size in factor_sizes)
            for factor_sizes in self.factors
        )

    def with_pending(self, axes: Sequence[int], reduction: Reduction | None = None) -> Layout:
        kind = (reduction or self.reduction) if axes else "sum"
        return Layout(self.mesh, self.factors, self.axes, tuple(sorted(axes)), kind)

    def spread_over(self, axes: Axes) -> Layout:
        """The layout of a weight whose shards are split further, along those `axes` that repeat it.

        They split the outermost factor that they divide, or else the longest.
        """
        free = tuple(axis for axis in axes if axis not in self.used and self.mesh[axis] > 1)
        pairs = zip(self.factored_shape, self.axes, strict=True)
        lengths = [evaluate(size, {}) // self.count(own) for size, own in pairs]
        if max(lengths, default=0) < self.count(free):
            return self
        even = [n for n, length in enumerate(lengths) if length and not length % self.count(free)]
        chosen = even[0] if even else lengths.index(max(lengths))
        split = (own + free if n == chosen else own for n, own in enumerate(self.axes))
        return replace(self, axes=tuple(split))

    def normalized(self) -> Layout:
        """The same placement on a mesh without axes of size 1, and with two neighbours that only
        ever act together, on a factor that they divide, as one."""
        layout = self
        for axis in reversed(range(len(self.mesh))):
            if layout.mesh[axis] == 1 and len(layout.mesh) > 1:
                layout = layout._without(axis)
        for axis in reversed(range(1, len(layout.mesh))):
            if layout._act_together(axis - 1, axis):
                layout = layout._without(axis)
        return layout

    def _act_together(self, outer: int, inner: int) -> bool:
        for size, axes in zip(self.factored_shape, self.axes, strict=True):
            if (outer, inner) in pairwise(axes):
                return isinstance(size, int) and size % self.count(axes) == 0
        return {outer, inner} <= set(self.pending) or not {outer, inner} & self.used

    def _without(self, gone: int) -> Layout:
        """Fold an axis into its left neighbour."""
        mesh = list(self.mesh)
        size = mesh.pop(gone)
        mesh[max(gone - 1, 0)] *= size

        def renumber(axes: Axes) -> Axes:
            return tuple(axis - (axis > gone) for axis in axes if axis != gone)

        axes = tuple(map(renumber, self.axes))
        return replace(self, mesh=tuple(mesh), axes=axes, pending=renumber(self.pending))

    def __str__(self) -> str:
        """One entry per mesh axis: `S(d)` splits dimension d, `R` repeats, `P` is pending.

        `S(d.f)` splits factor f of a dimension that has several.
        """
        marks = dict.fromkeys(self.pending, f"P({self.reduction})")
        axes = iter(self.axes)
        for dim, sizes in enumerate(self.factors):
            for index in range(len(sizes)):
                marks |= dict.fromkeys(next(axes), f"S({dim}.{index})" if index else f"S({dim})")
        return " ".join(marks.get(axis, "R") for axis in range(len(self.mesh)))
