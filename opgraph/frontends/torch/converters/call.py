"""One call of an ATen operator, as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import fx

from opgraph.frontends.torch.builder import TorchBuilder
from opgraph.frontends.torch.tensors import compute_dtype
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Operand, Tensor
from opgraph.ops.shapes import wrap_axis

Converters: TypeAlias = dict[str, Callable[..., Any]]
"""By operator (`add`) or by one overload of it (`max.dim`). A converter is given the `AtenCall`,
then the operator's arguments in the order of its schema, with defaults filled in."""

_PLACEMENT = {"device", "dtype", "generator", "layout", "memory_format", "names", "pin_memory"}
"""Keyword arguments that converters are spared. `AtenCall.dtype` has the result's dtype."""


@dataclass(frozen=True)
class AtenCall:
    """The builder to add nodes to, and what PyTorch inferred about the call's result."""

    builder: TorchBuilder
    node: fx.Node

    @property
    def dtype(self) -> np.dtype:
        """Of the result, or of the first of several."""
        result = self.node.meta["val"]
        return compute_dtype((result[0] if isinstance(result, tuple | list) else result).dtype)

    @property
    def compared_dtype(self) -> np.dtype:
        """The dtype to which PyTorch promotes the first two arguments."""
        values: list[Any] = [
            a.meta["val"] if isinstance(a, fx.Node) else a for a in self.node.args[:2]
        ]
        numbers: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0}
        return compute_dtype(torch.result_type(*(numbers.get(type(v), v) for v in values)))

    def tensor(self, operand: Operand, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor or a number as a tensor of `dtype`, which defaults to the result's."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(operand, Tensor):
            return operand.cast(dtype)
        return self.builder.constant(operand, dtype)

    def index(self, index: Tensor, size: Dim) -> Tensor:
        """Indices that fail the step unless they lie from 0 up to `size`."""
        return index.apply("CheckedIndex", size=size)

    def positions(self, count: Dim) -> Tensor:
        """The integers from 0 up to `count`."""
        return self.builder.apply("Range", shape=(count,))


def in_schema_order(op: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword-only arguments, with defaults filled in."""
    positional, named = [], {}
    for index, argument in enumerate(op._schema.arguments):
        default = kwargs.get(argument.name, argument.default_value)
        value = args[index] if index < len(args) else default
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _PLACEMENT:
            named[argument.name] = value
    return positional, named


def axis_of(x: Tensor, dim: int) -> int:
    """PyTorch lets 0 and -1 name the axis of a scalar."""
    return wrap_axis(dim, max(x.rank, 1))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape((vector.value.size, *[1] * (rank - 1 - axis)))


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """The tensor with one axis in another place."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else x.transpose(order)
