"""Converters for the operators that make, cut, join or rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opgraph.frontends.torch.converters.call import AtenCall, Converters, along, axis_of
from opgraph.ir.dims import Dim, product
from opgraph.ir.tensor import Operand, Tensor
from opgraph.ops.shapes import require, with_dim, wrap_axis
from opgraph.ops.views import repeated, with_axis, without_axes

_UNBOUNDED = 2**62
"""PyTorch writes the largest int64 for "to the end"."""


def _copy(call: AtenCall, x: Tensor, *ignored: Any, **named: Any) -> Tensor:
    """Strides and devices mean nothing in a graph, so only a change of dtype is left."""
    return x.cast(call.dtype)


def _full(call: AtenCall, shape: Sequence[Dim], value: Operand) -> Tensor:
    """FillV2 cannot be split along a dynamic size, so each device would fill the whole batch."""
    is_static = all(isinstance(size, int) for size in shape)
    scalar = call.tensor(value)
    return scalar.expand(shape) if is_static else scalar.apply("Expand", shape=shape)


def _filling(word: str, value: int) -> Converters:
    return {
        word: lambda call, shape, **_: _full(call, shape, value),
        f"new_{word}": lambda call, like, shape: _full(call, shape, value),
        f"{word}_like": lambda call, like: _full(call, like.shape, value),
    }


def _steps(call: AtenCall, start: Dim, stop: Dim, step: int) -> Dim:
    span = stop - start if step > 0 else start - stop
    return (span + abs(step) - 1) // abs(step) if call.builder.at_most(0, span) else 0


def _arange(call: AtenCall, *bounds: Any) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, float) for bound in bounds):
        count = max(0, math.ceil((stop - start) / step))
    else:
        count = _steps(call, start, stop, step)
    return call.builder.apply(
        "Range", shape=(count,), start=start, step=step, dtype=call.dtype.name
    )


def _squeeze(call: AtenCall, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    named = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = (axis_of(x, dim) for dim in named)
    return without_axes(x, tuple(a for a in axes if x.rank and call.builder.equal(x.shape[a], 1)))


def _flatten(call: AtenCall, x: Tensor, first: int, last: int) -> Tensor:
    start, end = axis_of(x, first), axis_of(x, last) + 1
    return x.reshape((*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


def _unflatten(call: AtenCall, x: Tensor, dim: int, sizes: Sequence[Dim]) -> Tensor:
    axis = axis_of(x, dim)
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _swap(call: AtenCall, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    a, b = axis_of(x, first), axis_of(x, second)
    return x if a == b else x.transpose([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def _expand(call: AtenCall, x: Tensor, sizes: Sequence[Dim], implicit: bool = False) -> Tensor:
    old = (1,) * (len(sizes) - x.rank) + x.shape
    return x.expand([kept if size == -1 else size for kept, size in zip(old, sizes, strict=True)])


def _bound(call: AtenCall, index: Dim, size: Dim) -> Dim:
    """A bound of a slice, counted from the start and kept within the axis."""
    at_most = call.builder.at_most
    if isinstance(index, int) and abs(index) >= _UNBOUNDED:
        return size if index > 0 else 0
    if at_most(0, index):
        return index if at_most(index, size) else size
    return index + size if at_most(0, index + size) else 0


def _range(
    call: AtenCall, size: Dim, start: Dim | None, end: Dim | None, step: int
) -> tuple[Dim, Dim]:
    """The first position and the length of a slice."""
    first = _bound(call, start or 0, size)
    return first, _steps(call, first, size if end is None else _bound(call, end, size), step)


def cut(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    if (start, count) == (0, x.shape[axis]):
        return x
    return x.apply("Slice", axis=axis, start=start, count=count, step=step if count else 1)


def _slice(
    call: AtenCall, x: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int
) -> Tensor:
    axis = axis_of(x, dim)
    return cut(x, axis, *_range(call, x.shape[axis], start, end, step), step)


def _select(call: AtenCall, x: Tensor, dim: int, index: Dim) -> Tensor:
    axis = axis_of(x, dim)
    return without_axes(cut(x, axis, _bound(call, index, x.shape[axis]), 1), (axis,))


def _slice_scatter(
    call: AtenCall, x: Tensor, part: Tensor, dim: int, start: Dim | None, end: Dim | None, step: int
) -> Tensor:
    axis = axis_of(x, dim)
    size = x.shape[axis]
    first, count = _range(call, size, start, end, step)
    if step == 1:
        after = cut(x, axis, first + count, size - first - count)
        return _cat(call, [cut(x, axis, 0, first), part, after], axis)
    place = {"start": first, "size": size, "step": step}
    covered = call.builder.constant(True, bool).expand((count,)).apply("Unslice", axis=0, **place)
    spread = call.tensor(part).apply("Unslice", axis=axis, **place)
    return along(covered, axis, x.rank).apply("Where", spread, x)


def _select_scatter(call: AtenCall, x: Tensor, part: Tensor, dim: int, index: Dim) -> Tensor:
    axis = axis_of(x, dim)
    start = _bound(call, index, x.shape[axis])
    return _slice_scatter(call, x, with_axis(part, axis), axis, start, start + 1, 1)


def _split_with_sizes(
    call: AtenCall, x: Tensor, sizes: Sequence[Dim], dim: int
) -> Sequence[Tensor]:
    return [x] if len(sizes) == 1 else x.apply("Split", axis=dim, sizes=sizes)


def _split(call: AtenCall, x: Tensor, each: Dim, dim: int) -> Sequence[Tensor]:
    whole_parts = len(call.node.meta["val"]) - 1
    sizes = [*[each] * whole_parts, x.shape[dim] - each * whole_parts]
    return _split_with_sizes(call, x, sizes, dim)


def _chunk(call: AtenCall, x: Tensor, chunks: int, dim: int) -> Sequence[Tensor]:
    size = x.shape[dim]
    even = size // chunks * chunks == size
    return _split(call, x, (size if even else size + chunks - 1) // chunks, dim)


def _unbind(call: AtenCall, x: Tensor, dim: int) -> Sequence[Tensor]:
    return [without_axes(part, (axis_of(x, dim),)) for part in _split(call, x, 1, dim)]


def _cat(call: AtenCall, parts: Sequence[Tensor], dim: int) -> Tensor:
    """PyTorch passes over an empty vector, whatever the rank of the other parts."""
    kept = [call.tensor(x) for x in parts if x.shape != (0,) and x.shape[dim] != 0]
    if len(kept) <= 1:
        return kept[0] if kept else call.tensor(parts[-1])
    return call.builder.apply("Concat", *kept, axis=dim)


def _stack(call: AtenCall, parts: Sequence[Tensor], dim: int) -> Tensor:
    axis = wrap_axis(dim, parts[0].rank + 1)
    return _cat(call, [with_axis(part, axis) for part in parts], axis)


def _diff(
    call: AtenCall, x: Tensor, order: int, dim: int, before: Tensor | None, after: Tensor | None
) -> Tensor:
    """transformers calls it for every batch without a mask, to find packed documents. PyTorch's
    decomposition would trace the whole model a second time."""
    axis = axis_of(x, dim)
    if order:
        x = _cat(call, [part for part in (before, x, after) if part is not None], axis)
    for _ in range(order):
        later = _slice(call, x, axis, 1, None, 1)
        earlier = cut(x, axis, 0, later.shape[axis])
        x = later.apply("Equal", earlier).apply("Not") if call.dtype == bool else later - earlier
    return x


def _flip(call: AtenCall, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = cut(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _roll(call: AtenCall, x: Tensor, shifts: Sequence[Dim], dims: Sequence[int]) -> Tensor:
    if not dims:
        return _roll(call, x.reshape((x.value.size,)), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if isinstance(shift, int) and isinstance(size, int):
            shift %= max(size, 1)
        require(call.builder.at_most(shift * shift, size * size), "it rolls more than once round.")
        first = size - shift if call.builder.at_most(0, shift) else -shift
        x = _cat(call, [cut(x, dim, first, size - first), cut(x, dim, 0, first)], dim)
    return x


def _triangle(relation: str) -> Callable[..., Tensor]:
    def convert(call: AtenCall, x: Tensor, diagonal: Dim) -> Tensor:
        rows, columns = map(call.positions, x.shape[-2:])
        rows = along(rows if diagonal == 0 else rows + diagonal, 0, 2)
        return columns.apply(relation, rows).apply("Where", x, 0)

    return convert


def _margin(call: AtenCall, x: Tensor, axis: int, start: Dim, width: Dim, mode: str) -> Tensor:
    """`width` elements from position `start` on, all of which lie outside the axis."""
    size = x.shape[axis]
    before = start != size
    if mode == "replicate":
        return cut(x, axis, 0 if before else size - 1, 1).expand(with_dim(x.shape, axis, width))
    if mode == "circular":
        return cut(x, axis, size - width if before else 0, width)
    return cut(x, axis, width if before else size - 2, width, -1)


def _pad(
    call: AtenCall, x: Tensor, widths: Sequence[Dim], mode: str = "constant", value: Any = None
) -> Tensor:
    """`widths` has a pair for each axis, from the last axis back. A negative width cuts."""
    if mode != "constant" and not all(call.builder.at_most(0, width) for width in widths):
        return NotImplemented  # the margin may then repeat elements that are cut off
    for index in range(len(widths) // 2):
        axis, pair = x.rank - 1 - index, widths[2 * index : 2 * index + 2]
        low, high = (width if call.builder.at_most(0, width) else 0 for width in pair)
        x = cut(x, axis, low - pair[0], x.shape[axis] + sum(pair) - low - high)
        before, after = (
            _full(call, with_dim(x.shape, axis, width), value or 0)
            if mode == "constant" or width == 0
            else _margin(call, x, axis, start, width, mode)
            for start, width in ((-low, low), (x.shape[axis], high))
        )
        x = _cat(call, [before, x, after], axis)
    return x


def _unfold(call: AtenCall, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    axis = axis_of(x, dim)
    starts = call.positions((x.shape[axis] - size) // step + 1) * step
    windows = x.apply("Gather", along(starts, 0, 2) + call.positions(size), axis=axis)
    return windows.transpose([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


def _diagonal(call: AtenCall, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = axis_of(x, first), axis_of(x, second)
    rows, columns = (x.shape[axis] for axis in axes)
    matrices = x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes])
    down, across = rows - max(-offset, 0), columns - max(offset, 0)
    count = down if call.builder.at_most(down, across) else across
    positions = call.positions(count) * (columns + 1) + max(-offset, 0) * columns + max(offset, 0)
    flat = matrices.reshape((*matrices.shape[:-2], rows * columns))
    return flat.apply("Gather", positions, axis=-1)


CONVERTERS: Converters = {
    **dict.fromkeys(
        ("_to_copy", "alias", "clone", "contiguous", "lift_fresh_copy", "to", "type_as"), _copy
    ),
    **dict.fromkeys(
        ("_unsafe_view", "reshape", "view.default"), lambda call, x, shape: x.reshape(shape)
    ),
    **_filling("empty", 0),
    **_filling("ones", 1),
    **_filling("zeros", 0),
    **{
        f"{name}_pad{rank}d": lambda call, x, widths, mode=mode: _pad(call, x, widths, mode)
        for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
        for rank in (1, 2, 3)
    },
    "arange": _arange,
    "cat": _cat,
    "chunk": _chunk,
    "constant_pad_nd": lambda call, x, widths, value: _pad(call, x, widths, value=value),
    "copy": lambda call, x, source, non_blocking: _full(call, x.shape, source),
    "detach": lambda call, x: call.builder.detached(x),
    "opgraph.overwritten": lambda call, old, new: old.apply("Overwritten", new),
    "diagonal": _diagonal,
    "diff": _diff,
    "expand": _expand,
    "expand_as": lambda call, x, like: x.expand(like.shape),
    "fill": lambda call, x, value: _full(call, x.shape, value),
    "flatten.using_ints": _flatten,
    "flip": _flip,
    "full": _full,
    "full_like": lambda call, like, value: _full(call, like.shape, value),
    "new_full": lambda call, like, shape, value: _full(call, shape, value),
    "pad": _pad,
    "permute": lambda call, x, order: x.transpose(order),
    "repeat": lambda call, x, counts: repeated(x, counts),
    "roll": _roll,
    "scalar_tensor": lambda call, value: call.tensor(value),
    "select.int": _select,
    "select_scatter": _select_scatter,
    "slice.Tensor": _slice,
    "slice_scatter": _slice_scatter,
    "split.Tensor": _split,
    "split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "stack": _stack,
    "sym_numel": lambda call, x: x.value.size,
    "sym_size.int": lambda call, x, dim: x.shape[dim],
    "t": _swap,
    "transpose.int": _swap,
    "tril": _triangle("LessOrEqual"),
    "triu": _triangle("GreaterOrEqual"),
    "unbind.int": _unbind,
    "unflatten.int": _unflatten,
    "unfold": _unfold,
    "unsqueeze": lambda call, x, dim: with_axis(x, wrap_axis(dim, x.rank + 1)),
}
