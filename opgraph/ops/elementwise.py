"""Operators that work element by element, with broadcasting.

Their kernels stay right when `out` is one of the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.ir.dtypes import BFLOAT16, FLOAT32, is_float, saturated
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.buffers import filled
from opgraph.ops.erf import erf
from opgraph.ops.record import Data, Operator, Precision, Sample, flags, positive, streaming
from opgraph.ops.rule import Rule, broadcast_labels
from opgraph.ops.shapes import broadcast, common_dtype, require

UNARY = (Sample((5, 7)), Sample(()))
POSITIVE = (Sample(positive(5, 7)),)
WITHIN_ONE = (Sample(Data((5, 7), -0.9, 0.9)),)
BINARY = (Sample((5, 7), (5, 7)), Sample((3, 1, 7), (5, 1)), Sample((), (7,)))
LOGICAL = (Sample(flags(5, 7), flags(7)),)
INTEGERS = Sample(Data((5, 7), -9, 9, "int64"), Data((7,), 1, 4, "int64"))


def elementwise_rule(
    *inputs: Value, outputs: int = 1, linear: Sequence[tuple[int, ...]] = ()
) -> Rule:
    shape = broadcast(*(value.shape for value in inputs))
    axes = range(len(shape))
    labels = [broadcast_labels(value.shape, shape) for value in inputs]
    return Rule(labels, [axes] * outputs, order=axes, linear=linear)


def elementwise(
    name: str,
    kernel: Callable[..., Any] | None = None,
    samples: Sequence[Sample] = UNARY,
    *,
    dtype: Callable[..., Any] = lambda *inputs, **attrs: common_dtype(inputs),
    linear: Sequence[tuple[int, ...]] = (),
    effort: float = 1.0,
    **fields: Any,
) -> Operator:
    """An elementwise primitive or, given an `expansion`, composite."""
    arity = len(samples[0].inputs)

    def infer(*inputs: Value, **attrs: Any) -> Type:
        require(len(inputs) == arity, f"it takes {arity} operands.")
        return Type(np.dtype(dtype(*inputs, **attrs)), broadcast(*(x.shape for x in inputs)))

    def rule(*inputs: Value, **attrs: Any) -> Rule:
        # Integer division rounds, so it is not linear.
        return elementwise_rule(*inputs, linear=linear if inputs[0].is_float else ())

    work = streaming(effort)
    return Operator(
        name, infer, rule, kernel, work=work, blockwise=bool(kernel), samples=samples, **fields
    )


def floating(*inputs: Value, **attrs: Any) -> np.dtype:
    require(inputs[0].is_float, "it needs floating-point operands.")
    return common_dtype(inputs)


def _function(
    name: str, kernel: Any, gradient: Any, effort: float, samples: Any = UNARY, **fields: Any
) -> Operator:
    return elementwise(
        name, kernel, samples, dtype=floating, effort=effort, gradient=gradient, **fields
    )


def _predicate(name: str, kernel: Any, samples: Sequence[Sample] = BINARY) -> Operator:
    def dtype(*inputs: Value) -> type:
        common_dtype(inputs)
        return bool

    return elementwise(name, kernel, samples, dtype=dtype)


def _divide(a: np.ndarray, b: np.ndarray, *, out: np.ndarray) -> None:
    if is_float(out.dtype):
        np.divide(a, b, out=out)
    else:  # ONNX truncates, numpy floors
        np.floor_divide(a - np.fmod(a, b), b, out=out)


def _power(base: np.ndarray, exponent: np.ndarray, *, out: np.ndarray) -> None:
    if base.dtype.kind in "iu" and exponent.dtype.kind == "i" and (exponent < 0).any():
        # numpy refuses these. Rounded towards zero, they are 0 unless the base is 1 or -1.
        vanishes = (exponent < 0) & (np.abs(base) != 1)
        powers = np.power(base, np.where(exponent < 0, exponent % 2, exponent))
        out[...] = np.where(vanishes, 0, powers)
    else:
        np.power(base, exponent, out=out, casting="unsafe")


def _power_gradient(g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    """As in PyTorch, x ** 0 has slope 0 at x = 0, and so has 0 ** e for e >= 0."""
    exponent = exponent.cast(base.dtype)
    lowered = exponent.apply("Equal", 0).apply("Where", 0, exponent - 1)
    flat = base.apply("Equal", 0).apply("And", exponent.apply("GreaterOrEqual", 0))
    log = flat.apply("Where", 1, base).apply("Log")
    return g * exponent * base.apply("Pow", lowered), g * y * log


def _extremum_gradient(g: Tensor, a: Tensor, b: Tensor, loses: str) -> tuple[Tensor, Tensor]:
    """A tie shares the gradient, as in PyTorch. The loser gets 0 even if `g` is infinite."""
    share = a.apply("Equal", b).apply("Where", g * 0.5, g)
    return a.apply(loses, b).apply("Where", 0, share), b.apply(loses, a).apply("Where", 0, share)


def _remainder(a: np.ndarray, b: np.ndarray, *, out: np.ndarray, fmod: bool) -> None:
    (np.fmod if fmod else np.mod)(a, b, out=out)


def _zeros(like: np.ndarray) -> np.ndarray:
    """numpy's maximum is four times faster against an array than against a scalar."""
    return filled(like.size, like.dtype, 0).reshape(like.shape)


