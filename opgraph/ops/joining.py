"""Concat and Split.

When the parts are equal, the joined axis is the product of the part's number and the position in
the part, and the position can be split: this is how the heads of a fused q/k/v are.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from opgraph.ir.dims import Shape
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Operator, Sample, no_work
from opgraph.ops.rule import Labels, Rule, all_but
from opgraph.ops.shapes import as_shape, common_dtype, require, with_dim, wrap_axis


def _labels(rank: int, axis: int, sizes: Shape) -> tuple[Labels, Labels, dict[str, Any]]:
    """The labels of the joined tensor and of a part, and what a rule needs to know of them."""
    if len(set(sizes)) > 1 or 0 in sizes:
        return all_but(rank, [axis]), all_but(rank, [axis]), {}
    joined: list[Hashable] = [("part", axis) if a == axis else a for a in range(rank)]
    return joined, range(rank), {"sizes": {"part": len(sizes)}, "whole": ["part"]}


def _concat_type(*parts: Value, axis: int) -> Type:
    others = {with_dim(part.shape, axis, 0) for part in parts}
    require(len(others) == 1, f"the shapes may differ only on axis {axis}.")
    length = sum(part.shape[axis] for part in parts)
    return Type(common_dtype(parts), with_dim(parts[0].shape, axis, length))


def _concat_rule(*parts: Value, axis: int) -> Rule:
    joined, part, known = _labels(parts[0].rank, axis, tuple(x.shape[axis] for x in parts))
    return Rule([part] * len(parts), [joined], linear=[tuple(range(len(parts)))], **known)


def _split_form(x: Value, axis: int, sizes: Sequence[Any]) -> dict:
    return {"axis": wrap_axis(axis, x.rank), "sizes": as_shape(sizes)}


def _split_type(x: Value, axis: int, sizes: Shape) -> list[Type]:
    require(sum(sizes) == x.shape[axis], f"the parts {sizes} do not add up to axis {axis}.")
    return [Type(x.dtype, with_dim(x.shape, axis, size)) for size in sizes]


def _split_rule(x: Value, axis: int, sizes: Shape) -> Rule:
    joined, part, known = _labels(x.rank, axis, sizes)
    return Rule([joined], [part] * len(sizes), linear=[(0,)], **known)


def _split(x: np.ndarray, axis: int, sizes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return tuple(x[(slice(None),) * axis + (slice(*bound),)] for bound in bounds)


def _split_gradient(g: Any, y: Any, x: Tensor, axis: int, sizes: Shape) -> Tensor:
    if len(sizes) == 1:
        return g
    zero = x.builder.constant(0, x.dtype)
    parts = [zero.expand(out.shape) if of is None else of for of, out in zip(g, y, strict=True)]
    return x.builder.apply("Concat", *parts, axis=axis)


CONCAT = Operator(
    "Concat",
    _concat_type,
    _concat_rule,
    lambda *parts, out, axis: np.concatenate(parts, axis, out=out),
    normalize=lambda first, *others, axis=0: {"axis": wrap_axis(axis, first.rank)},
    gradient=lambda g, y, *parts, axis: g.apply(
        "Split", axis=axis, sizes=[part.shape[axis] for part in parts]
    ),
    copies=True,
    keeps_indices=True,
    gpu_kernel="rearrangement",
    samples=[Sample((5, 3), (5, 4), axis=1), Sample((5, 3), (5, 3), (5, 3))],
)
SPLIT = Operator(
    "Split",
    _split_type,
    _split_rule,
    view=_split,
    normalize=_split_form,
    localize=lambda attrs, inputs, outputs: {
        "sizes": tuple(box.shape[attrs["axis"]] for box in outputs)
    },
    gradient=_split_gradient,
    work=no_work,
    samples=[Sample((5, 7), axis=1, sizes=(3, 4)), Sample((15, 3), axis=0, sizes=(5, 5, 5))],
)
