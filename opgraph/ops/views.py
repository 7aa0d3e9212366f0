"""Views: operators that rearrange or select a tensor's elements without copying them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opgraph.ir.dims import Dim, Shape, common_divisor, divide, format_shape, product
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Operator, Sample, no_work
from opgraph.ops.rule import Rule, axis_rule, broadcast_labels
from opgraph.ops.shapes import (
    as_shape,
    broadcast,
    local_shape,
    require,
    with_dim,
    wrap_axes,
    wrap_axis,
)

_LINEAR = [(0,)]


def resolve_shape(shape: Iterable[Any], size: Dim) -> Shape:
    """Replace a -1 with the size that gives `size` elements."""
    dims = list(shape)
    if -1 in dims:
        known = product(as_shape(dim for dim in dims if dim != -1))
        missing = divide(size, known)
        require(missing is not None, f"{size} elements do not fill {format_shape(dims)}.")
        dims[dims.index(-1)] = missing
    return as_shape(dims)


def _reshape_type(x: Value, shape: Shape) -> Type:
    require(product(shape) == x.size, f"{x.size} elements do not fill {format_shape(shape)}.")
    return Type(x.dtype, shape)


class _Walk:
    """Goes through a shape from the outside in, cutting its dimensions into factors."""

    def __init__(self, shape: Shape) -> None:
        self.left = list(shape)
        self.labels: list[tuple[Hashable, ...]] = [() for _ in shape]
        self.passed: Dim = 1

    @property
    def next(self) -> Dim:
        return next((size for size in self.left if size != 1), 1)

    def cut(self, label: Hashable, size: Dim) -> None:
        axis = next(axis for axis, left in enumerate(self.left) if left != 1)
        self.labels[axis] += (label,)
        self.left[axis] //= size
        self.passed *= size


def _reshape_rule(x: Value, shape: Shape) -> Rule:
    """Both shapes share a factor wherever they cut the flat order at the same two places."""
    if x.size == 0:
        return Rule([[None] * x.rank], [[None] * len(shape)])
    old, new = _Walk(x.shape), _Walk(shape)
    sizes: dict[Hashable, Dim] = {}
    whole = []
    while old.next != 1 or new.next != 1:
        label = len(sizes)
        sizes[label] = common_divisor(old.next, new.next) if old.passed == new.passed else 1
        if sizes[label] != 1:
            old.cut(label, sizes[label])
            new.cut(label, sizes[label])
            continue
        # The cuts disagree. Pass over what is left of a dimension on the side that is behind.
        behind = old if new.next == 1 or (old.next != 1 and _before(old, new)) else new
        sizes[label] = behind.next
        behind.cut(label, behind.next)
        whole.append(label)
    return Rule([old.labels], [new.labels], sizes, whole=whole, linear=_LINEAR)


def _before(first: _Walk, second: _Walk) -> bool:
    if isinstance(first.passed, int) and isinstance(second.passed, int):
        return first.passed <= second.passed
    return divide(first.passed, second.passed) is None


def _transpose_form(x: Value, perm: Sequence[int] | None = None) -> dict:
    perm = range(x.rank)[::-1] if perm is None else [wrap_axis(axis, x.rank) for axis in perm]
    require(sorted(perm) == list(range(x.rank)), f"{list(perm)} is not a permutation.")
    return {"perm": tuple(perm)}


def _expand_type(x: Value, shape: Shape) -> Type:
    require(broadcast(x.shape, shape) == shape, f"it cannot become {format_shape(shape)}.")
    return Type(x.dtype, shape)


def _index(axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    stop = start + count * step
    return (slice(None),) * axis + (slice(start, stop if stop >= 0 else None, step),)


def _slice_form(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> dict:
    return {"axis": wrap_axis(axis, x.rank), "start": start, "count": count, "step": step}


def _unslice(
    x: np.ndarray, *, out: np.ndarray, axis: int, start: int, size: int, step: int
) -> None:
    out.fill(0)
    out[_index(axis, start, x.shape[axis], step)] = x


RESHAPE = Operator(
    "Reshape",
    _reshape_type,
    _reshape_rule,
    view=lambda x, shape: x,
    normalize=lambda x, shape: {"shape": resolve_shape(shape, x.size)},
    localize=local_shape,
    gradient=lambda g, y, x, shape: g.reshape(x.shape),
    work=no_work,
    magnitude="of its operand",
    samples=[
        Sample((5, 12), shape=(5, 3, 4)),
        Sample((3, 5, 1, 2), shape=(-1, 2)),
        Sample((4, 6, 5), shape=(6, 4, 5)),
        Sample((3, 4), shape=(4, 3)),
    ],
)
TRANSPOSE = Operator(
    "Transpose",
    lambda x, perm: Type(x.dtype, tuple(x.shape[axis] for axis in perm)),
    lambda x, perm: Rule([range(x.rank)], [perm], linear=_LINEAR),
    view=lambda x, perm: x.transpose(perm),
    normalize=_transpose_form,
    gradient=lambda g, y, x, perm: g.transpose(np.argsort(perm).tolist()),
    work=no_work,
    magnitude="of its operand",
    samples=[Sample((3, 5, 4), perm=(1, 2, 0))],
)
EXPAND = Operator(
    "Expand",
    _expand_type,
    lambda x, shape: Rule(
        [broadcast_labels(x.shape, shape)], [range(len(shape))], linear=_LINEAR, takes_shape=True
    ),
    view=lambda x, shape: np.broadcast_to(x, shape),
    normalize=lambda x, shape: {"shape": as_shape(shape)},
    localize=local_shape,
    gradient=lambda g, y, x, shape: g,
    work=no_work,
    gpu_kernel="rearrangement",
    magnitude="of its operand",
    broadcasts=True,
    samples=[Sample((5, 1), shape=(3, 5, 4))],
)
SLICE = Operator(
    "Slice",  # `count` elements along `axis`, from `start` on, `step` apart
    lambda x, axis, start, count, step: Type(x.dtype, with_dim(x.shape, axis, count)),
    partial(axis_rule, linear=_LINEAR),
    view=lambda x, **attrs: x[_index(**attrs)],
    normalize=_slice_form,
    gradient=lambda g, y, x, axis, start, count, step: g.apply(
        "Unslice", axis=axis, start=start, size=x.shape[axis], step=step
    ),
    work=no_work,
    magnitude="of its operand",
    samples=[
        Sample((5, 7), axis=1, start=2, count=3),
        Sample((7, 5), axis=0, start=6, count=4, step=-2),
    ],
)
UNSLICE = Operator(
    "Unslice",  # puts a slice back into zeros
    lambda x, axis, start, size, step: Type(x.dtype, with_dim(x.shape, axis, size)),
    partial(axis_rule, linear=_LINEAR),
    _unslice,
    gradient=lambda g, y, x, axis, start, size, step: g.apply(
        "Slice", axis=axis, start=start, count=x.shape[axis], step=step
    ),
    copies=True,
    gpu_kernel="rearrangement",
    samples=[Sample((5, 3), axis=1, start=1, size=7, step=2)],
)


def repeated(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = x.reshape([dim for _, size in pairs for dim in (1, size)])
    copies = spaced.expand([dim for pair in pairs for dim in pair])
    return copies.reshape([count * size for count, size in pairs])


def repeated_heads(x: Tensor, heads: Dim) -> Tensor:
    """Each key or value head of [..., heads, sequence, size], once for every query head of its
    group."""
    *batch, groups, length, size = x.shape
    require(
        divide(heads, groups), f"{heads} query heads cannot share {groups} key and value heads."
    )
    copies = with_axis(x, x.rank - 2).expand((*batch, groups, heads // groups, length, size))
    return copies.reshape((*batch, heads, length, size))


def with_axis(x: Tensor, axis: int) -> Tensor:
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def without_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def as_matrices(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A product in which a vector counts as a row on the left and as a column on the right."""
    y = multiply(with_axis(a, 0) if a.rank == 1 else a, with_axis(b, 1) if b.rank == 1 else b)
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    return without_axes(y, wrap_axes(added, y.rank))