def _where(condition: np.ndarray, a: np.ndarray, b: np.ndarray, *, out: np.ndarray) -> None:
    """Gradients mostly choose between a tensor and zero. Multiplying the tensor's bits by the
    condition does that several times faster than `np.where`, and also turns a NaN into zero."""
    bits = f"u{out.itemsize}"
    if b.size == 1 and not b.view(bits).any():
        np.multiply(a.view(bits), condition, out=out.view(bits))
    elif a.size == 1 and not a.view(bits).any():
        np.multiply(b.view(bits), ~condition, out=out.view(bits))
    else:
        out[...] = np.where(condition, a, b)


def _cast(x: np.ndarray, *, out: np.ndarray, dtype: str, saturate: bool = False) -> None:
    np.copyto(out, saturated(x) if saturate else x, casting="unsafe")


def _where_dtype(condition: Value, a: Value, b: Value) -> np.dtype:
    require(condition.dtype == bool, "the condition must be bool.")
    return common_dtype((a, b))


ADD = elementwise("Add", np.add, BINARY, linear=[(0, 1)], gradient=lambda g, y, a, b: (g, g))
SUB = elementwise("Sub", np.subtract, BINARY, linear=[(0, 1)], gradient=lambda g, y, a, b: (g, -g))
MUL = elementwise(
    "Mul", np.multiply, BINARY, linear=[(0,), (1,)], gradient=lambda g, y, a, b: (g * b, g * a)
)
DIV = elementwise(
    "Div",
    _divide,
    [Sample((5, 7), positive(5, 1)), INTEGERS],
    linear=[(0,)],
    gradient=lambda g, y, a, b: (g / b, -(g * y) / b),
)
POW = elementwise(
    "Pow",
    _power,
    [Sample(positive(5, 7), (7,)), INTEGERS],
    dtype=lambda base, exponent: base.dtype,
    effort=8,
    gradient=_power_gradient,
)
MAX = elementwise(
    "Max", np.maximum, BINARY, gradient=lambda g, y, a, b: _extremum_gradient(g, a, b, "Less")
)
MIN = elementwise(
    "Min", np.minimum, BINARY, gradient=lambda g, y, a, b: _extremum_gradient(g, a, b, "Greater")
)
MOD = elementwise(
    "Mod",  # has the sign of the divisor or, with `fmod`, of the dividend
    _remainder,
    [Sample((5, 7), positive(7), fmod=True), INTEGERS],
    normalize=lambda a, b, fmod=False: {"fmod": bool(fmod)},
    effort=8,
    gradient=lambda g, y, a, b, fmod: (g, g * (y - a) / b),
    precision=Precision.EXACT,
)
NEG = elementwise(
    "Neg", np.negative, linear=[(0,)], gradient=lambda g, y, x: -g, magnitude="of its operand"
)
ABS = elementwise(
    "Abs", np.abs, gradient=lambda g, y, x: g * x.apply("Sign"), magnitude="of its operand"
)
SIGN = elementwise("Sign", np.sign, gradient=lambda g, y, x: None, magnitude="at most one")
RELU = elementwise(
    "Relu",
    lambda x, out: np.maximum(x, _zeros(x), out=out),
    # Not a product with the mask: in Sqrt(Relu(x)), `g` is infinite wherever the mask is 0.
    gradient=lambda g, y, x: y.apply("Greater", 0).apply("Where", g, 0),
)
POSITIVE_PART = elementwise(
    "PositivePart",  # Relu that also turns NaN into zero
    lambda x, out: np.fmax(x, _zeros(x), out=out),
    gradient=RELU.gradient,
)

