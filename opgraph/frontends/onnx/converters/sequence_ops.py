"""Converters for sequences of tensors, in which loops collect results. None outlives the import."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import OnnxNode, TensorList
from opgraph.frontends.onnx.functions import MOST_NODES
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require, wrap_axis
from opgraph.ops.views import with_axis, without_axes


def item(x: Tensor, axis: int, index: int) -> Tensor:
    return without_axes(x.apply("Slice", axis=axis, start=index, count=1), (axis,))


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The tensors side by side along a new axis."""
    axis = wrap_axis(axis, parts[0].rank + 1)
    spaced = [with_axis(x, axis) for x in parts]
    return spaced[0].apply("Concat", *spaced[1:], axis=axis)


def _items(call: OnnxNode) -> tuple[Tensor, ...]:
    sequence = call.inputs[0]
    if not isinstance(sequence, TensorList) or sequence.joined:
        raise ModelError("its first input is not a sequence of known length.")
    return sequence.items


def _position(call: OnnxNode, index: int, last: int) -> int:
    count, position = len(_items(call)), call.number(index, "position", last)
    fits = isinstance(position, int) and -count <= position <= last
    require(fits, f"position {position} is not in a sequence of {count} tensors.")
    return position + count if position < 0 else position


def _insert(call: OnnxNode) -> TensorList:
    items = _items(call)
    at = _position(call, 2, len(items))
    return TensorList((*items[:at], call[1], *items[at:]))


def _erase(call: OnnxNode) -> TensorList:
    items = _items(call)
    at = _position(call, 1, len(items) - 1)
    return TensorList(items[:at] + items[at + 1 :])


def _concat(call: OnnxNode) -> Tensor:
    sequence, axis, is_new = call.inputs[0], call.attr("axis"), call.attr("new_axis")
    if isinstance(sequence, TensorList) and sequence.joined and not axis and not is_new:
        return sequence.joined
    require(items := _items(call), "its sequence is empty.")
    return stacked(items, axis) if is_new else call.builder.apply("Concat", *items, axis=axis)


def _split(call: OnnxNode) -> TensorList:
    x, axis = call[0], wrap_axis(call.attr("axis", 0), call[0].rank)
    sizes, length = call.numbers(1, "split") or [1], x.shape[axis]
    if not call.optional(1) or not call[1].rank:
        if not (isinstance(length, int) and isinstance(sizes[0], int) and sizes[0] > 0):
            raise ModelError("the number of its parts must be fixed.")
        whole, rest = divmod(length, sizes[0])
        require(whole <= MOST_NODES, f"it makes {whole:,} parts; the limit is {MOST_NODES:,}.")
        sizes = sizes * whole + ([rest] if rest else [])
    parts = x.apply("Split", axis=axis, sizes=sizes) if len(sizes) > 1 else (x,)
    keeps = call.optional(1) or call.attr("keepdims", 1)
    return TensorList(tuple(part if keeps else without_axes(part, (axis,)) for part in parts))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda call: _items(call)[_position(call, 1, len(_items(call)) - 1)],
    "SequenceConstruct": lambda call: TensorList(tuple(call.operands)),
    "SequenceEmpty": lambda call: TensorList(),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call: call.builder.constant(len(_items(call)), "int64"),
    "SplitToSequence": _split,
}
