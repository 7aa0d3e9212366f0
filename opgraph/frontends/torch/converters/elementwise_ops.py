"""Converters for arithmetic, comparisons and activations. Operands are promoted as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opgraph.frontends.torch.converters.call import AtenCall, Converters, along
from opgraph.ir.tensor import Operand, Tensor
from opgraph.ops.activations import softplus


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, x, *others, **named: function(call.tensor(x), *others, **named)


def _promoted(op: str) -> Callable[..., Tensor]:
    return lambda call, *operands: call.builder.apply(op, *map(call.tensor, operands))


def _rounding(op: str) -> Callable[..., Tensor]:
    return lambda call, x: x.apply(op) if x.value.is_float else x


def _comparison(op: str) -> Callable[..., Tensor]:
    def convert(call: AtenCall, a: Operand, b: Operand) -> Tensor:
        dtype = call.compared_dtype
        return call.tensor(a, dtype).apply(op, call.tensor(b, dtype))

    return convert


def _logical(op: str) -> Callable[..., Tensor]:
    def convert(call: AtenCall, *operands: Operand) -> Tensor:
        name = op if call.dtype == bool else f"Bitwise{op}"
        return call.builder.apply(name, *map(call.tensor, operands))

    return convert


def _is(operand: Operand, number: int) -> bool:
    return not isinstance(operand, Tensor) and operand == number


def _add(call: AtenCall, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    if _is(b, 0):
        return call.tensor(a)
    return call.tensor(a).apply("Or" if call.dtype == bool else "Add", _mul(call, b, alpha))


def _sub(call: AtenCall, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return call.tensor(a) if _is(b, 0) else call.tensor(a) - _mul(call, b, alpha)


def _mul(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    if _is(b, 1):
        return call.tensor(a)
    return call.tensor(a).apply("And" if call.dtype == bool else "Mul", call.tensor(b))


def _div(call: AtenCall, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    a, b = call.tensor(a), call.tensor(b)
    if rounding_mode is None:
        return a / b
    if a.value.is_float:  # 1 // 0.1 is 9, although 1 / 0.1 rounds to 10
        return NotImplemented if rounding_mode == "floor" else _truncated(a / b)
    return (a - a.apply("Mod", b) if rounding_mode == "floor" else a) / b


def _remainder(fmod: bool) -> Callable[..., Tensor]:
    def convert(call: AtenCall, a: Operand, b: Operand) -> Tensor:
        if call.builder.is_differentiable(call.tensor(b)):
            return NotImplemented  # PyTorch rounds the quotient in the divisor's gradient otherwise
        return call.tensor(a).apply("Mod", call.tensor(b), fmod=fmod)

    return convert


def _truncated(x: Tensor) -> Tensor:
    return x.apply("Sign") * x.apply("Abs").apply("Floor") if x.value.is_float else x


def _pow(call: AtenCall, base: Operand, exponent: Operand) -> Tensor:
    """Small powers are products, which are several times faster."""
    x = call.tensor(base)
    if _is(exponent, 2) or _is(exponent, 3):
        return x * x if exponent == 2 else x * x * x
    return x.apply("Pow", call.tensor(exponent))


def _clamp(call: AtenCall, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = call.tensor(x)
    if isinstance(low, Tensor) and high is not None and call.builder.is_differentiable(low):
        return NotImplemented  # where the two bounds meet, PyTorch gives neither a gradient
    for upper, bound in ((False, low), (True, high)):
        if bound is not None:
            x = x.apply("Clamp", call.tensor(bound), upper=upper)
    return x


def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike in a clamp, an element that lies on a bound has no gradient."""
    x = x.apply("Clamp", low, slope_at_bound=False)
    return x.apply("Clamp", high, upper=True, slope_at_bound=False)


