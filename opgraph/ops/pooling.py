"""Pooling over spatial windows. Batch, channels and rows can be split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.ir.dims import Shape
from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Data, Operator, Sample, streaming
from opgraph.ops.reductions import lowest
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import like_first, require
from opgraph.ops.windows import Window, sliding, spatial_labels, window_fits, window_form


def _form(x: Value, *others: Value, kernel: Sequence[int], **window: Any) -> dict:
    require(len(kernel) == x.rank - 2, "the kernel needs a size for each spatial axis.")
    return {"kernel": tuple(kernel), **window_form(x.rank, **window)}


def _infer(x: Value, **window: Any) -> Type:
    return Type(x.dtype, x.shape[:2] + Window(**window).positions(x.shape[2:]))


def _rule(inputs: int, x: Shape, y: Shape) -> Rule:
    labels = [0, 1, *spatial_labels(x, y)]
    return Rule([labels] * inputs, [labels], sliding=["rows"])


def _pool_rule(x: Value, **window: Any) -> Rule:
    return _rule(1, x.shape, _infer(x, **window).shape)


def _pool(ufunc: np.ufunc, padding: Any, x: np.ndarray, out: np.ndarray, window: Window) -> None:
    """Pool one axis at a time. The last is slowest, so it is done when the least data is left."""
    for image, result in zip(x, out, strict=True):
        pooled = window.pad(image, padding)
        for axis, count in enumerate(out.shape[2:]):
            first, *others = window.taps_along(pooled, axis, count)
            pooled = first.copy()
            for tap in others:
                ufunc(pooled, tap, out=pooled)
        result[...] = pooled


def _sum_pool_grad(g: np.ndarray, *, out: np.ndarray, spatial: Shape, **attrs: Any) -> None:
    window = Window(**attrs)
    total, inner = window.frame(out, 0)
    for target in window.taps(total, g.shape[2:]):
        target += g
    out[...] = inner


def _max_pool_grad(
    x: np.ndarray, y: np.ndarray, g: np.ndarray, *, out: np.ndarray, **attrs: Any
) -> None:
    """The first maximum in each window takes its gradient."""
    window = Window(**attrs)
    total, inner = window.frame(out, 0)
    unclaimed = np.ones(y.shape, bool)
    taps = window.taps(window.pad(x, -np.inf), y.shape[2:])
    for tap, target in zip(taps, window.taps(total, y.shape[2:]), strict=True):
        wins = (tap == y) & unclaimed
        target += g * wins
        unclaimed ^= wins
    out[...] = inner


MAX_POOL = Operator(
    "MaxPool",
    _infer,
    _pool_rule,
    lambda x, out, **attrs: _pool(np.maximum, lowest(x.dtype), x, out, Window(**attrs)),
    normalize=_form,
    sliding=sliding("xy"),
    gradient=lambda g, y, x, **attrs: x.apply("MaxPoolGrad", y, g, **attrs),
    work=streaming(10),
    guards=window_fits,
    samples=[Sample((3, 5, 5, 4), kernel=(3, 2), strides=(2, 1), pads=(1, 0, 1, 1))],
)
MAX_POOL_GRAD = Operator(
    "MaxPoolGrad",
    like_first,
    lambda x, y, g, **window: _rule(3, x.shape, y.shape),
    _max_pool_grad,
    normalize=_form,
    sliding=sliding("xyyx"),
    work=streaming(25),
    samples=[Sample(Data((3, 5, 4), 1, 1), Data((3, 5, 3), 1, 1), (3, 5, 3), kernel=(2,))],
)
SUM_POOL = Operator(
    "SumPool",
    _infer,
    _pool_rule,
    lambda x, out, **attrs: _pool(np.add, 0, x, out, Window(**attrs)),
    normalize=_form,
    sliding=sliding("xy"),
    gradient=lambda g, y, x, **attrs: g.apply("SumPoolGrad", spatial=x.shape[2:], **attrs),
    work=streaming(10),
    guards=window_fits,
    samples=MAX_POOL.samples,
)
SUM_POOL_GRAD = Operator(
    "SumPoolGrad",
    lambda g, spatial, **window: Type(g.dtype, g.shape[:2] + spatial),
    lambda g, spatial, **window: _rule(1, g.shape[:2] + spatial, g.shape),
    _sum_pool_grad,
    localize=lambda attrs, inputs, outputs: {"spatial": outputs[0].shape[2:]},
    sliding=sliding("yx"),
    work=streaming(10),
    samples=[Sample((3, 5, 3), spatial=(6,), kernel=(3,), **window_form(3, (2,), pads=(1, 0)))],
)
