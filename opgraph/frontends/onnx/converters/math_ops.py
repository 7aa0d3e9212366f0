"""Converters for the ONNX operators that compute."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.file import compute_dtype
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.views import as_matrices

_SAME_IN_THE_IR = (
    *("Abs", "Add", "And", "Cos", "Div", "Equal", "Erf", "Exp", "Greater", "GreaterOrEqual"),
    *("IsNaN", "Less", "LessOrEqual", "Log", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal"),
    *("Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
    *("Ceil", "Floor", "Round", "Xor"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Expm1", "Log1p", "Sinh", "Tan"),
    *("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
)


def _same(call: OnnxNode) -> Tensor:
    return call.builder.apply(call.node.op_type, *call.operands)


def _variadic(op: str) -> Callable[[OnnxNode], Tensor]:
    return lambda call: reduce(lambda a, b: a.apply(op, b), call.operands)


def multiply(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    flags = {"transpose_a": transpose_a and a.rank > 1, "transpose_b": transpose_b}
    return as_matrices(lambda left, right: left.apply("MatMul", right, **flags), a, b)


def _gemm(call: OnnxNode) -> Tensor:
    y = multiply(call[0], call[1], call.attr("transA", 0), call.attr("transB", 0))
    alpha, beta, bias = call.attr("alpha", 1.0), call.attr("beta", 1.0), call.optional(2)
    if alpha != 1:
        y = y * alpha
    if bias is None or beta == 0:
        return y
    return y + (bias if beta == 1 else bias * beta)


def _is_inf(call: OnnxNode) -> Tensor:
    x, never = call[0], math.nan
    above = x.apply("Equal", math.inf if call.attr("detect_positive", 1) else never)
    return above.apply(
        "Or", x.apply("Equal", -math.inf if call.attr("detect_negative", 1) else never)
    )


def _bit_shift(call: OnnxNode) -> Tensor:
    direction = call.attr("direction")
    require(direction in ("LEFT", "RIGHT"), "its direction must be LEFT or RIGHT.")
    return call[0].apply(f"Shift{direction.title()}", call[1])


def _top_k(call: OnnxNode) -> Any:
    k, largest = call.number(1, "k"), call.attr("largest", 1)
    return call[0].apply("TopK", k=k, axis=call.attr("axis", -1), largest=largest)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    **dict.fromkeys(_SAME_IN_THE_IR, _same),
    "BitShift": _bit_shift,
    "Cast": lambda call: call[0].cast(compute_dtype(call.attr("to"), "its result")),
    "CastLike": lambda call: call[0].cast(call[1].dtype),
    "Gemm": _gemm,
    "IsInf": _is_inf,
    "MatMul": lambda call: multiply(call[0], call[1]),
    "Max": _variadic("Max"),
    "Mean": lambda call: _variadic("Add")(call) / len(call.inputs),
    "Min": _variadic("Min"),
    "Mod": lambda call: call[0].apply("Mod", call[1], fmod=call.attr("fmod", 0)),
    "Sum": _variadic("Add"),
    "TopK": _top_k,
}
