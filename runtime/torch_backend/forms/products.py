"""Forms of matrix products, convolution and pooling.

PyTorch has kernels for up to three spatial axes, with equal padding at both ends of each. Other
padding is applied beforehand.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import wraps
from math import prod
from typing import Any

import torch

from runtime.torch_backend.forms.reductions import extremes
from runtime.torch_backend.forms.site import Form, Operand, Site, for_adding, in_step

aten = torch.ops.aten
Ints = tuple[int, ...]

_GLANCE = 16
_FEWEST_SKIPPED = 12
"""One in so many rows must be zero to pay for copying the others."""
_SMALLEST_SKIPPING = 128
"""A product with a shorter side takes little longer than those copies would."""
_MAX_POOLS = {
    1: aten.max_pool1d_with_indices.default,
    2: aten.max_pool2d_with_indices.default,
    3: aten.max_pool3d_with_indices.default,
}


def _lacks_kernels(site: Site) -> bool:
    """A GPU has no products or pooling of integers."""
    return site.device.type == "cuda" and not site.dtype.is_floating_point


def _rows_that_count(g: torch.Tensor) -> torch.Tensor | None:
    """The numbers of the rows that are not all zero, or None if there is little to leave out. A
    look at the first few columns usually settles that."""
    is_nonzero = g[:, :_GLANCE].any(1)
    if (len(g) - int(is_nonzero.sum())) * _FEWEST_SKIPPED < len(g):
        return None
    others = g.index_select(0, (~is_nonzero).nonzero()[:, 0])
    return None if any(others.aminmax()) else is_nonzero.nonzero()[:, 0]


def _is_large(a: torch.Tensor, b: torch.Tensor) -> bool:
    return min(*a.shape, *b.shape) >= _SMALLEST_SKIPPING


def operand_gradient(g: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """`g @ w`. Padding has a cotangent of exactly zero, so its rows need not be multiplied."""
    rows = _rows_that_count(g) if _is_large(g, w) else None
    if rows is None:
        return torch.mm(g, w)
    return g.new_zeros(len(g), w.shape[1]).index_copy_(0, rows, g.index_select(0, rows) @ w)


def weight_gradient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a.T @ b`, where either may be the cotangent."""
    for g in (a, b) if _is_large(a, b) else ():
        if (rows := _rows_that_count(g)) is not None:
            return torch.mm(a.index_select(0, rows).T, b.index_select(0, rows))
    return torch.mm(a.T, b)


def _matmul(site: Site, a: Operand, b: Operand, transpose_a: bool, transpose_b: bool) -> Operand:
    if _lacks_kernels(site):
        return NotImplemented
    right = b.transpose(-1, -2) if transpose_b else b
    # To see which rows are zero, a GPU's host would have to wait, and a compiled graph to break.
    skips = site.is_backward and site.device.type == "cpu" and site.in_place
    if len(b.shape) == 2 and not transpose_a:  # one product, not a batch
        rows = a if len(a.shape) == 2 else a.reshape(prod(a.shape[:-1]), a.shape[-1])
        found = in_step(operand_gradient, rows, right) if skips else torch.mm(rows, right)
        return found if len(a.shape) == 2 else found.view(site.shape)
    if skips and len(a.shape) == len(b.shape) == 2 and not transpose_b:
        return in_step(weight_gradient, a, b)
    return torch.matmul(a.transpose(-1, -2) if transpose_a else a, right)


def _integer_matmul(
    site: Site, a: Operand, b: Operand, a_zero: Operand, b_zero: Operand
) -> Operand:
    """In float64, which is exact here. Not every device multiplies matrices of integers."""
    return torch.matmul(a.double() - a_zero, b.double() - b_zero).to(site.dtype)


def _windowed(form: Form) -> Form:
    """Handle the cases that PyTorch's kernels refuse: a fourth spatial axis, and empty shards."""

    @wraps(form)
    def guarded(site: Site, *operands: Operand, **attrs: Any) -> Operand:
        if len(site.shape) > 5 or _lacks_kernels(site):
            return NotImplemented
        if not all(operand.shape.numel() for operand in operands):
            return operands[0].new_zeros(site.shape)
        return form(site, *operands, **attrs)

    return guarded


