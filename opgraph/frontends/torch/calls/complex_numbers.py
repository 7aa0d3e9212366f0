"""Complex tensors as pairs of real ones, which can be split like any others.

An operator that is not listed here is left to PyTorch, as the Fourier transforms are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.tensor import Tensor
from opgraph.ops.views import with_axis


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def of_pairs(cls, pairs: Tensor) -> Complex:
        """From a tensor whose last axis has the real and the imaginary part."""
        parts = pairs.apply("Split", axis=-1, sizes=(1, 1))
        return cls(*(part.reshape(pairs.shape[:-1]) for part in parts))

    def pairs(self) -> Tensor:
        real, imag = (with_axis(part, part.rank) for part in (self.real, self.imag))
        return real.apply("Concat", imag, axis=-1)


def _complex(call: AtenCall, x: Any) -> Complex:
    if isinstance(x, Complex | complex):
        return Complex(call.tensor(x.real), call.tensor(x.imag))
    x = call.tensor(x)
    return Complex(x, call.tensor(0).expand(x.shape))


def _mul(call: AtenCall, a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex | complex):
        a, b = b, a
    z = _complex(call, a)
    if not isinstance(b, Complex | complex):
        return Complex(z.real * call.tensor(b), z.imag * call.tensor(b))
    w = _complex(call, b)
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _add(sign: int, call: AtenCall, a: Any, b: Any, alpha: Any = 1) -> Complex:
    z = _complex(call, a)
    w = _complex(call, b) if sign * alpha == 1 else _mul(call, _complex(call, b), sign * alpha)
    return Complex(z.real + w.real, z.imag + w.imag)


def _div(call: AtenCall, a: Any, b: Any, rounding_mode: None = None) -> Any:
    if isinstance(b, Complex | complex):  # PyTorch takes care that this does not overflow
        return NotImplemented
    z = _complex(call, a)
    return Complex(z.real / call.tensor(b), z.imag / call.tensor(b))


def _polar(call: AtenCall, radius: Tensor, angle: Tensor) -> Any:
    """PyTorch's gradient for a radius that is not positive is not that of this formula."""
    if call.builder.is_differentiable(radius):
        return NotImplemented
    return Complex(radius * angle.apply("Cos"), radius * angle.apply("Sin"))


def _exp(call: AtenCall, z: Complex) -> Complex:
    radius = z.real.apply("Exp")
    return Complex(radius * z.imag.apply("Cos"), radius * z.imag.apply("Sin"))


def _join(call: AtenCall, real: Tensor, imag: Tensor) -> Complex:
    zeros = call.tensor(0)
    if real.shape == imag.shape:
        return Complex(real, imag)
    return Complex(real + zeros.expand(imag.shape), imag + zeros.expand(real.shape))


def _cast(call: AtenCall, x: Any, *ignored: Any, **named: Any) -> Any:
    dtype = call.node.meta["val"].dtype
    if dtype.is_complex:
        return _complex(call, x)
    return NotImplemented if dtype is torch.bool else call.tensor(x.real if _is(x) else x)


def _is(x: Any) -> bool:
    return isinstance(x, Complex)


def _conjugate(call: AtenCall, z: Any) -> Any:
    return Complex(z.real, -z.imag) if _is(z) else z


CONVERTERS: Converters = {
    **dict.fromkeys(("_conj", "_conj_physical", "conj", "conj_physical"), _conjugate),
    **dict.fromkeys(("resolve_conj", "resolve_neg"), lambda call, z: z),
    "complex": _join,
    "imag": lambda call, z: z.imag,
    "polar": _polar,
    "real": lambda call, z: z.real if _is(z) else z,
    "view_as_complex": lambda call, pairs: Complex.of_pairs(pairs),
    "view_as_real": lambda call, z: z.pairs(),
}
"""For the operators that exist only for the sake of complex numbers."""

_ARITHMETIC: Converters = {
    **dict.fromkeys(("_to_copy", "to", "type_as"), _cast),
    "add": partial(_add, 1),
    "div": _div,
    "exp": _exp,
    "mul": _mul,
    "sub": partial(_add, -1),
}
_ON_EACH_PART = {
    *("_unsafe_view", "alias", "cat", "chunk", "clone", "contiguous", "detach", "expand"),
    *("flatten", "flip", "gather", "index", "index_select", "lift_fresh_copy", "mean", "neg"),
    *("permute", "repeat", "reshape", "roll", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "stack", "sum", "sym_numel", "sym_size", "t", "transpose", "unbind"),
    *("unflatten", "unsqueeze", "view"),
}


def complex_converter(name: str, real: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """For a call with complex operands or results. `real` converts the operator otherwise."""
    if name in _ON_EACH_PART and real:
        return partial(_on_each_part, real)
    return CONVERTERS.get(name) or _ARITHMETIC.get(name)


def _on_each_part(
    convert: Callable[..., Any], call: AtenCall, first: Any, *others: Any, **named: Any
) -> Any:
    def on(part: str) -> Any:
        if isinstance(first, Complex):
            return convert(call, getattr(first, part), *others, **named)
        return convert(call, [getattr(_complex(call, z), part) for z in first], *others, **named)

    if isinstance(first, Tensor):  # only the result is complex
        return NotImplemented
    real = on("real")
    if isinstance(real, Tensor):
        return Complex(real, on("imag"))
    if isinstance(real, list | tuple):
        return [Complex(*parts) for parts in zip(real, on("imag"), strict=True)]
    return real
