"""Pools consecutive rows in bags, as an embedding bag does."""

from __future__ import annotations

import math

from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor


def pooled_bags(rows: Tensor, offsets: Tensor, mode: str, length: Dim | None = None) -> Tensor:
    """The `sum`, `mean` or `max` of the rows between each offset and the next. That of none is 0.

    `length` is that of every bag, if they are known to be alike and to hold all rows.
    """
    b, (count, width), bags = rows.builder, rows.shape, offsets.shape[0] - 1
    if length:
        return getattr(rows.reshape((bags, length, width)), mode)([1]).reshape((bags, width))

    def between(x: Tensor, start: int, extent: Dim = bags) -> Tensor:
        return x.apply("Slice", axis=0, start=start, count=extent)

    # A row's bag is the number of offsets up to it. The first and the last collect stray rows.
    offsets = offsets.cast("int64").apply("Min", count)
    ones = b.constant(1, "int64").expand(offsets.shape)
    marks = ones.apply("ScatterAdd", offsets, shape=(count + 1,), axis=0)
    bag = between(marks.apply("CumSum", axis=0), 0, count)
    sizes = (between(offsets, 1) - between(offsets, 0)).reshape((bags, 1))
    if mode == "max":
        lowest = b.constant(-math.inf, rows.dtype).expand((bags + 2, width))
        index = bag.reshape((count, 1)).expand(rows.shape)
        maxima = between(lowest.apply("ScatterInto", index, rows, axis=0, reduction="max"), 1)
        return sizes.apply("Greater", 0).apply("Where", maxima, 0)
    sums = between(rows.apply("ScatterAdd", bag, shape=(bags + 2, width), axis=0), 1)
    return sums / sizes.apply("Max", 1).cast(rows.dtype) if mode == "mean" else sums
