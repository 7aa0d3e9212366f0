"""Reductions. They keep the reduced axes, with size 1; dropping those is a Reshape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.ir.dims import Dim, product
from opgraph.ir.dtypes import is_float
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.buffers import filled
from opgraph.ops.record import Data, Operator, Precision, Sample, streaming
from opgraph.ops.rule import Reduction, Rule, all_but
from opgraph.ops.shapes import wrap_axes

Axes = tuple[int, ...]

_LONGEST_BY_BLAS = 1 << 14

_SAMPLES = (
    Sample((5, 7), axes=[0]),
    Sample(Data((3, 5, 4), -9, -1), axes=[0, 2]),
    Sample(Data((7,), 1, 9)),
)


def _reduction(
    name: str, kernel: Callable[..., Any], reduction: Reduction | None, **fields: Any
) -> Operator:
    """Without a `reduction` by which shards combine, the reduced axes stay whole."""

    def infer(x: Value, axes: Axes, **attrs: Any) -> Type:
        return Type(x.dtype, tuple(1 if a in axes else dim for a, dim in enumerate(x.shape)))

    def rule(x: Value, axes: Axes, **attrs: Any) -> Rule:
        linear = [(0,)] if reduction == "sum" and x.is_float else []
        rounds = "count" in attrs and not x.is_float  # so the shards' means would not add up
        kept = all_but(x.rank, axes)
        read = kept if rounds or not reduction else range(x.rank)
        return Rule([read], [kept], reduction=reduction or "sum", linear=linear)

    fields.setdefault("normalize", lambda x, axes=None: {"axes": wrap_axes(axes, x.rank)})
    return Operator(
        name, infer, rule, kernel, work=streaming(2), blockwise=True, samples=_SAMPLES, **fields
    )


def sum_into(x: np.ndarray, *, out: np.ndarray, axes: Axes) -> None:
    """Many short sums are three times faster as a product with ones. One long sum is left to
    numpy, which adds pairwise and so loses less."""
    length = x.size // max(out.size, 1)
    if (
        x.dtype.char in "fd"
        and out.size > 1
        and 1 < length <= _LONGEST_BY_BLAS
        and x.flags.c_contiguous
    ):
        ones, flat = filled(length, x.dtype, 1), out.reshape(-1, copy=False)
        if axes[0] == x.ndim - len(axes):
            np.matmul(x.reshape(-1, length), ones, out=flat)
            return
        if axes[-1] == len(axes) - 1:
            np.matmul(ones, x.reshape(length, -1), out=flat)
            return
    np.add.reduce(x, axes, out.dtype, out, keepdims=True)


def _mean(x: np.ndarray, *, out: np.ndarray, axes: Axes, count: int) -> None:
    if x.dtype.kind in "iu":
        out[...] = _integer_mean(x, axes, count)
        return
    sum_into(x, out=out, axes=axes)
    np.divide(out, count, out=out, casting="unsafe")


def _integer_mean(x: np.ndarray, axes: Axes, count: int) -> np.ndarray:
    """Rounded towards zero. Each term is divided first, so that the sum cannot overflow."""
    wide = x.astype("uint64" if x.dtype.kind == "u" else "int64")
    quotients, remainders = (each.sum(axes, keepdims=True) for each in np.divmod(wide, count))
    carry, rest = np.divmod(remainders, count)
    floor = quotients + carry
    return floor + ((floor < 0) & (rest != 0))


def _mean_form(x: Value, axes: Sequence[int] | None = None, count: Dim | None = None) -> dict:
    """A shard keeps the whole tensor's `count`, so that the shards' means add up."""
    axes = wrap_axes(axes, x.rank)
    return {"axes": axes, "count": product(x.shape[a] for a in axes) if count is None else count}


def lowest(dtype: np.dtype) -> Any:
    return -np.inf if is_float(dtype) else False if dtype.kind == "b" else np.iinfo(dtype).min


def _highest(dtype: np.dtype) -> Any:
    return np.inf if is_float(dtype) else True if dtype.kind == "b" else np.iinfo(dtype).max


def _extremum_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    hits = x.apply("Equal", y).cast(g.dtype)
    return hits * (g / hits.sum(axes))


def _product_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """A factor's slope is the product of the others, even if it is zero itself."""
    is_zero = x.apply("Equal", 0)
    factors, zeros = is_zero.apply("Where", 1, x), is_zero.cast(g.dtype)
    slope = g * factors.apply("ReduceProd", axes=axes) / factors
    return zeros.sum(axes).apply("Equal", zeros).apply("Where", slope, 0)


REDUCE_SUM = _reduction(
    "ReduceSum",
    sum_into,
    "sum",
    gradient=lambda g, y, x, axes: g.expand(x.shape),
    precision=Precision.HIGH,
    gpu_passes=1.29,
)
REDUCE_MEAN = _reduction(
    "ReduceMean",
    _mean,
    "sum",
    normalize=_mean_form,
    gradient=lambda g, y, x, axes, count: (g / count).expand(x.shape),
    precision=Precision.HIGH,
)
REDUCE_MAX = _reduction(
    "ReduceMax",
    lambda x, out, axes: np.maximum.reduce(
        x, axes, out=out, keepdims=True, initial=lowest(x.dtype)
    ),
    "max",
    gradient=_extremum_gradient,
)
REDUCE_MIN = _reduction(
    "ReduceMin",
    lambda x, out, axes: np.minimum.reduce(
        x, axes, out=out, keepdims=True, initial=_highest(x.dtype)
    ),
    "min",
    gradient=_extremum_gradient,
)
REDUCE_PROD = _reduction(
    "ReduceProd",
    lambda x, out, axes: np.multiply.reduce(x, axes, out.dtype, out, keepdims=True),
    None,
    gradient=_product_gradient,
    precision=Precision.HIGH,
)
