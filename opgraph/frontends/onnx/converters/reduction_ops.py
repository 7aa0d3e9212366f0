"""Converters for the ONNX operators that reduce or scan axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.tensor import Tensor
from opgraph.ops.reductions import Axes
from opgraph.ops.shapes import require, wrap_axes
from opgraph.ops.views import without_axes


def _norm(x: Tensor, axes: Axes) -> Tensor:
    """At zero the root has no slope. Its gradient is then zero, as in PyTorch, and not NaN."""
    wide = x if x.value.is_float else x.cast("float64")
    squares = (wide * wide).sum(axes)
    zero = squares.apply("Equal", 0)
    return zero.apply("Where", 0, zero.apply("Where", 1, squares).apply("Sqrt")).cast(x.dtype)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    """The largest term is taken out first, unless it is infinite."""
    wide = x if x.value.is_float else x.cast("float64")
    largest = wide.apply("Detach").max(axes)
    shift = largest.apply("Abs").apply("Less", math.inf).apply("Where", largest, 0)
    return ((wide - shift).apply("Exp").sum(axes).apply("Log") + shift).cast(x.dtype)


def _lp_normalization(call: OnnxNode) -> Tensor:
    x, axes, p = call[0], wrap_axes(call.attr("axis", -1), call[0].rank), call.attr("p", 2)
    require(p in (1, 2), "its p must be 1 or 2.")
    norm = _REDUCTIONS[f"ReduceL{p}"](x, axes)
    return x / norm.apply("Equal", 0).apply("Where", 1, norm)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: x.apply("Abs").sum(axes),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda x, axes: x.sum(axes).apply("Log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": Tensor.max,
    "ReduceMean": Tensor.mean,
    "ReduceMin": lambda x, axes: x.apply("ReduceMin", axes=axes),
    "ReduceProd": lambda x, axes: x.apply("ReduceProd", axes=axes),
    "ReduceSum": Tensor.sum,
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
}


def _kept_or_dropped(call: OnnxNode, y: Tensor, axes: Axes) -> Tensor:
    return y if call.attr("keepdims", 1) else without_axes(y, axes)


def _reduce(call: OnnxNode) -> Tensor:
    x, given = call[0], call.numbers(1, "axes")
    axes = wrap_axes(given or (() if call.attr("noop_with_empty_axes") else None), x.rank)
    return _kept_or_dropped(call, _REDUCTIONS[call.node.op_type](x, axes), axes)


def _position(call: OnnxNode) -> Tensor:
    x, axis = call[0], call.attr("axis", 0)
    y = x.apply(call.node.op_type, axis=axis, last=call.attr("select_last_index", 0))
    return _kept_or_dropped(call, y, wrap_axes([axis], x.rank))


def _cum_sum(call: OnnxNode) -> Tensor:
    flags = {name: call.attr(name, 0) for name in ("exclusive", "reverse")}
    return call[0].apply("CumSum", axis=call.number(1, "axis"), **flags)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    "CumSum": _cum_sum,
    "LpNormalization": _lp_normalization,
}