class _Padding:
    """`pads` as the part that a kernel applies itself, and the rest that is applied before it."""

    def __init__(self, pads: Ints, most: Sequence[int] | None = None) -> None:
        """The kernel pads each axis by at most `most`."""
        rank = len(pads) // 2
        ends = list(zip(pads[:rank], pads[rank:], strict=True))
        limits = most or [max(pads)] * rank
        self.native = [max(0, min(*pair, limit)) for pair, limit in zip(ends, limits, strict=True)]
        self._rest = [(a - n, b - n) for (a, b), n in zip(ends, self.native, strict=True)]

    def shape(self, shape: Sequence[int]) -> list[int]:
        spatial = zip(shape[2:], self._rest, strict=True)
        return [*shape[:2], *(size + sum(pair) for size, pair in spatial)]

    def apply(self, x: Operand, value: float = 0, sign: int = 1) -> Operand:
        amounts = [sign * amount for pair in reversed(self._rest) for amount in pair]
        return aten.constant_pad_nd.default(x, amounts, value) if any(amounts) else x

    def crop(self, x: Operand) -> Operand:
        return self.apply(x, sign=-1)


def _settings(padding: _Padding, strides: Ints, dilations: Ints, group: int) -> tuple[Any, ...]:
    return list(strides), padding.native, list(dilations), False, [0] * len(strides), group


def _conv(site: Site, x: Operand, w: Operand, pads: Ints, **attrs: Any) -> Operand:
    padding = _Padding(pads)
    return aten.convolution.default(padding.apply(x), w, None, *_settings(padding, **attrs))


def _conv_input_grad(
    site: Site, g: Operand, w: Operand, shape: Ints, pads: Ints, **attrs: Any
) -> Operand:
    if not site.dtype.is_floating_point:  # PyTorch has no such kernel.
        return NotImplemented
    padding = _Padding(pads)
    unread = g.new_empty(1).expand(padding.shape(shape))
    arguments = g, unread, w, None, *_settings(padding, **attrs), [True, False, False]
    return padding.crop(aten.convolution_backward.default(*arguments)[0])


def _conv_weight_grad(
    site: Site, g: Operand, x: Operand, shape: Ints, pads: Ints, **attrs: Any
) -> Operand:
    padding = _Padding(pads)
    unread = g.new_empty(1).expand(shape)
    arguments = g, padding.apply(x), unread, None, *_settings(padding, **attrs)
    return aten.convolution_backward.default(*arguments, [False, True, False])[1]


def _sum_pool(site: Site, x: Operand, kernel: Ints, **window: Any) -> Operand:
    channels = x.shape[1]
    return _conv(site, x, x.new_ones((channels, 1, *kernel)), group=channels, **window)


def _sum_pool_grad(site: Site, g: Operand, spatial: Ints, kernel: Ints, **window: Any) -> Operand:
    channels = g.shape[1]
    ones = g.new_ones((channels, 1, *kernel))
    return _conv_input_grad(site, g, ones, site.shape, group=channels, **window)


def _maxima(
    x: Operand, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints
) -> tuple[Operand, _Padding]:
    """Each window's maximum and its flat position in the padded image, and that padding."""
    padding = _Padding(pads, [size // 2 for size in kernel])
    padded = padding.apply(x, extremes(x.dtype)[0])
    settings = list(kernel), list(strides), padding.native, list(dilations)
    return _MAX_POOLS[len(kernel)](padded, *settings), padding


def _max_pool_grad(site: Site, x: Operand, y: Operand, g: Operand, **window: Any) -> Operand:
    found, padding = _maxima(x, **window)
    shape = padding.shape(x.shape)
    terms = for_adding(site, g).flatten(2)
    total = terms.new_zeros((*shape[:2], prod(shape[2:])))
    total = total.scatter_add_(2, found[1].flatten(2), terms).to(site.dtype)
    return padding.crop(total.view(shape))


FORMS: dict[str, Form] = {
    "Conv": _windowed(_conv),
    "ConvInputGrad": _windowed(_conv_input_grad),
    "ConvWeightGrad": _windowed(_conv_weight_grad),
    "IntegerMatMul": _integer_matmul,
    "MatMul": _matmul,
    "MaxPool": _windowed(lambda site, x, **window: _maxima(x, **window)[0][0]),
    "MaxPoolGrad": _windowed(_max_pool_grad),
    "SumPool": _windowed(_sum_pool),
    "SumPoolGrad": _windowed(_sum_pool_grad),
}
