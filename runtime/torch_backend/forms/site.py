"""What the form of an operator is given besides its operands.

A number in a shape or an attribute may be a `Size` that stands for many values (see `sizes.py`).
Compute with it, compare it and pass it to calls on operands like any integer. Reading its value, as
`int`, `range` or a format string does, is right too, but then each new value costs a new graph.
A function that runs in the step must get sizes as arguments, and not from its enclosing scope.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

Operand: TypeAlias = Any
"""A tensor, or an fx proxy that stands for one. A form's own operands have a `shape` and a
`dtype`. What the form computes from them has neither."""

Form: TypeAlias = Callable[..., Any]
"""`form(site, *operands, **attrs)` gives the node's outputs, or NotImplemented for a case that it
leaves to the operator's expansion or numpy kernel."""


class IndexCheck(NamedTuple):
    """Integers that must lie in `range(low, high)`."""

    values: Operand
    low: int
    high: int
    message: str
    """With `{}` for the value that is out of range, and `{high}` for the limit."""


@dataclass
class Site:
    """One node on one rank."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    """Of the outputs."""
    device: torch.device
    in_place: bool = True
    """False under `torch.compile`, which takes only purely functional collectives."""
    spare: Operand | None = None
    """An operand of the first output's type that nothing reads later. It may be overwritten."""
    checks: list[IndexCheck] = field(default_factory=list)
    precomputed: Callable[..., Operand] = operator.call
    """`precomputed(function, *arguments, **keywords)` makes a tensor from sizes alone. The function
    gets plain numbers, and runs before the step. Its result must not be overwritten."""
    seed: Operand | None = None
    """The step's seed, an integer, if the node's kernel may draw random numbers of its own."""
    is_backward: bool = False
    """Whether the node is one of the backward pass."""
    ranks_along: Callable[[Sequence[int]], Sequence[int]] = lambda axes: ()
    """The ranks of the world that differ from this one only along some axes of the mesh."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    @property
    def out(self) -> dict[str, Operand]:
        """The keyword with which an elementwise function writes over the spare operand."""
        return {} if self.spare is None else {"out": self.spare}

    def arange(self, size: int, dtype: torch.dtype = torch.int64) -> Operand:
        return self.precomputed(torch.arange, size, dtype=dtype, device=self.device)

    def check(self, values: Operand, low: int, high: int, message: str) -> None:
        """Report bad indices after the step. The form must survive them meanwhile, because a rank
        that stopped in the middle of a step would leave the others waiting in a collective."""
        self.checks.append(IndexCheck(values, low, high, message))


def in_step(function: Callable[..., Any], *arguments: Any) -> Operand:
    """Call a function when the graph runs, which is when its operands' strides are known."""
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    proxy = next((leaf for leaf in leaves if isinstance(leaf, fx.Proxy)), None)
    if proxy is None:
        return function(*arguments)
    return proxy.tracer.create_proxy("call_function", function, arguments, {})


def for_adding(site: Site, terms: Operand) -> Operand:
    """A GPU's scatters and scans round to their operand's dtype after every term, so that a long
    sum in 16 bits is far off. There, this widens the terms to float32."""
    is_narrow = site.dtype.is_floating_point and site.dtype.itemsize < 4
    return terms.float() if is_narrow and site.device.type != "cpu" else terms


def known(operand: Operand) -> torch.Tensor | None:
    """The operand's values, if they are known before the step."""
    return operand if isinstance(operand, torch.Tensor) else operand.constant
