"""Shape checks that type rules share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Expr, Shape, format_shape, symbol
from opgraph.ir.graph import Type, Value


def require(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for dims in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        sizes = set(dims) - {1}
        if len(sizes) > 1:
            raise ModelError(f"{' and '.join(map(format_shape, shapes))} do not broadcast.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(reversed(result))


def common_dtype(values: Iterable[Value]) -> np.dtype:
    dtypes = {value.dtype for value in values}
    require(len(dtypes) == 1, "the operands need one dtype.")
    return dtypes.pop()


def like_first(x: Value, *others: Value, **attrs: Any) -> Type:
    return x.type


def wrap_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}.")
    return int(axis) % rank


def wrap_axes(axes: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted non-negative axes; None means all."""
    if isinstance(axes, int):
        axes = [axes]
    return tuple(sorted({wrap_axis(a, rank) for a in (range(rank) if axes is None else axes)}))


def _as_dim(size: Any) -> Dim:
    if isinstance(size, Expr):
        return size
    if isinstance(size, str):
        return symbol(size)
    require(isinstance(size, Integral), f"a size is a whole number or a name, not {size!r}.")
    return int(size)


def as_shape(dims: Iterable[Any]) -> Shape:
    if isinstance(dims, str) or not isinstance(dims, Iterable):
        raise ModelError(f"a shape is a tuple of sizes, not {dims!r}.")
    shape = tuple(map(_as_dim, dims))
    negative = any(isinstance(dim, int) and dim < 0 for dim in shape)
    require(not negative, f"the shape {format_shape(shape)} has a negative size.")
    return shape


def with_dim(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def local_shape(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    """The local form of an operator whose `shape` attribute is that of its output."""
    return {"shape": outputs[0].shape}
