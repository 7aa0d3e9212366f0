"""Lets one emitted graph serve many values of the dynamic sizes.

While a graph is emitted, every number that depends on a dynamic size is a `Size`. It behaves like
an integer, but a `SizeTrace` records what is done with it:

    rows = batch * sequence     a step: multiply these two numbers
    if rows == 1: ...           a guard: this comparison was false
    range(sequence)             a guard: `sequence` was 17, since Python has read its value

For other sizes, `SizeTrace.replay` repeats the steps on plain integers, which takes microseconds.
A `Size` is not an `int`, so no code can learn anything about its value without leaving a guard. If
every guard holds, emitting again would therefore take the same path and give the same graph.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import fx

from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Expr, Opaque, Sizes, substitute

_Binary = Callable[[Any, Any], Any]


def _method(function: _Binary, *, reflected: bool = False, is_guard: bool = False) -> Any:
    def method(size: Size, other: object) -> Any:
        if isinstance(other, torch.Tensor):
            size.trace.read(size)
        elif not isinstance(other, Size | Real):
            return NotImplemented
        operands = (other, size) if reflected else (size, other)
        return (size.trace.decide if is_guard else size.trace.compute)(function, *operands)

    return method


class Size:
    """A number that depends on the dynamic sizes. `slot` is its place among a trace's numbers."""

    __slots__ = "slot", "trace"

    def __init__(self, trace: SizeTrace, slot: int) -> None:
        self.trace, self.slot = trace, slot

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, reflected=True)
    __pow__, __rpow__ = _method(operator.pow), _method(operator.pow, reflected=True)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _method(operator.floordiv, reflected=True)
    __truediv__ = _method(operator.truediv)
    __rtruediv__ = _method(operator.truediv, reflected=True)
    __eq__, __ne__ = _method(operator.eq, is_guard=True), _method(operator.ne, is_guard=True)
    __lt__, __le__ = _method(operator.lt, is_guard=True), _method(operator.le, is_guard=True)
    __gt__, __ge__ = _method(operator.gt, is_guard=True), _method(operator.ge, is_guard=True)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self.trace.compute(max, self, -self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.trace.read(self)

    def __int__(self) -> int:
        return int(self.trace.read(self))

    def __float__(self) -> float:
        return float(self.trace.read(self))

    def __hash__(self) -> int:
        return hash(self.trace.read(self))

    def __str__(self) -> str:
        return str(self.trace.read(self))

    def __repr__(self) -> str:
        return f"size{self.slot}"


class Shape(tuple):
    """A `torch.Size` that may hold a `Size`."""

    def numel(self) -> int:
        return prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


def has_sizes(item: Any) -> bool:
    """Whether there is a `Size` in these nested tuples, lists and dicts."""
    found: list[bool] = []
    fx.node.map_aggregate(item, lambda leaf: found.append(isinstance(leaf, Size)))
    return any(found)


def read_sizes(item: Any) -> Any:
    """The nested item with plain numbers only. The graph then serves only these."""
    return fx.node.map_aggregate(item, lambda x: x.trace.read(x) if isinstance(x, Size) else x)


def filled_in(item: Any, numbers: Sequence[Any]) -> Any:
    """The nested item with each `Size` replaced by its value in the result of a replay."""
    return fx.node.map_aggregate(item, lambda x: numbers[x.slot] if isinstance(x, Size) else x)


class _Step(NamedTuple):
    """`numbers[result] = function(numbers[left], numbers[right])`."""

    result: int
    function: _Binary
    left: int
    right: int
    is_guard: bool


class SizeTrace:
    """All arithmetic and all decisions on dynamic sizes that went into one graph."""

    def __init__(self, fixed: Sizes, dynamic: Sizes) -> None:
        """`fixed` has the rank's coordinates, and `dynamic` the sizes at which it is emitted."""
        self._fixed, self._dynamic = fixed, dynamic
        self._numbers: list[Any] = []
        self._symbols: dict[str, int] = {}
        self._steps: list[_Step] = []
        self._slots: dict[tuple, int] = {}
        """Of each plain number and each step's result, so that none is recorded twice."""
        self._bound: dict[tuple[Expr, tuple], Any] = {}
        self._read: set[int] = set()
        """The slots that a guard holds to one value."""
        self._is_closed = False

    def bind(self, item: Any, coordinates: Sizes | None = None) -> Any:
        """A shape, box or attribute with a number or a `Size` in place of each polynomial.

        `coordinates` are those of another rank, whose part is then given.
        """
        if isinstance(item, Expr):
            fixed = {**self._fixed, **coordinates} if coordinates else self._fixed
            key = item, tuple(fixed.values())
            if key not in self._bound:
                self._bound[key] = self._evaluate(substitute(item, fixed))
            return self._bound[key]
        if isinstance(item, Box):
            return Box(*self.bind((item.factors, item.starts, item.extents), coordinates))
        if isinstance(item, tuple):
            return tuple(self.bind(each, coordinates) for each in item)
        return item

    def compute(self, function: _Binary, left: Any, right: Any) -> Any:
        left, right = self._plain_if_read(left), self._plain_if_read(right)
        if not isinstance(left, Size) and not isinstance(right, Size):
            return function(left, right)
        if type(right) is int and (function, right) in ((operator.add, 0), (operator.mul, 1)):
            return left
        return Size(self, self._record(function, left, right, is_guard=False))

    def decide(self, comparison: _Binary, left: Any, right: Any) -> bool:
        left, right = self._plain_if_read(left), self._plain_if_read(right)
        if not isinstance(left, Size) and not isinstance(right, Size):
            return comparison(left, right)
        return self._numbers[self._record(comparison, left, right, is_guard=True)]

    def read(self, size: Size) -> Any:
        """The value of a size. The graph then serves only that value."""
        value = self._numbers[size.slot]
        self.decide(operator.eq, size, value)
        self._read.add(size.slot)
        return value

    def close(self) -> None:
        """The graph is complete, so nothing may depend on its sizes in a new way any more."""
        self._is_closed = True
        self._slots.clear()
        self._bound.clear()

    def replay(self, dynamic: Sizes) -> list[Any] | None:
        """The value of every `Size` at these dynamic sizes, by slot. None if a guard fails."""
        numbers = self._numbers.copy()
        for name, slot in self._symbols.items():
            numbers[slot] = dynamic[name]
        for result, function, left, right, is_guard in self._steps:
            value = function(numbers[left], numbers[right])
            if is_guard and value != numbers[result]:
                return None
            numbers[result] = value
        return numbers

    def _evaluate(self, dim: Dim) -> Any:
        if not isinstance(dim, Expr):
            return dim
        return sum(prod(map(self._atom, monomial)) * factor for monomial, factor in dim.terms)

    def _atom(self, atom: str | Opaque) -> Any:
        if isinstance(atom, Opaque):
            function: _Binary = min if atom.function == "min" else operator.floordiv
            return self.compute(function, self._evaluate(atom.left), self._evaluate(atom.right))
        if atom not in self._symbols:
            self._symbols[atom] = self._append(self._dynamic[atom])
        return Size(self, self._symbols[atom])

    def _plain_if_read(self, number: Any) -> Any:
        was_read = isinstance(number, Size) and number.slot in self._read
        return self._numbers[number.slot] if was_read else number

    def _record(self, function: _Binary, left: Any, right: Any, is_guard: bool) -> int:
        if self._is_closed:
            raise RuntimeError(
                "a function that runs in the step has kept a size from the time of emission. "
                "Pass the size as an argument of the call instead."
            )
        first, second = self._slot(left), self._slot(right)
        key = function, first, second
        if key not in self._slots:
            self._slots[key] = self._append(function(self._numbers[first], self._numbers[second]))
            self._steps.append(_Step(self._slots[key], function, first, second, is_guard))
        return self._slots[key]

    def _slot(self, number: Any) -> int:
        if isinstance(number, Size):
            return number.slot
        key = type(number), number
        if key not in self._slots:
            self._slots[key] = self._append(number)
        return self._slots[key]

    def _append(self, number: Any) -> int:
        self._numbers.append(number)
        return len(self._numbers) - 1
