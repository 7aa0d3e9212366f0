"""Follows arithmetic on positions, so that a comparison of them is known to be a band."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opgraph.build.rewrite import Rewriter
from opgraph.ir.dims import Dim, Expr, Shape, never_negative
from opgraph.ir.graph import Node, Value
from passes.graph.attention.conditions import ALWAYS, Condition
from passes.graph.attention.views import VIEWS

_COMPARISONS = {"Less": (0, 1), "LessOrEqual": (0, 0), "Greater": (1, 1), "GreaterOrEqual": (1, 0)}
"""Which operand is the smaller, and by how much at least."""
_EXACT = 1 << 24
"""Whole numbers below this are exact in every type that is followed."""


class Linear(NamedTuple):
    """Whole numbers: `start`, plus each index times the slope of its axis. Axes count from the
    end, as broadcasting does, and one of size 1 has no slope."""

    start: Dim
    slopes: dict[int, int]

    def plus(self, other: Linear, times: int = 1) -> Linear:
        axes = self.slopes | other.slopes
        slopes = {a: self.slopes.get(a, 0) + times * other.slopes.get(a, 0) for a in axes}
        return Linear(self.start + times * other.start, {a: s for a, s in slopes.items() if s})

    def not_negative(self, shape: Shape) -> Condition | None:
        """Where the numbers are at least 0."""
        lowest = self.start + sum(min(s, 0) * (shape[a] - 1) for a, s in self.slopes.items())
        if self.slopes == {-2: 1, -1: -1}:
            return Condition(highest=self.start)
        if self.slopes == {-2: -1, -1: 1}:
            return Condition(lowest=-self.start)
        return ALWAYS if never_negative(lowest) else None


_ZERO = Linear(0, {})


def _whole(number: object) -> Dim | None:
    if not isinstance(number, int | float):
        return number if isinstance(number, Expr) else None
    return int(number) if abs(number) < _EXACT and number == int(number) else None


def _varying_axes(shape: Shape) -> list[int]:
    return [axis for axis in range(-len(shape), 0) if shape[axis] != 1]


class Positions:
    """Works out which values of a graph are linear functions of their elements' positions."""

    def __init__(self, b: Rewriter, known: Callable[[Value], np.ndarray | None]) -> None:
        """`known` gives the elements of a value that is the same at every step."""
        self._b, self._known = b, known
        self._found: dict[Value, Linear | None] = {}

    def constant(self, value: Value) -> int | None:
        """What every element is, as the difference of neighbouring positions is 1."""
        found = self._linear(value)
        return found.start if found and not found.slopes and isinstance(found.start, int) else None

    def compared(self, node: Node) -> Condition | None:
        """Where a comparison is true, if that is a band or everywhere."""
        if node.op.name not in _COMPARISONS:
            return None
        side, margin = _COMPARISONS[node.op.name]
        smaller, larger = node.inputs[side], self._linear(node.inputs[1 - side])
        magnitude = self._b.producer(smaller, "Abs")
        inner = self._linear(magnitude.inputs[0] if magnitude else smaller)
        if not inner or not larger:
            return None
        found: Condition | None = ALWAYS
        for sign in (-1, 1) if magnitude else (-1,):
            gap = larger.plus(inner, sign).plus(Linear(-margin, {}))
            part = gap.not_negative(node.outputs[0].shape)
            found = found and part and found.both(part)
        return found

    def _linear(self, value: Value) -> Linear | None:
        if value not in self._found:
            exact = value.dtype.kind in "if" and value.dtype.itemsize >= 4
            node = self._b.producer(value)
            found = ((node and self._of_node(node)) or self._of_vector(value)) if exact else None
            if found:
                axes = _varying_axes(value.shape)
                found = Linear(found.start, {a: s for a, s in found.slopes.items() if a in axes})
            self._found[value] = found
        return self._found[value]

    def _of_vector(self, value: Value) -> Linear | None:
        """Importers turn short ranges into constants, and models keep them in tables."""
        axes = _varying_axes(value.shape)
        array = self._known(value) if len(axes) < 2 else None
        if array is None or not array.size:
            return None
        steps = np.diff(array.ravel())
        start, slope = _whole(array.flat[0].item()), _whole(steps[0].item() if axes else 0)
        if start is None or not isinstance(slope, int) or (steps != slope).any():
            return None
        return Linear(start, dict.fromkeys(axes, slope) if slope else {})

    def _of_node(self, node: Node) -> Linear | None:
        name, attrs = node.op.name, node.attrs
        if name == "Range":
            start, step = _whole(attrs["start"]), _whole(attrs["step"])
            if start is None or not isinstance(step, int):
                return None
            return Linear(start + attrs["first"] * step, {-1: step})
        if name == "Constant" and node.outputs[0].size == 1:
            start = _whole(attrs["values"][0])
            return None if start is None else Linear(start, {})
        if name == "Concat":
            return self._joined(node)
        if name not in ("Add", "Cast", "Neg", "Sub", *VIEWS):
            return None
        source, target = node.inputs[0].shape, node.outputs[0].shape
        match name, *map(self._linear, node.inputs):
            case "Cast" | "Expand" | "FillV2", Linear() as x:
                return x
            case "Neg", Linear() as x:
                return _ZERO.plus(x, -1)
            case "Add" | "Sub", Linear() as x, Linear() as y:
                return x.plus(y, 1 if name == "Add" else -1)
            case "Slice", Linear() as x:
                axis = attrs["axis"] - len(source)
                slope = x.slopes.get(axis, 0)
                return x.plus(Linear(attrs["start"], {axis: attrs["step"] - 1}), slope)
            case "Transpose", Linear() as x:
                rank, perm = len(source), attrs["perm"]
                return Linear(
                    x.start, {perm.index(a + rank) - rank: s for a, s in x.slopes.items()}
                )
            case "Reshape", Linear() as x:
                before, after = _varying_axes(source), _varying_axes(target)
                if [source[a] for a in before] == [target[a] for a in after]:
                    moved = dict(zip(before, after, strict=True))
                    return Linear(x.start, {moved[a]: s for a, s in x.slopes.items()})
        return None

    def _joined(self, node: Node) -> Linear | None:
        """Parts that continue one another, as when a position is put in front of a range."""
        axis = node.attrs["axis"] - node.outputs[0].rank
        parts = [part for value in node.inputs if (part := self._linear(value))]
        if len(parts) < len(node.inputs):
            return None
        slope = next((part.slopes[axis] for part in parts if axis in part.slopes), 0)
        whole = Linear(parts[0].start, parts[0].slopes | {axis: slope})
        before: Dim = 0
        for part, value in zip(parts, node.inputs, strict=True):
            gap = whole.plus(part, -1)
            ignored = {axis} if value.shape[axis] == 1 else set()
            if gap.start + slope * before != 0 or gap.slopes.keys() - ignored:
                return None
            before += value.shape[axis]
        return whole.plus(_ZERO)
