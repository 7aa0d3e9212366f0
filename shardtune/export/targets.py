"""What each framework can say about a layout, and how it says it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from math import prod
from typing import Any, NamedTuple

from opgraph.ir.box import chunk
from opgraph.ir.dims import Dim, Shape, product
from strategy.layouts.layout import Axes, Layout, Mesh


class Inexpressible(Exception):
    """The message completes a sentence about the tensor: 'its dimension 1 ...'."""


class Cut(NamedTuple):
    """One dimension in contiguous ranges: `size` units of `unit` elements, split by `axes`."""

    dim: int
    size: Dim
    unit: Dim
    axes: Axes


def axis_name(axis: int) -> str:
    return f"axis{axis}"


def _cut(dim: int, sizes: Shape, factor_axes: Sequence[Axes], mesh: Mesh) -> Cut:
    real = [tuple(axis for axis in axes if mesh[axis] > 1) for axes in factor_axes]
    last = max((index for index, axes in enumerate(real) if axes), default=0)
    for size, axes in zip(sizes[:last], real, strict=False):
        if size != prod(mesh[axis] for axis in axes):
            raise Inexpressible(f"its dimension {dim} is split into strided parts")
    return Cut(dim, product(sizes[: last + 1]), product(sizes[last + 1 :]), sum(real, ()))


def cuts(layout: Layout) -> list[Cut]:
    """Every dimension as plain ranges, which is all that the frameworks know."""
    axes = iter(layout.axes)
    return [
        _cut(dim, sizes or (1,), list(islice(axes, len(sizes))), layout.mesh)
        for dim, sizes in enumerate(layout.factors)
    ]


def _is_even(cut: Cut, layout: Layout) -> bool:
    """A dynamic size counts as even. The export lists what it must be a multiple of."""
    return not isinstance(cut.size, int) or cut.size % layout.count(cut.axes) == 0


def _uneven(cut: Cut, layout: Layout) -> Inexpressible:
    size, count = cut.size * cut.unit, layout.count(cut.axes)
    return Inexpressible(f"its dimension {cut.dim} ({size}) is split into {count} unequal parts")


def _even_cuts(layout: Layout) -> list[Cut]:
    found = cuts(layout)
    for cut in found:
        if not _is_even(cut, layout):
            raise _uneven(cut, layout)
    return found


def _names(cut: Cut, whole: str | None) -> Any:
    names = [axis_name(axis) for axis in cut.axes] or [whole]  # type: ignore[list-item]
    return names[0] if len(names) == 1 else names


def _out_of_order(cut: Cut) -> Inexpressible:
    order = " and then ".join(map(axis_name, cut.axes))
    return Inexpressible(f"its dimension {cut.dim} is split over {order}")


def _jax(layout: Layout) -> list[Any]:
    """The entries of a PartitionSpec."""
    return [_names(cut, None) for cut in _even_cuts(layout)]


def _chunks_like_torch(size: Dim, counts: Sequence[int]) -> bool:
    """torch.chunk rounds every part up and leaves the last ones short."""
    if not counts:
        return True
    assert isinstance(size, int)
    step = -(-size // counts[0])
    ours = [chunk(size, counts[0], index)[1] for index in range(counts[0])]
    theirs = [max(0, min(step, size - step * index)) for index in range(counts[0])]
    return ours == theirs and all(_chunks_like_torch(part, counts[1:]) for part in set(ours))


def _dtensor(layout: Layout) -> list[Any]:
    """A placement for each mesh axis."""
    placements: list[dict[str, Any]] = [{"kind": "replicate"} for _ in layout.mesh]
    for axis in layout.pending:
        placements[axis] = {"kind": "partial", "reduce_op": layout.reduction}
    for cut in cuts(layout):
        if list(cut.axes) != sorted(cut.axes):
            raise _out_of_order(cut)
        if not _is_even(cut, layout):
            alone = cut.unit == 1 and sum(size != 1 for size in layout.factors[cut.dim]) == 1
            if not (alone and _chunks_like_torch(cut.size, [layout.mesh[a] for a in cut.axes])):
                raise _uneven(cut, layout)
        for axis in cut.axes:
            placements[axis] = {"kind": "shard", "dim": cut.dim}
    return placements


def _mindspore(layout: Layout) -> list[Any]:
    """The arguments of a call of a Layout. A strategy file gives a dimension only one device axis,
    so several must be neighbours that can be merged."""
    found = _even_cuts(layout)
    for cut in found:
        if any(b < a or prod(layout.mesh[a + 1 : b]) > 1 for a, b in pairwise(cut.axes)):
            raise _out_of_order(cut)
    return [_names(cut, "None") for cut in found]


PLACEMENTS: dict[str, Callable[[Layout], list[Any]]] = {
    "jax": _jax,
    "dtensor": _dtensor,
    "mindspore": _mindspore,
}
"""Each raises Inexpressible rather than approximate."""


def layout_to_ask_for(target: str, made: Layout, read: Layout) -> Layout:
    """The layout to ask of the target, for a tensor that is `made` in one and `read` in another.

    A tensor that is added to a pending sum becomes pending itself, with no communication. DTensor
    refuses to redistribute into Partial, and takes that last step inside the operator instead.
    """
    if target != "dtensor":
        return read
    already = made.pending if made.reduction == read.reduction else ()
    return read.with_pending([axis for axis in read.pending if axis in already])
