"""Dropout from a counter-based generator: the mask is a function of operands, not of a stream.

Each element has a 32-bit seed for its row and one for its column, both made by `Hash` from global
positions (see `Builder.dropout`). Shards, micro-batches and recomputed copies are given their part
of these operands like any other, so all of them draw the mask of the whole tensor.

The arithmetic is on unsigned 32-bit words that are stored as int32. The multipliers are below 2^31,
so a backend without unsigned integers gets the same bits from int64 products masked to 32 bits.
"""

from __future__ import annotations

import numpy as np

from opgraph.ir.graph import Value
from opgraph.ops.elementwise import elementwise
from opgraph.ops.record import Data, Sample
from opgraph.ops.shapes import require

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
"""With shifts of 16, 15 and 15 bits, a mixer of low bias from Wellons's hash prospector."""


def _scrambled(words: np.ndarray) -> np.ndarray:
    """Multiply, shift and multiply in place, after which the high bits depend on all others."""
    words *= np.uint32(MULTIPLIERS[0])
    words ^= words >> 15
    words *= np.uint32(MULTIPLIERS[1])
    return words


def _combined(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a ^ b).view(np.uint32)


def _hash(seed: np.ndarray, counter: np.ndarray, *, out: np.ndarray) -> None:
    words = _combined(seed, counter)
    words ^= words >> 16
    _scrambled(words)
    words ^= words >> 15
    out[...] = words.view(np.int32)


def threshold(ratio: float) -> int:
    """An element is dropped if its unsigned word is below this."""
    return round(ratio * 2**32)


def keep_scale(ratio: float) -> float:
    """The factor on the elements that are kept, which preserves the mean."""
    return 1 / (1 - ratio) if ratio < 1 else 0.0


def kept(rows: np.ndarray, columns: np.ndarray, ratio: float) -> np.ndarray:
    """The mask. The seeds are hashes already, so half of the mixer is enough."""
    return _scrambled(_combined(rows, columns)) >= threshold(ratio)


def _dropout(
    x: np.ndarray, rows: np.ndarray, columns: np.ndarray, *, out: np.ndarray, ratio: float
) -> None:
    np.multiply(x, kept(rows, columns, ratio), out=out)
    out *= keep_scale(ratio)


def _seed_dtype(*seeds: Value) -> np.dtype:
    require(all(seed.dtype == np.int32 for seed in seeds), "seeds must be int32.")
    return seeds[0].dtype


def _dropout_dtype(x: Value, rows: Value, columns: Value, ratio: float) -> np.dtype:
    require(x.is_float, "it needs a floating-point operand.")
    require(0 <= ratio <= 1, f"the ratio must be between 0 and 1, but it is {ratio}.")
    _seed_dtype(rows, columns)
    return x.dtype


def seeds(*shape: int) -> Data:
    return Data(shape, -(2**31), 2**31, "int32")


HASH = elementwise(
    "Hash",  # (seed, counter) -> a new seed
    _hash,
    [Sample(seeds(5, 1), seeds(7)), Sample(seeds(), seeds())],
    dtype=_seed_dtype,
    effort=4,
)
DROPOUT = elementwise(
    "Dropout",  # (x, row seeds, column seeds). The gradient draws the mask again: none is stored.
    _dropout,
    [Sample((3, 5, 7), seeds(3, 5, 1), seeds(7), ratio=0.3)],
    dtype=_dropout_dtype,
    linear=[(0,)],
    effort=4,
    gradient=lambda g, y, x, rows, columns, ratio: g.apply("Dropout", rows, columns, ratio=ratio),
)
