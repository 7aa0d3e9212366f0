"""Converters for the ONNX operators that write at positions given by an index tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.dims import product
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require, wrap_axis
from opgraph.ops.views import with_axis


def _summed(
    x: Tensor, updates: Tensor, reduction: str, spread: Callable[[Tensor], Tensor]
) -> Tensor:
    """`add` or `mean`. `spread` adds updates up in a tensor of zeros. Integers round down."""
    if reduction == "add":
        return x + spread(updates)
    dtype = x.dtype if x.value.is_float else "int64"
    total = x.cast(dtype) + spread(updates.cast(dtype))
    counts = spread(x.builder.constant(1, dtype).expand(updates.shape)) + 1
    whole = total if x.value.is_float else total - total.apply("Mod", counts, fmod=0)
    return (whole / counts).cast(x.dtype)


def _scatter_elements(call: OnnxNode) -> Tensor:
    (x, index, updates), reduction = call.operands, call.attr("reduction", "none")
    axis = wrap_axis(call.attr("axis", 0), x.rank)
    if reduction not in ("add", "mean"):
        return x.apply("ScatterInto", index, updates, axis=axis, reduction=reduction)
    require(index.shape == updates.shape, "indices and updates need the same shape.")
    where = {"shape": x.shape, "axis": axis}
    return _summed(x, updates, reduction, lambda u: u.apply("ScatterElementsAdd", index, **where))


def _scatter_nd(call: OnnxNode) -> Tensor:
    """The indexed axes become one. Looking each tuple up in a table of positions checks it."""
    (x, index, updates), reduction = call.operands, call.attr("reduction", "none")
    depth = index.shape[-1]
    if not isinstance(depth, int):
        raise ModelError("index tuples need a fixed length.")
    indexed, rest = x.shape[:depth], x.shape[depth:]
    require(updates.shape == (*index.shape[:-1], *rest), "the updates do not fit the indices.")
    if reduction in ("add", "mean"):
        where = {"shape": x.shape, "batch_dims": 0}
        return _summed(x, updates, reduction, lambda u: u.apply("ScatterNDAdd", index, **where))
    rows, count = product(indexed), product(index.shape[:-1])
    if depth > 1:
        index = call.builder.apply("Range", shape=(rows,)).reshape(indexed).apply("GatherND", index)
    positions = index.reshape((count, *[1] * len(rest))).expand((count, *rest))
    table, values = x.reshape((rows, *rest)), updates.reshape((count, *rest))
    return table.apply("ScatterInto", positions, values, reduction=reduction).reshape(x.shape)


def _one_hot(call: OnnxNode) -> Tensor:
    """An index that is out of range gives a row without the `on` value."""
    index, depth = call[0].cast("int64"), call.number(1, "depth")
    depth = int(depth) if isinstance(depth, float) else depth
    axis = wrap_axis(call.attr("axis", -1), index.rank + 1)
    index = with_axis(index, axis)
    classes = call.builder.apply("Range", shape=(depth,))
    classes = classes.reshape((depth, *[1] * (index.rank - axis - 1)))
    hot = index.apply("Less", 0).apply("Where", index + depth, index).apply("Equal", classes)
    off, on = call.builder.frozen(call[2]).apply("Split", axis=0, sizes=(1, 1))
    return hot.apply("Where", on, off)


def _hardmax(call: OnnxNode) -> Tensor:
    """Older opsets take the maximum over the axis and all that follow it."""
    x = call[0]
    axis = wrap_axis(call.attr("axis", -1 if call.opset >= 13 else 1), x.rank)
    rows = x if call.opset >= 13 else x.reshape((*x.shape[:axis], product(x.shape[axis:])))
    positions = call.builder.apply("Range", shape=(rows.shape[axis],))
    positions = positions.reshape((*positions.shape, *[1] * (rows.rank - axis - 1)))
    hot = rows.apply("ArgMax", axis=axis).apply("Equal", positions)
    return hot.cast(x.dtype).reshape(x.shape)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Hardmax": _hardmax,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
