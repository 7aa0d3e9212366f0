"""What a device needs beyond its own rows, when an operator's sliding factor is split.

Split 8 rows between two devices, and convolve them with a 3x3 kernel. The first device makes rows
0 to 3 of the result from rows 0 to 4 of the image, so it needs row 4 from its neighbour. That row
is its *halo*. Layouts never overlap: a halo exists only while its operator runs. Lowering fetches
it with an AllToAllv, and the solver counts that in the operator's own cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

from opgraph.ir.box import Box
from opgraph.ir.dims import concrete, substitute
from opgraph.ir.graph import Node
from strategy.layouts.layout import Axes, Mesh
from strategy.layouts.sharding import Sharding


class Exchange(NamedTuple):
    """From the box that a layout gives a device to the one that its kernel takes, or back."""

    have: Box
    want: Box

    def amounts(self, at: Mapping[str, int]) -> tuple[int, int, int]:
        """The elements that one device has, that it wants, and of those, that it has already."""
        have, want = self.have.at(at), self.want.at(at)
        counts = [prod(concrete(box.extents, {})) for box in (have, want, have.overlap(want))]
        return counts[0], counts[1], counts[2]


@dataclass(frozen=True)
class Halo:
    """How one node runs under a sharding that splits its sliding factor."""

    mesh: Mesh
    axes: Axes
    """The mesh axes that split the factor."""
    dim: int
    """The operands' dimension that it is."""
    inputs: tuple[Exchange, ...]
    output: Exchange
    """The kernel may make more rows than the device keeps."""
    attrs: Mapping[str, Any]
    """The attributes that differ from device to device, such as the padding."""

    def is_local(self, exchange: Exchange) -> bool:
        """Whether each device has all that it wants, as when windows do not overlap. That is not
        known of dynamic rows."""
        have, want = (box.rows(self.dim) for box in exchange)
        margins = want.start - have.start, have.stop - want.stop
        found = (substitute(margin, at) for at in self._members() for margin in margins)
        return all(isinstance(margin, int) and margin >= 0 for margin in found)

    def busiest(self, exchange: Exchange, sizes: Mapping[str, int]) -> tuple[int, int, int]:
        """The `amounts` of the device that lacks more: the first, or one in the middle."""
        first = {f"@{axis}": 0 for axis in range(len(self.mesh))}
        middle = first | {f"@{axis}": self.mesh[axis] // 2 for axis in self.axes}
        found = (exchange.amounts({**sizes, **at}) for at in (first, middle))
        return max(found, key=lambda amounts: amounts[1] - amounts[2])

    def _members(self) -> Iterator[dict[str, int]]:
        for place in product(*(range(self.mesh[axis]) for axis in self.axes)):
            yield {f"@{axis}": at for axis, at in zip(self.axes, place, strict=True)}


def halo_of(node: Node, sharding: Sharding) -> Halo | None:
    """None if the operator has no sliding factor, or if this sharding leaves it whole."""
    sliding = node.op.sliding
    if sliding is None or (axis := sliding.axis(node)) is None:
        return None
    layouts = sharding.inputs + sharding.outputs
    if not (axes := layouts[0].dim_axes[axis]):
        return None
    own = [x.box.merged(axis) if x.dim_axes[axis] else x.box for x in layouts]
    rows, attrs = sliding.reach(node, axis, [box.rows(axis) for box in own])
    *read, made = (
        box.with_rows(axis, rows[index]) if index in rows else box for index, box in enumerate(own)
    )
    inputs = tuple(map(Exchange, own, read))
    return Halo(layouts[0].mesh, tuple(sorted(axes)), axis, inputs, Exchange(made, own[-1]), attrs)
