"""Factor rules: how an operator's work may be cut, as einsum-like data.

Each dimension of each operand is labelled with a *factor*. MatMul is `mk,kn->mn`. Splitting a
factor splits every dimension that carries it, and leaves a pending reduction on each output that
does not.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from opgraph.ir.dims import Dim, Shape
from opgraph.ir.graph import Value

Reduction: TypeAlias = Literal["sum", "max", "min"]
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Labels: TypeAlias = Sequence[Hashable]
"""One entry per dimension: a label, None for a dimension that stays whole, or a tuple of labels,
outermost first, for a dimension that is their product."""


@dataclass(frozen=True)
class Rule:
    """The factor of each dimension of an operator's inputs and outputs."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    sizes: Mapping[Hashable, Dim] = field(default_factory=dict)
    """The sizes of the factors that are never a whole dimension."""
    order: Labels = ()
    """The order of the device matrix's axes, if it is not that of first appearance."""
    whole: Collection[Hashable] = ()
    """Factors that cannot be split."""
    contiguous: Collection[Hashable] = ()
    """Factors of which a shard must be one range, because the kernel is told where it starts."""
    sliding: Collection[Hashable] = ()
    """Factors along which a window slides. Their dimensions may differ in size, and each is cut
    into as many ranges. The operator's `Sliding` says which further rows a shard then needs."""
    reduction: Reduction = "sum"
    linear: Sequence[tuple[int, ...]] = ()
    """Sets of inputs through which a pending sum may pass: all of one set pending, no other.
    The other float inputs must also be bounded: see strategy/layouts/pending.py."""
    experts: int | None = None
    """The operand or, counting on, the result whose first dimension is experts. The mesh axes that
    split the tokens, in the first operand's first dimension, may split the experts as well."""
    takes_shape: bool = False
    """The output's shape counts as the first operand, so a strategy starts with its splits."""
    strict: bool = False
    """Only MindSpore's strict policy applies, and dynamic dimensions stay whole."""


def broadcast_labels(shape: Shape, target: Shape) -> list[int | None]:
    """Label `shape` with the axes of `target`, to which it is broadcast."""
    lead = len(target) - len(shape)
    return [axis if dim == target[axis] else None for axis, dim in enumerate(shape, lead)]


def all_but(rank: int, axes: Collection[int]) -> list[int | None]:
    """Label each axis with its number, except `axes`, which stay whole."""
    return [None if axis in axes else axis for axis in range(rank)]


def axis_rule(x: Value, axis: int, linear: Sequence[tuple[int, ...]] = (), **attrs: Any) -> Rule:
    labels = all_but(x.rank, [axis])
    return Rule([labels], [labels], linear=linear)
