"""Converters for the operators that read or write at positions given by a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from opgraph.frontends.torch.converters.call import AtenCall, Converters, along, axis_of
from opgraph.frontends.torch.converters.shape_ops import cut
from opgraph.ir.dims import Shape, product
from opgraph.ir.tensor import Operand, Tensor
from opgraph.ops.shapes import broadcast, require
from opgraph.ops.views import without_axes

Indices = Sequence[Tensor | None]


def _embedding(call: AtenCall, table: Tensor, ids: Tensor, padding: int, *flags: bool) -> Tensor:
    """The row of the padding index is read like any other, but is not trained."""
    require(not flags[0], "`scale_grad_by_freq` is not supported.")
    rows = table.apply("Gather", call.index(ids, table.shape[0]), axis=0)
    if padding < 0 or (fixed := call.builder.detached(rows)) is rows:
        return rows
    return ids.apply("Equal", padding).reshape((*ids.shape, 1)).apply("Where", fixed, rows)


def _embedding_bag(
    call: AtenCall,
    table: Tensor,
    ids: Tensor,
    starts: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int | None = None,
) -> list[Tensor]:
    """The sum (mode 0) or the mean (mode 1) of the rows in each bag, without the padding."""
    require(mode != 2 and not by_frequency, "only plain sums and means are supported.")
    bags = starts.shape[0] - has_end
    length = call.builder.stride_from_zero(starts)

    def pooled(x: Tensor) -> Tensor:
        if length and bags * length == ids.shape[0]:
            return without_axes(x.reshape((bags, length, x.shape[1])).sum([1]), (1,))
        begun = along(call.positions(ids.shape[0]), 0, 2).apply(
            "GreaterOrEqual", cut(starts, 0, 0, bags).cast("int64")
        )
        bag = begun.cast("int64").sum([1]) - 1
        return x.apply("ScatterNDAdd", bag, shape=(bags, x.shape[1]), batch_dims=0)

    skipped = -1 if padding is None else padding if padding >= 0 else table.shape[0] + padding
    counted = along(ids.apply("Equal", skipped).apply("Not"), 0, 2)
    rows = table.apply("Gather", call.index(ids, table.shape[0]), axis=0)
    share = call.tensor(counted)
    rows = rows if padding is None else rows * share
    total = pooled(rows * along(weights, 0, 2) if weights else rows)
    return [total / pooled(share).apply("Max", 1) if mode else total]


def _take(call: AtenCall, x: Tensor, axis: int, index: Tensor, wraps: bool = True) -> Tensor:
    """Reading every position in order needs no node, and so leaves the axis free to split.

    If it `wraps`, a negative index counts from the end.
    """
    size = x.shape[axis]
    if index.value.size == size and call.builder.stride_from_zero(index) == 1:
        return x.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    return x.apply("Gather", index if wraps else call.index(index, size), axis=axis)


def _arranged(x: Tensor, indices: Indices) -> tuple[list[int], list[Tensor], Shape, int]:
    """The indexed axes, their indices, the shape to which those broadcast, and the axis at which
    that shape appears in the result: in place if the axes are adjacent, else in front."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    shape = broadcast(*(index.shape for index in given))
    return axes, given, shape, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _tuples(call: AtenCall, given: Sequence[Tensor], shape: Shape) -> Tensor:
    columns = [index.cast("int64").expand(shape).reshape((*shape, 1)) for index in given]
    return columns[0] if len(given) == 1 else call.builder.apply("Concat", *columns, axis=-1)


def _is_outer_product(given: Sequence[Tensor], rank: int) -> bool:
    """Whether each index varies along axes of its own, which follow those of the one before."""
    varying = [
        rank - index.rank + axis
        for index in given
        for axis, size in enumerate(index.shape)
        if size != 1
    ]
    return all(a < b for a, b in pairwise(varying))


def _has_mask(indices: Indices) -> bool:
    return any(index is not None and index.dtype.kind != "i" for index in indices)


