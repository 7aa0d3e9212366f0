"""Converters for the operators that reduce or scan axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opgraph.frontends.torch.converters.call import AtenCall, Converters, axis_of
from opgraph.ir.dims import product
from opgraph.ir.tensor import Tensor
from opgraph.ops.reductions import Axes
from opgraph.ops.shapes import require
from opgraph.ops.views import without_axes

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Axes:
    """None and an empty list both mean all."""
    named = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(axis_of(x, dim) for dim in named)) if x.rank else ()


def _reduced(x: Tensor, dims: Dims, keep: bool, reduce: Callable[[Tensor, Axes], Tensor]) -> Tensor:
    axes = _axes(x, dims)
    y = reduce(x, axes)
    return y if keep else without_axes(y, axes)


def _reduction(reduce: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    return lambda call, x, dims=None, keep=False: _reduced(call.tensor(x), dims, keep, reduce)


def _min(x: Tensor, axes: Axes) -> Tensor:
    return x.apply("ReduceMin", axes=axes)


def _count(x: Tensor, axes: Axes) -> Tensor:
    return x.cast(bool).cast("int64").sum(axes)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    largest = x.apply("Detach").max(axes)
    shift = largest.apply("Abs").apply("Equal", math.inf).apply("Where", 0, largest)
    return (x - shift).apply("Exp").sum(axes).apply("Log") + shift


def _position(op: str) -> Callable[..., Tensor]:
    def convert(call: AtenCall, x: Tensor, dim: int | None, keep: bool) -> Tensor:
        if dim is None:
            found = x.reshape((x.value.size,)).apply(op, axis=0)
            return found.reshape([1] * x.rank if keep else ())
        return _reduced(x, dim, keep, lambda x, axes: x.apply(op, axis=axes[0]))

    return convert


def _extremum(op: str) -> Callable[..., Any]:
    """The value and its position. Among equal values the one found takes the whole gradient."""

    def convert(call: AtenCall, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
        found = x.apply(op, axis=dim)
        results = [x.apply("GatherElements", found, axis=dim), found]
        return results if keep else [without_axes(y, _axes(x, dim)) for y in results]

    return convert


def _variance(
    call: AtenCall, x: Tensor, dims: Dims, correction: float | None, keepdim: bool
) -> list[Tensor]:
    """The variance and the mean."""
    axes = _axes(x, dims)
    mean = x.mean(axes)
    centred = x - mean
    count = call.tensor(product(x.shape[axis] for axis in axes))
    freedom = (count - (1 if correction is None else correction)).apply("Max", 0)
    variance = (centred * centred).sum(axes) / freedom
    return [y if keepdim else without_axes(y, axes) for y in (variance, mean)]


def _root(total: Tensor, order: float = 2) -> Tensor:
    """At zero a root has no slope. Its gradient is then zero, as in PyTorch, and not NaN."""
    zero = total.apply("Equal", 0)
    safe = zero.apply("Where", 1, total)
    root = safe.apply("Sqrt") if order == 2 else safe.apply("Pow", 1 / order)
    return zero.apply("Where", 0, root)


def _deviation(call: AtenCall, x: Tensor, dims: Dims, **named: Any) -> list[Tensor]:
    """The standard deviation and the mean. The mean of equal values may be rounded off them, so
    one of the values is subtracted first. The deviation of a constant row is then exactly 0."""
    shifted = x - call.builder.detached(x).max(_axes(x, dims))
    variance, _ = _variance(call, shifted, dims, **named)
    return [_root(variance), _reduced(x, dims, named["keepdim"], Tensor.mean)]


def _vector_norm(call: AtenCall, x: Tensor, order: float, dims: Dims, keep: bool) -> Tensor:
    if -math.inf < order < 1 and order != 0:  # such a norm has no slope where an element is zero
        return NotImplemented

    def norm(x: Tensor, axes: Axes) -> Tensor:
        if order == 0:
            return _count(x, axes).cast(x.dtype)
        size = x.apply("Abs")
        if order == 1 or math.isinf(order):
            return {1: Tensor.sum, math.inf: Tensor.max, -math.inf: _min}[order](size, axes)
        return _root((x * x if order == 2 else size.apply("Pow", order)).sum(axes), order)

    return _reduced(call.tensor(x), dims, keep, norm)


def _histogram(call: AtenCall, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    require(low < high, "it needs the limits of its bins.")
    values = x.reshape((x.value.size, 1)).cast(x.dtype if x.value.is_float else "float32")
    place = ((values - low) * bins / (high - low)).apply("Floor")
    place = values.apply("Equal", high).apply("Where", bins - 1, place)
    hits = place.apply("Equal", call.positions(bins).cast(place.dtype))
    return call.tensor(_count(hits, (0,)).reshape((bins,)))


CONVERTERS: Converters = {
    **dict.fromkeys(("amax", "max.default"), _reduction(Tensor.max)),
    **dict.fromkeys(("amin", "min.default"), _reduction(_min)),
    "all": _reduction(lambda x, axes: _count(x.cast(bool).apply("Not"), axes).apply("Equal", 0)),
    "any": _reduction(lambda x, axes: _count(x, axes).apply("Greater", 0)),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": lambda call, x, dim: call.tensor(x).apply("CumSum", axis=dim),
    "histc": _histogram,
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _reduction(_log_sum_exp),
    "max.dim": _extremum("ArgMax"),
    "mean": _reduction(Tensor.mean),
    "min.dim": _extremum("ArgMin"),
    "prod": _reduction(lambda x, axes: x.apply("ReduceProd", axes=axes)),
    "std.correction": lambda *given, **named: _deviation(*given, **named)[0],
    "std_mean.correction": _deviation,
    "sum": _reduction(Tensor.sum),
    "var.correction": lambda *given, **named: _variance(*given, **named)[0],
    "var_mean.correction": _variance,
}
