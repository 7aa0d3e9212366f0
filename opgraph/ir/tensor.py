"""A value in a graph that is being built, with arithmetic that adds nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from opgraph.ir.dims import Dim, Shape
from opgraph.ir.graph import Value

if TYPE_CHECKING:
    from opgraph.build.builder import Builder

Operand: TypeAlias = "Tensor | float | Dim"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value together with its builder. It holds no data: `a @ b` adds a MatMul node."""

    builder: Builder
    value: Value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return self.value.rank

    def apply(self, op: str, *others: Operand, **attrs: Any) -> Any:
        """Apply an operator with this tensor as its first input."""
        return self.builder.apply(op, self, *others, **attrs)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("Div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.builder.apply("Sub", other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.builder.apply("Div", other, self)

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.apply("MatMul", other)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        return self if tuple(shape) == self.shape else self.apply("Reshape", shape=shape)

    def transpose(self, perm: Sequence[int]) -> Tensor:
        return self.apply("Transpose", perm=perm)

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        """Broadcast to `shape`."""
        if tuple(shape) == self.shape:
            return self
        if self.value.size == 1:
            return self.reshape(()).apply("FillV2", shape=shape)
        return self.apply("Expand", shape=shape)

    def cast(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else self.apply("Cast", dtype=np.dtype(dtype).name)

    def sum(self, axes: Sequence[int] | None = None) -> Tensor:
        """The sum over `axes`, or over all. Like `mean` and `max`, it keeps them with size 1."""
        return self.apply("ReduceSum", axes=axes)

    def mean(self, axes: Sequence[int] | None = None) -> Tensor:
        return self.apply("ReduceMean", axes=axes)

    def max(self, axes: Sequence[int] | None = None) -> Tensor:
        return self.apply("ReduceMax", axes=axes)