def _where(call: AtenCall, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return condition.cast(bool).apply("Where", call.tensor(a), call.tensor(b))


def _is_infinite(x: Tensor) -> Tensor:
    if not x.value.is_float:
        return x.builder.constant(False, bool).expand(x.shape)
    return x.apply("Abs").apply("Equal", math.inf)


def _nan_to_num(
    call: AtenCall, x: Tensor, nan: float | None, posinf: float | None, neginf: float | None
) -> Tensor:
    if not x.value.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    y = x.apply("IsNaN").apply("Where", nan or 0, x)
    y = x.apply("Equal", math.inf).apply("Where", largest if posinf is None else posinf, y)
    return x.apply("Equal", -math.inf).apply("Where", -largest if neginf is None else neginf, y)


def _leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return x.apply("Greater", 0).apply("Where", x, x * slope)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return _leaky_relu(x, along(slope, min(1, x.rank - 1), x.rank)).reshape(x.shape)


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """An Exp that overflowed in the branch not taken would make the gradient NaN."""
    positive = x.apply("Greater", 0)
    curve = (positive.apply("Where", 0, x) * input_scale).apply("Expm1")
    return positive.apply("Where", x, curve * alpha) * scale


def _hardsigmoid(x: Tensor) -> Tensor:
    return _hardtanh(x + 3, 0, 6) / 6


_SAME_IN_THE_IR = {
    **{op.lower(): op for op in ("Abs", "Cos", "Erf", "Exp", "Log", "Log1p", "Neg", "Reciprocal")},
    **{op.lower(): op for op in ("Relu", "Sigmoid", "Sin", "Sqrt", "Tanh")},
    **{op.lower(): op for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh")},
    **{op.lower(): op for op in ("Expm1", "Sinh", "Tan")},
    **dict.fromkeys(("maximum", "max.other"), "Max"),
    **dict.fromkeys(("minimum", "min.other"), "Min"),
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "elu": _elu,
    "exp2": lambda x: (x * math.log(2)).apply("Exp"),
    "gelu": lambda x, approximate: x.apply("Gelu", approximate=approximate),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log10": lambda x: x.apply("Log") / math.log(10),
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log_sigmoid": lambda x: -softplus(-x),
    "mish": lambda x: x * softplus(x).apply("Tanh"),
    "prelu": _prelu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "rsqrt": lambda x: x.apply("Sqrt").apply("Reciprocal"),
    "silu": lambda x: x.apply("Silu"),
    "softplus": lambda x, beta, threshold: (
        (x * beta).apply("Greater", threshold).apply("Where", x, softplus(x * beta) / beta)
    ),
    "square": lambda x: x * x,
    "trunc": _truncated,
}

CONVERTERS: Converters = {
    **{name: _promoted(op) for name, op in _SAME_IN_THE_IR.items()},
    **{name: _comparison(op) for name, op in _COMPARISONS.items()},
    **{name: _unary(function) for name, function in _FUNCTIONS.items()},
    **{
        name: _logical(op.title())
        for op in ("and", "or", "xor", "not")
        for name in (f"logical_{op}", f"bitwise_{op}", f"__{op}__")
    },
    **dict.fromkeys(("sgn", "sign"), lambda call, x: x if x.dtype == bool else x.apply("Sign")),
    "add": _add,
    "ceil": _rounding("Ceil"),
    "clamp": _clamp,
    "clamp_max": lambda call, x, high: _clamp(call, x, None, high),
    "clamp_min": lambda call, x, low: _clamp(call, x, low, None),
    "div": _div,
    "floor": _rounding("Floor"),
    "floor_divide": lambda call, a, b: _div(call, a, b, "floor"),
    "fmod": _remainder(fmod=True),
    "isinf": lambda call, x: _is_infinite(x),
    "isnan": lambda call, x: x.apply("IsNaN"),
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "mul": _mul,
    "nan_to_num": _nan_to_num,
    "ne": lambda call, a, b: _comparison("Equal")(call, a, b).apply("Not"),
    "pow": _pow,
    "remainder": _remainder(fmod=False),
    "round.default": _rounding("Round"),
    "rsub": lambda call, a, b, alpha=1: _sub(call, b, a, alpha),
    "sub": _sub,
    **{f"where.{form}": _where for form in ("self", "Scalar", "ScalarSelf", "ScalarOther")},
}
