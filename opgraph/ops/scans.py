"""Operators that go through one axis in order, and so keep it whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Data, Operator, Precision, Sample, streaming
from opgraph.ops.rule import axis_rule
from opgraph.ops.shapes import like_first, require, with_dim, wrap_axis


def _cum_sum_form(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> dict:
    return {"axis": wrap_axis(axis, x.rank), "exclusive": bool(exclusive), "reverse": bool(reverse)}


def _cum_sum(x: np.ndarray, *, out: np.ndarray, axis: int, exclusive: bool, reverse: bool) -> None:
    terms, sums = (np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in (x, out))
    if exclusive:
        sums[0] = 0
        terms, sums = terms[:-1], sums[1:]
    np.cumsum(terms, 0, out.dtype, sums)


def _position_form(x: Value, axis: int = 0, last: bool = False) -> dict:
    axis = wrap_axis(axis, x.rank)
    require(x.shape[axis] != 0, f"axis {axis} is empty.")
    return {"axis": axis, "last": bool(last)}


def _position(name: str, find: Any) -> Operator:
    """Among equal values it gives the first, or the `last`. The axis stays, with size 1."""

    def kernel(x: np.ndarray, *, out: np.ndarray, axis: int, last: bool) -> None:
        found = find(np.flip(x, axis) if last else x, axis, keepdims=True)
        out[...] = x.shape[axis] - 1 - found if last else found

    return Operator(
        name,
        lambda x, axis, last: Type(np.dtype("int64"), with_dim(x.shape, axis, 1)),
        axis_rule,
        kernel,
        normalize=_position_form,
        work=streaming(2),
        samples=[Sample((5, 7)), Sample(Data((5, 7), 0, 3, "int32"), axis=1, last=True)],
    )


CUM_SUM = Operator(
    "CumSum",
    like_first,
    lambda x, axis, **attrs: axis_rule(x, axis, [(0,)] if x.is_float else []),
    _cum_sum,
    normalize=_cum_sum_form,
    gradient=lambda g, y, x, reverse, **attrs: g.apply("CumSum", reverse=not reverse, **attrs),
    work=streaming(8),
    precision=Precision.HIGH,
    samples=[Sample((5, 7), axis=0), Sample((5, 7), axis=1, exclusive=True, reverse=True)],
)
ARG_MAX = _position("ArgMax", np.argmax)
ARG_MIN = _position("ArgMin", np.argmin)