def _index(call: AtenCall, x: Tensor, indices: Indices) -> Tensor:
    if _has_mask(indices):
        return NotImplemented
    axes, given, shape, place = _arranged(x, indices)
    others = [axis for axis in range(x.rank) if axis not in axes]
    if len(axes) == 1:
        return _take(call, x, axes[0], given[0])
    if axes == list(range(place, place + len(axes))) and _is_outer_product(given, len(shape)):
        result = (*x.shape[:place], *shape, *x.shape[axes[-1] + 1 :])
        for axis, index in zip(axes, given, strict=True):
            x = _take(call, x, axis, index.reshape((index.value.size,)))
        return x.reshape(result)
    picked = x.transpose([*axes, *others]).apply("GatherND", _tuples(call, given, shape))
    own, rest = list(range(len(shape))), list(range(len(shape), picked.rank))
    return picked.transpose([*rest[:place], *own, *rest[place:]])


def _written(table: Tensor, tuples: Tensor, values: Tensor) -> Tensor:
    """Of several values that are written to one place the last stays, as on PyTorch's CPU."""
    depth = tuples.shape[-1]
    assert isinstance(depth, int)
    places, rest = table.shape[:depth], table.shape[depth:]
    numbers = table.builder.apply("Range", shape=(product(places),)).reshape(places)
    rows = values.reshape((product(tuples.shape[:-1]), *rest))
    index = along(numbers.apply("GatherND", tuples), 0, rows.rank).expand(rows.shape)
    flat = table.reshape((product(places), *rest))
    return flat.apply("ScatterInto", index, rows, axis=0).reshape(table.shape)


def _index_put(
    call: AtenCall, x: Tensor, indices: Indices, values: Tensor, accumulate: bool
) -> Tensor:
    values = call.tensor(values)
    *skipped, mask = indices
    if mask is not None and mask.dtype == bool and not any(skipped):
        trailing = x.rank - len(skipped) - mask.rank
        if all(size == 1 for size in values.shape[: max(values.rank - trailing, 0)]):
            values = values.reshape(values.shape[max(values.rank - trailing, 0) :])
            where = mask.reshape((*mask.shape, *[1] * trailing))
            return where.apply("Where", x + values if accumulate else values, x)
    if _has_mask(indices):
        return NotImplemented
    axes, given, shape, place = _arranged(x, indices)
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    table = x.transpose(order)
    rest = table.shape[len(axes) :]
    spread = values.expand((*rest[:place], *shape, *rest[place:]))
    end = place + len(shape)
    spread = spread.transpose([*range(place, end), *range(place), *range(end, spread.rank)])
    tuples = _tuples(call, given, shape)
    if accumulate:
        written = table + spread.apply("ScatterNDAdd", tuples, shape=table.shape, batch_dims=0)
    else:
        written = _written(table, tuples, spread)
    return written.transpose([order.index(axis) for axis in range(x.rank)])


def _scatter(
    call: AtenCall, x: Tensor, dim: int, index: Tensor, source: Operand, accumulate: bool = False
) -> Tensor:
    values = call.tensor(source)
    if values.shape != index.shape and call.builder.is_differentiable(values):
        return NotImplemented  # PyTorch has no gradient for a source that is larger than the index
    for axis in range(values.rank):
        values = cut(values, axis, 0, index.shape[axis])
    axis = axis_of(x, dim)
    index, values = call.index(index, x.shape[axis]), values.expand(index.shape)
    if accumulate:
        return x + values.apply("ScatterElementsAdd", index, shape=x.shape, axis=axis)
    return x.apply("ScatterInto", index, values, axis=axis)


def _one_hot(call: AtenCall, x: Tensor, classes: int) -> Tensor:
    labels = call.index(x, classes).reshape((*x.shape, 1))
    return labels.apply("Equal", call.positions(classes)).cast(call.dtype)


def _sort(call: AtenCall, x: Tensor, dim: int, descending: bool, stable: bool = True) -> Any:
    return x.apply("TopK", k=x.shape[dim], axis=dim, largest=descending)


CONVERTERS: Converters = {
    **dict.fromkeys(("_unsafe_index.Tensor", "index.Tensor"), _index),
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "gather": lambda call, x, dim, index, **_: x.apply(
        "GatherElements", call.index(index, x.shape[dim]), axis=dim
    ),
    "index_put": _index_put,
    "index_select": lambda call, x, dim, index: _take(
        call, x, axis_of(x, dim), index.reshape((index.value.size,)), wraps=False
    ),
    "one_hot": _one_hot,
    "scatter_add": partial(_scatter, accumulate=True),
    "sort": _sort,
    "topk": lambda call, x, k, dim, largest, _: x.apply("TopK", k=k, axis=dim, largest=largest),
}