COS = _function(
    "Cos",
    np.cos,
    lambda g, y, x: -g * x.apply("Sin"),
    3,
    precision=Precision.EXACT,
    magnitude="at most one",
)
SIN = _function(
    "Sin",
    np.sin,
    lambda g, y, x: g * x.apply("Cos"),
    3,
    precision=Precision.EXACT,
    magnitude="at most one",
)
ERF = _function(
    "Erf",
    erf,
    lambda g, y, x: g * (-x * x).apply("Exp") * (2 / math.pi**0.5),
    8,
    magnitude="at most one",
)
EXP = _function("Exp", np.exp, lambda g, y, x: g * y, 3)
EXPM1 = _function("Expm1", np.expm1, lambda g, y, x: g * (y + 1), 3)
LOG = _function("Log", np.log, lambda g, y, x: g / x, 3, POSITIVE)
LOG1P = _function("Log1p", np.log1p, lambda g, y, x: g / (x + 1), 3, POSITIVE)
SQRT = _function("Sqrt", np.sqrt, lambda g, y, x: g * 0.5 / y, 1.5, POSITIVE)
TANH = _function("Tanh", np.tanh, lambda g, y, x: g * (1 - y * y), 3, magnitude="at most one")
RECIPROCAL = _function("Reciprocal", np.reciprocal, lambda g, y, x: -g * y * y, 1.5, POSITIVE)
FLOOR = _function("Floor", np.floor, SIGN.gradient, 1, precision=Precision.EXACT)
CEIL = _function("Ceil", np.ceil, SIGN.gradient, 1, precision=Precision.EXACT)
ROUND = _function("Round", np.rint, SIGN.gradient, 1, precision=Precision.EXACT)

TAN = _function(
    "Tan", np.tan, lambda g, y, x: g * (y * y + 1), 3, WITHIN_ONE, precision=Precision.EXACT
)
SINH = _function("Sinh", np.sinh, lambda g, y, x: g * x.apply("Cosh"), 3)
COSH = _function("Cosh", np.cosh, lambda g, y, x: g * x.apply("Sinh"), 3)
ASIN = _function("Asin", np.arcsin, lambda g, y, x: g / (1 - x * x).apply("Sqrt"), 3, WITHIN_ONE)
ACOS = _function("Acos", np.arccos, lambda g, y, x: -g / (1 - x * x).apply("Sqrt"), 3, WITHIN_ONE)
ATAN = _function("Atan", np.arctan, lambda g, y, x: g / (x * x + 1), 3)
ASINH = _function("Asinh", np.arcsinh, lambda g, y, x: g / y.apply("Cosh"), 3)
ACOSH = _function(
    "Acosh",
    np.arccosh,
    lambda g, y, x: g / (x * x - 1).apply("Sqrt"),
    3,
    [Sample(Data((5, 7), 1.5, 3))],
)
ATANH = _function("Atanh", np.arctanh, lambda g, y, x: g / (1 - x * x), 3, WITHIN_ONE)

EQUAL = _predicate("Equal", np.equal, [INTEGERS])
GREATER = _predicate("Greater", np.greater)
GREATER_OR_EQUAL = _predicate("GreaterOrEqual", np.greater_equal)
LESS = _predicate("Less", np.less)
LESS_OR_EQUAL = _predicate("LessOrEqual", np.less_equal)
IS_NAN = _predicate("IsNaN", np.isnan, UNARY)
AND = _predicate("And", np.logical_and, LOGICAL)
OR = _predicate("Or", np.logical_or, LOGICAL)
XOR = _predicate("Xor", np.logical_xor, LOGICAL)
NOT = _predicate("Not", np.logical_not, [Sample(flags(5, 7))])

WHERE = elementwise(
    "Where",
    _where,
    [Sample(flags(5, 1), (3, 5, 7), (7,))],
    dtype=_where_dtype,
    effort=3,
    gradient=lambda g, y, c, a, b: (None, c.apply("Where", g, 0), c.apply("Where", 0, g)),
)
CAST = elementwise(
    "Cast",  # with `saturate`, finite values stay finite in bfloat16
    _cast,
    [Sample((5, 7), dtype="int64"), Sample((5, 7), dtype="float64")],
    dtype=lambda x, dtype, saturate=False: dtype,
    gradient=lambda g, y, x, **attrs: g.cast(x.dtype),
    copies=True,
    keeps_indices=True,
    magnitude="of its operand",
)


def widens(node: Node) -> bool:
    """Whether the node is a Cast from bfloat16 to float32."""
    return node.op is CAST and (node.inputs[0].dtype, node.outputs[0].dtype) == (BFLOAT16, FLOAT32)
