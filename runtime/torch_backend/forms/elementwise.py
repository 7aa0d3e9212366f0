"""Forms of the operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opgraph.ir.dtypes import LARGEST_BFLOAT16
from opgraph.ops.dropout import MULTIPLIERS, keep_scale, threshold
from runtime.torch_backend.forms.site import Form, Operand, Site, known

_SIGN_BIT = -(2**31)

_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Add": torch.add,
    "And": torch.logical_and,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Round": torch.round,
    "ShiftLeft": torch.bitwise_left_shift,
    "ShiftRight": torch.bitwise_right_shift,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}


def _form_of(function: Callable[..., Operand]) -> Form:
    return lambda site, *operands: function(*operands, **site.out)


def _divisor(site: Site, b: Operand) -> Operand:
    """numpy's integer division by zero gives a number, where PyTorch's would raise on one rank."""
    return b if site.dtype.is_floating_point else torch.where(b == 0, 1, b)


def _divide(site: Site, a: Operand, b: Operand) -> Operand:
    rounding = None if site.dtype.is_floating_point else "trunc"
    return torch.div(a, _divisor(site, b), rounding_mode=rounding, **site.out)


def _modulo(site: Site, a: Operand, b: Operand, fmod: bool) -> Operand:
    return (torch.fmod if fmod else torch.remainder)(a, _divisor(site, b), **site.out)


def _power(site: Site, base: Operand, exponent: Operand) -> Operand:
    number = known(exponent)
    if number is not None and not number.ndim and site.dtype.is_floating_point:
        return torch.pow(base, number.item(), **site.out)  # squares and roots have own kernels
    return torch.pow(base, exponent).to(site.dtype)


def _shifted(words: Operand, bits: int) -> Operand:
    """A logical shift to the right, of unsigned words that are stored as int32."""
    return (words >> bits).bitwise_and_(2 ** (32 - bits) - 1)


def _scrambled(words: Operand) -> Operand:
    words = words.mul_(MULTIPLIERS[0])
    return words.bitwise_xor_(_shifted(words, 15)).mul_(MULTIPLIERS[1])


def _hash(site: Site, seed: Operand, counter: Operand) -> Operand:
    words = seed ^ counter
    words = _scrambled(words.bitwise_xor_(_shifted(words, 16)))
    return words.bitwise_xor_(_shifted(words, 15))


def kept(rows: Operand, columns: Operand, ratio: float) -> Operand:
    """Dropout's mask. With their sign bits flipped, the words compare as if unsigned."""
    words = _scrambled(rows ^ columns).bitwise_xor_(_SIGN_BIT)
    return words >= min(threshold(ratio), 2**32 - 1) + _SIGN_BIT


def _dropout(site: Site, x: Operand, rows: Operand, columns: Operand, ratio: float) -> Operand:
    return torch.mul(x, kept(rows, columns, ratio), **site.out).mul_(keep_scale(ratio))


def _backward(site: Site, kernel: Any, g: Operand, x: Operand, **attrs: Any) -> Operand:
    if site.spare is None:
        return kernel.default(g, x, **attrs)
    return kernel.grad_input(g, x, **attrs, grad_input=site.spare)


def _cast(site: Site, x: Operand, dtype: str, saturate: bool = False) -> Operand:
    if x.dtype == site.dtype:
        return x
    if saturate:
        return torch.where(x.isinf(), x, x.clamp(-LARGEST_BFLOAT16, LARGEST_BFLOAT16)).to(
            site.dtype
        )
    return x.to(site.dtype)


def _keep_first(site: Site, x: Operand, position: int) -> Operand:
    return x.new_zeros(site.shape) if position else x


def _unpack_bits(site: Site, x: Operand, bits: int, signed: bool) -> Operand:
    raised = (x << (8 - bits * (field + 1)) for field in range(8 // bits))
    return torch.stack([each.to(site.dtype) >> (8 - bits) for each in raised], -1)


FORMS: dict[str, Form] = {
    **{name: _form_of(function) for name, function in _FUNCTIONS.items()},
    "Cast": _cast,
    "Detach": lambda site, x: x,
    "Overwritten": lambda site, old, new: new,
    "Div": _divide,
    "Dropout": _dropout,
    "Gelu": lambda site, x, approximate: torch.ops.aten.gelu.default(x, approximate=approximate),
    "GeluGrad": lambda site, g, x, approximate: _backward(
        site, torch.ops.aten.gelu_backward, g, x, approximate=approximate
    ),
    "Hash": _hash,
    "IsNaN": lambda site, x: torch.isnan(x),
    "KeepFirst": _keep_first,
    "Mod": _modulo,
    "PositivePart": lambda site, x: torch.nan_to_num(x, 0.0, torch.inf, **site.out).relu_(),
    "Pow": _power,
    "Relu": lambda site, x: torch.clamp_min(x, 0, **site.out),
    "RoundTo": lambda site, x, to: x.to(getattr(torch, to)).to(site.dtype),
    "Silu": lambda site, x: torch.nn.functional.silu(x, inplace=site.spare is not None),
    "SiluGrad": lambda site, g, x: _backward(site, torch.ops.aten.silu_backward, g, x),
    "UnpackBits": _unpack_bits,
}
