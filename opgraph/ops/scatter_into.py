"""ScatterInto: a copy of a tensor, with updates written or combined at positions along one axis.

Additions need no operator of their own: they are a ScatterElementsAdd and an Add.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph.ir.dims import Dim
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.indexing import (
    axis_bound,
    element_index,
    element_labels,
    index_form,
    local_offset,
    local_positions,
)
from opgraph.ops.record import Data, Operator, Sample, indices, streaming
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import common_dtype, require

_UFUNCS = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _form(x: Value, index: Value, updates: Value, reduction: str = "none", **attrs: Any) -> dict:
    require(reduction in ("none", *_UFUNCS), f"it has no reduction '{reduction}'.")
    return {**index_form(x, index, **attrs), "reduction": reduction}


def _infer(x: Value, index: Value, updates: Value, **attrs: Any) -> Type:
    require(x.rank == index.rank, "data and indices need the same rank.")
    require(index.shape == updates.shape, "indices and updates need the same shape.")
    return Type(common_dtype((x, updates)), x.shape)


def _rule(x: Value, index: Value, updates: Value, axis: int, **attrs: Any) -> Rule:
    """A shard of the indexed axis is given all updates, and takes those that are its own."""
    table, own, _ = element_labels(x.shape, index, axis)
    return Rule([table, own, own], [table], whole=["index"], contiguous=[axis])


def _kernel(
    x: np.ndarray,
    index: np.ndarray,
    updates: np.ndarray,
    *,
    out: np.ndarray,
    axis: int,
    size: int,
    offset: int,
    reduction: str,
) -> None:
    local, is_local = local_positions(index, size, offset, x.shape[axis])
    where = element_index(local, is_local, axis)
    out[...] = x
    if reduction == "none":
        out[where] = updates[is_local]
    else:
        _UFUNCS[reduction].at(out, where, updates[is_local])


def _gradient(
    g: Tensor, y: Tensor, x: Tensor, index: Tensor, updates: Tensor, reduction: str, **where: Dim
) -> tuple[Tensor, None, Tensor]:
    def read(table: Tensor) -> Tensor:
        return table.apply("GatherElements", index, **where)

    def count(flags: Tensor) -> Tensor:
        return flags.apply("ScatterElementsAdd", index, shape=x.shape, **where)

    def into(table: Tensor, values: Tensor) -> Tensor:
        return table.apply("ScatterInto", index, values, reduction=reduction, **where)

    if reduction == "none":
        return into(g, x.builder.constant(0, g.dtype).expand(index.shape)), None, read(g)
    if reduction == "mul":  # A factor's slope is the product of the others, even if it is zero.
        is_zero = updates.apply("Equal", 0)
        factors, zeros = is_zero.apply("Where", 1, updates), is_zero.cast(g.dtype)
        no_other_zero = read(count(zeros)).apply("Equal", zeros)
        slope = no_other_zero.apply("Where", read(g * into(x, factors)) / factors, 0)
        return into(g, updates), None, slope
    kept, won = (a.apply("Equal", b).cast(g.dtype) for a, b in ((x, y), (updates, read(y))))
    share = g / (kept + count(won))  # Ties share the gradient, as in PyTorch.
    return kept * share, None, won * read(share)


SCATTER_INTO = Operator(
    "ScatterInto",  # Without a reduction, the last of several updates to one place stays.
    _infer,
    _rule,
    _kernel,
    normalize=_form,
    localize=local_offset,
    gradient=_gradient,
    work=streaming(6),
    index_bounds=axis_bound,
    samples=[
        Sample((5, 7), indices(5, 1, below=7), (5, 1), axis=1),
        Sample((5, 7), indices(6, 3, below=5), (6, 3), axis=0, reduction="max"),
        Sample((5, 4), indices(5, 6, below=4), Data((5, 6), 0.5, 2), axis=1, reduction="mul"),
    ],
)
