"""Operators that make a tensor from a description of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgraph.ir.box import Box
from opgraph.ir.dims import Shape
from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Operator, Sample, no_work
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import as_shape, local_shape, require


def _fill_type(value: Value, shape: Shape) -> Type:
    require(value.rank == 0, "the value must be a scalar.")
    return Type(value.dtype, shape)


def _range(*, out: np.ndarray, start: Any, step: Any, first: int, **attrs: Any) -> None:
    out[...] = start + np.arange(first, first + len(out)) * step


def _local_range(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    return {"shape": outputs[0].shape, "first": attrs["first"] + outputs[0].offset(0)}


def _range_form(
    shape: Shape, start: Any = 0, step: Any = 1, dtype: str = "int64", first: int = 0
) -> dict:
    require(len(shape) == 1, "its shape must have one dimension.")
    return {"shape": as_shape(shape), "start": start, "step": step, "dtype": dtype, "first": first}


CONSTANT = Operator(
    "Constant",  # `values` is flat, and may hold symbolic sizes
    lambda values, shape, dtype: Type(np.dtype(dtype), shape),
    view=lambda values, shape, dtype: np.array(values, dtype),
    work=no_work,
    samples=[Sample(values=(1.0, -2.0, 3.0), shape=(3, 1), dtype="float32")],
)
FILL = Operator(
    "FillV2",
    _fill_type,
    lambda value, shape: Rule([[]], [range(len(shape))], takes_shape=True, strict=True),
    lambda value, out, shape: np.copyto(out, value),
    normalize=lambda value, shape: {"shape": as_shape(shape)},
    localize=local_shape,
    gradient=lambda g, y, value, shape: g,
    copies=True,
    magnitude="of its operand",
    broadcasts=True,
    samples=[Sample((), shape=(12, 6)), Sample((), shape=(5, 8))],
)
RANGE = Operator(
    "Range",  # start + i * step, for i from `first` on
    lambda shape, dtype, **attrs: Type(np.dtype(dtype), shape),
    lambda **attrs: Rule([], [[0]], contiguous=[0], takes_shape=True),
    _range,
    normalize=_range_form,
    localize=_local_range,
    samples=[Sample(shape=(7,), start=3, step=-2), Sample(shape=(5,), step=0.5, dtype="float32")],
)
