"""Converters for the ONNX operators that compute."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from opgraph.dims import product
from opgraph.onnx.call import Call
from opgraph.onnx.file import compute_dtype
from opgraph.onnx.shape_ops import drop_axes
from opgraph.ops.normalization import inverse_deviation
from opgraph.ops.shapes import wrap_axes, wrap_axis
from opgraph.tensor import Tensor

_SAME_IN_THE_IR = (
    *("Abs", "Add", "And", "Cos", "Div", "Equal", "Erf", "Exp", "Greater", "GreaterOrEqual"),
    *("IsNaN", "Less", "LessOrEqual", "Log", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal"),
    *("Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
)


def _same(call: Call) -> Tensor:
    return call.builder.apply(call.node.op_type, *call.operands)


def _variadic(op: str) -> Callable[[Call], Tensor]:
    return lambda call: reduce(lambda a, b: a.apply(op, b), call.operands)


def _multiply(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """A vector counts as a row on the left and as a column on the right."""
    left = a.reshape((1, *a.shape)) if a.rank == 1 else a
    right = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    y = left.apply("MatMul", right, transpose_a=transpose_a and a.rank > 1, transpose_b=transpose_b)
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    return drop_axes(y, wrap_axes(added, y.rank))


def _gemm(call: Call) -> Tensor:
    y = _multiply(call[0], call[1], call.attr("transA", 0), call.attr("transB", 0))
    alpha, beta, bias = call.attr("alpha", 1.0), call.attr("beta", 1.0), call.optional(2)
    if alpha != 1:
        y = y * alpha
    if bias is None or beta == 0:
        return y
    return y + (bias if beta == 1 else bias * beta)


def _reduce(call: Call) -> Tensor:
    x, axes = call[0], call.numbers(1, "axes")
    if not axes and call.attr("noop_with_empty_axes"):
        return x
    axes = wrap_axes(axes or None, x.rank)
    y = x.apply(call.node.op_type, axes=axes)
    return y if call.attr("keepdims", 1) else drop_axes(y, axes)


def _softmax(call: Call) -> Tensor:
    x, op = call[0], call.node.op_type
    if call.opset >= 13:
        return x.apply(op, axis=call.attr("axis", -1))
    # Older opsets normalise over the axis and all that follow it.
    axis = wrap_axis(call.attr("axis", 1), x.rank)
    return x.reshape((*x.shape[:axis], product(x.shape[axis:]))).apply(op).reshape(x.shape)


def _layer_normalization(call: Call) -> list[Tensor]:
    epsilon = call.attr("epsilon", 1e-5)
    y, mean, variance = call[0].apply(
        "LayerNorm", call[1], call.optional(2) or 0, axis=call.attr("axis", -1), epsilon=epsilon
    )
    return [y, mean, inverse_deviation(variance, epsilon)]


def _top_k(call: Call) -> Any:
    k, largest = call.known(1, "k").item(), call.attr("largest", 1)
    return call[0].apply("TopK", k=k, axis=call.attr("axis", -1), largest=largest)


CONVERTERS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_SAME_IN_THE_IR, _same),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "Cast": lambda call: call[0].cast(compute_dtype(call.attr("to"), "its result")),
    "CastLike": lambda call: call[0].cast(call[1].dtype),
    "Gelu": lambda call: call[0].apply("Gelu", approximate=call.attr("approximate", "none")),
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "MatMul": lambda call: _multiply(call[0], call[1]),
    "Max": _variadic("Max"),
    "Min": _variadic("Min"),
    "Sum": _variadic("Add"),
    "TopK": _top_k,
}
