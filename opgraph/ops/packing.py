"""The operators around a fused collective, which carries several tensors in one flat buffer."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from opgraph.ir.box import Box
from opgraph.ir.dims import Shape, concrete, product
from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Operator, Sample, no_work
from opgraph.ops.shapes import common_dtype, require

_WHOLE = Box(((3,), (2, 5)), (0, 0, 0), (3, 2, 5))
_PIECES = (Box(_WHOLE.factors, (0, 0, 0), (3, 2, 3)), Box(_WHOLE.factors, (0, 0, 3), (3, 2, 2)))


def _pack(*parts: np.ndarray, out: np.ndarray) -> None:
    start = 0
    for part in parts:
        out[start : start + part.size].reshape(part.shape)[...] = part
        start += part.size


def _unpack_type(x: Value, shapes: Sequence[Shape]) -> list[Type]:
    require(x.shape == (sum(map(product, shapes)),), "the shapes do not fill the buffer.")
    return [Type(x.dtype, shape) for shape in shapes]


def _unpack(x: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    return np.split(x, np.cumsum([prod(shape) for shape in shapes[:-1]], dtype=int))


def _split_type(x: Value, whole: Box, pieces: Sequence[Box]) -> list[Type]:
    require(x.shape == whole.shape, "the operand is not the whole box.")
    return [Type(x.dtype, piece.extents) for piece in pieces]


def _join_type(*parts: Value, whole: Box, pieces: Sequence[Box]) -> Type:
    fit = [part.shape for part in parts] == [piece.extents for piece in pieces]
    require(fit, "the operands are not the boxes of the pieces.")
    return Type(common_dtype(parts), whole.shape)


def _join(*parts: np.ndarray, out: np.ndarray, whole: Box, pieces: Sequence[Box]) -> None:
    factored = out.reshape(concrete(whole.extents, {}), copy=False)
    for part, piece in zip(parts, pieces, strict=True):
        ranges = zip(piece.starts, whole.starts, part.shape, strict=True)
        factored[tuple(slice(start - at, start - at + n) for start, at, n in ranges)] = part


PACK = Operator(
    "Pack",  # lays its operands end to end
    lambda *parts: Type(common_dtype(parts), (sum(part.size for part in parts),)),
    kernel=_pack,
    copies=True,
    samples=[Sample((5, 3), (), (0, 2), (7,))],
)
UNPACK = Operator(
    "Unpack",
    _unpack_type,
    view=_unpack,
    work=no_work,
    samples=[Sample((23,), shapes=((5, 3), (), (0, 2), (7,)))],
)
SPLIT_BY_RANK = Operator(
    "SplitByRank",  # a piece has its box's factored shape, in which it is a view even if strided
    _split_type,
    view=lambda x, whole, pieces: [piece.select(x, whole) for piece in pieces],
    work=no_work,
    samples=[Sample((3, 10), whole=_WHOLE, pieces=_PIECES)],
)
JOIN_RANKS = Operator(
    "JoinRanks",  # undoes SplitByRank
    _join_type,
    kernel=_join,
    copies=True,
    gpu_kernel="rearrangement",
    samples=[Sample((3, 2, 3), (3, 2, 2), whole=_WHOLE, pieces=_PIECES)],
)
