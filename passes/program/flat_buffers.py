"""The boxes of a fused collective, whose buffer holds one chunk for each member, in rank order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from opgraph.ir.box import Box, coordinate, coordinates, group_of, position_in
from opgraph.ir.dims import minimum, product, substitute


def _members(mesh: Sequence[int], axes: Sequence[int]) -> list[dict[str, int]]:
    """Each member's coordinates on the group's axes. The others stay symbolic."""
    names = [str(coordinate(axis)) for axis in axes]
    places = (coordinates(mesh, rank) for rank in group_of(mesh, axes, 0))
    return [{name: place[name] for name in names} for place in places]


@lru_cache(maxsize=1024)  # repeated layers have the same boxes
def of_each_member(box: Box, mesh: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Box, ...]:
    return tuple(box.at(member) for member in _members(mesh, axes))


def own_chunk(boxes: Sequence[Box], mesh: Sequence[int], axes: Sequence[int]) -> Box:
    """The range of the buffer that holds a member's `boxes`. Chunks may differ in size."""
    extent = sum(product(box.extents) for box in boxes)
    sizes = [substitute(extent, member) for member in _members(mesh, axes)]
    position = position_in(mesh, axes)
    # The start is piecewise linear in the position, and bends wherever the chunk size changes.
    start = position * sizes[-1]
    for index in range(1, len(sizes)):
        start += minimum(position, index) * (sizes[index - 1] - sizes[index])
    return Box(((sum(sizes),),), (start,), (extent,))
