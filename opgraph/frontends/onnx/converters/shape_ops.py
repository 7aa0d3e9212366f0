"""Converters for the ONNX operators that make, cut or rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.file import compute_dtype
from opgraph.frontends.working_out import Ratio
from opgraph.ir.dims import Dim, Expr, divide, product
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import as_shape, broadcast, require, wrap_axes, wrap_axis
from opgraph.ops.views import repeated, without_axes

_UNBOUNDED = 2**31 - 1
"""Exporters write the largest int32 or int64 for "to the end"."""


def _constant(call: OnnxNode) -> Tensor:
    """The forms other than `value`, which is read like an initializer."""
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if call.attr(name) is not None:
            return call.builder.constant(call.attr(name), "int64" if "int" in name else "float32")
    raise ModelError("string constants are not supported.")


def _constant_of_shape(call: OnnxNode) -> Tensor:
    value = call.builder.constant(0)
    if stored := call.attr("value"):
        dtype = compute_dtype(stored.data_type, "its value")
        value = call.builder.constant(numpy_helper.to_array(stored).reshape(()), dtype)
    # ONNX allows an empty shape, and means a scalar by it.
    if call[0].shape == (0,):
        return value
    is_folded = call.builder.known(call[0]) is not None or call[0].rank != 1
    return call.builder.fill(call[0] if is_folded else call.numbers(0, "shape"), value)


def _shape(call: OnnxNode) -> Tensor:
    dims = call[0].shape[call.attr("start") : call.attr("end")]
    return call.builder.constant(np.array(dims, object), "int64")


def _range(call: OnnxNode) -> Tensor:
    start, limit, step = (call.known(i, "bound").item() for i in range(3))
    require(step != 0 and isinstance(step, int | float), "its step must be a nonzero number.")
    count: Dim
    if not call[0].value.is_float:
        count = _steps(call, start, limit, step)
    elif not isinstance(start, Expr) and not isinstance(limit, Expr):
        count = max(0, math.ceil((limit - start) / step))
    else:
        ratios: list[Any] = [Ratio.of(each) for each in (start, limit, step)]
        require(all(ratios), "with a dynamic length, its start and its step must not be rounded.")
        unit = math.lcm(*(each.bottom for each in ratios))
        count = _steps(call, *(each.top * (unit // each.bottom) for each in ratios))
    return call.builder.apply(
        "Range", shape=(count,), start=start, step=step, dtype=call[0].dtype.name
    )


def _steps(call: OnnxNode, start: Dim, stop: Dim, step: int) -> Dim:
    span = stop - start if step > 0 else start - stop
    if not call.builder.at_most(0, span):
        return 0
    return divide(span, abs(step)) or (span + abs(step) - 1) // abs(step)


def _reshape(call: OnnxNode) -> Tensor:
    x, shape = call[0], call.numbers(1, "shape")
    if not call.attr("allowzero"):
        shape = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(shape)]
    return x.reshape(shape)


def _flatten(call: OnnxNode) -> Tensor:
    x, axis = call[0], call.attr("axis", 1)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


def _squeeze(call: OnnxNode) -> Tensor:
    x, axes = call[0], call.numbers(1, "axes")
    if axes is None:
        axes = [axis for axis, dim in enumerate(x.shape) if call.builder.equal(dim, 1)]
    return without_axes(x, wrap_axes(axes, x.rank))


def _unsqueeze(call: OnnxNode) -> Tensor:
    shape, axes = list(call[0].shape), call.numbers(1, "axes")
    for axis in wrap_axes(axes, len(shape) + len(axes)):
        shape.insert(axis, 1)
    return call[0].reshape(shape)


def _expand(call: OnnxNode) -> Tensor:
    return call[0].expand(broadcast(call[0].shape, as_shape(call.numbers(1, "shape"))))


def _trilu(call: OnnxNode) -> Tensor:
    x, shift = call[0], call.optional(1)
    rows, columns = (call.builder.apply("Range", shape=(size,)) for size in x.shape[-2:])
    diagonal = rows.reshape((*rows.shape, 1)) + (shift.reshape(()) if shift else 0)
    kept = columns.apply("GreaterOrEqual" if call.attr("upper", 1) else "LessOrEqual", diagonal)
    return kept.apply("Where", x, 0)


def _clamp(call: OnnxNode, index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A bound of a slice, counted from the start and kept within [low, high]."""
    if isinstance(index, int) and abs(index) >= _UNBOUNDED:
        return high if index > 0 else low
    at_most = call.builder.at_most
    if not at_most(0, index):
        index = index + size
    if not at_most(low, index):
        return low
    return index if at_most(index, high) else high


def _slice(call: OnnxNode) -> Tensor:
    x, starts, ends = call[0], call.numbers(1, "starts"), call.numbers(2, "ends")
    axes = call.numbers(3, "axes") or range(len(starts))
    steps = call.numbers(4, "steps") or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        require(isinstance(step, int) and step, "its steps must be nonzero numbers.")
        size = x.shape[wrap_axis(axis, x.rank)]
        last = size if step > 0 else size - 1
        start = _clamp(call, start, size, 0, last)
        count = _steps(call, start, _clamp(call, end, size, 0 if step > 0 else -1, last), step)
        if (start, count, step) != (0, size, 1):
            x = x.apply("Slice", axis=axis, start=start, count=count, step=step if count else 1)
    return x


def _split(call: OnnxNode) -> Any:
    x, sizes = call[0], call.numbers(1, "split")
    axis = wrap_axis(call.attr("axis", 0), x.rank)
    if not sizes:
        parts, size = len(call.node.output), x.shape[axis]
        each = size // parts
        each = each if each * parts == size else (size + parts - 1) // parts
        sizes = [each] * (parts - 1) + [size - each * (parts - 1)]
    return x.apply("Split", axis=axis, sizes=sizes)


def _gather(call: OnnxNode) -> Tensor:
    x, index, axis = call[0], call[1], wrap_axis(call.attr("axis", 0), call[0].rank)
    known = call.builder.known(index)
    size = x.shape[axis]
    if known is None or known.ndim or not isinstance(size, int) or known.dtype == object:
        return x.apply("Gather", index, axis=axis)
    require(-size <= known < size, f"index {known} is out of range for an axis of size {size}.")
    return without_axes(x.apply("Slice", axis=axis, start=int(known) % size, count=1), (axis,))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Concat": lambda call: call.builder.apply("Concat", *call.operands, axis=call.attr("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda call: call[0].apply(
        "GatherElements", call[1], axis=call.attr("axis", 0)
    ),
    "GatherND": lambda call: call[0].apply(
        "GatherND", call[1], batch_dims=call.attr("batch_dims", 0)
    ),
    "Identity": lambda call: call.inputs[0] or call[0],
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: call.builder.constant(call[0].value.size, "int64"),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: repeated(call[0], call.numbers(1, "repeats")),
    "Transpose": lambda call: call[0].apply("Transpose", perm=call.attr("perm")),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
