"""Cuts attention's scores into blocks that fit the cache, and leaves out those that are hidden.

A *tile* is a run of queries in some heads and rows of the batch. A *block* is a tile's scores for a
run of keys. The kernels and the cost estimate both go by `Band`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opgraph.ops.buffers import temporaries
from opgraph.ops.dropout import kept

BLOCK = 1 << 17
"""The most scores in a block."""
_TILE_ROWS = 256
"""Queries in a tile, counting each head that shares its keys. Fewer make the products slower, and
more waste work where the diagonal crosses a block."""


class Band(NamedTuple):
    """Which keys a query sees because of its position. The fields are Attention's attributes."""

    causal: bool
    window: int
    offset: int
    stripes: int
    stride: int

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> Band:
        return cls(*(attrs[name] for name in cls._fields))

    @classmethod
    def busiest(cls, attrs: Mapping[str, Any], queries: int, keys: int) -> Band:
        """That of the shard with the most work, which under a causal mask has the last queries."""
        causal, stripes = attrs["causal"], attrs["stripes"]
        offset = max(keys - queries, 0) // stripes if causal else 0
        return cls(causal, attrs["window"], offset, stripes, max(keys, queries) // stripes)

    def end(self, queries: int) -> int:
        """The position after that of the last of these queries."""
        return self.offset + (self.stripes - 1) * self.stride + queries // self.stripes

    def among(self, queries: int) -> Band:
        """Without a window that even the last of these queries does not reach past."""
        return self._replace(window=0) if self.window and self.end(queries) <= self.window else self

    def runs(self, queries: int, longest: int) -> Iterator[tuple[slice, int]]:
        """Runs of queries at consecutive positions, each with the position of its first."""
        length = queries // self.stripes
        for stripe, part in product(range(self.stripes), _cut(range(length), longest)):
            rows = slice(stripe * length + part.start, stripe * length + part.stop)
            yield rows, self.offset + stripe * self.stride + part.start

    def reach(self, position: int, count: int, keys: int) -> range:
        """The keys that at least one of `count` queries from `position` on can see."""
        start = max(position - self.window + 1, 0) if self.window else 0
        return range(start, min(position + count, keys) if self.causal else keys)

    def pairs(self, queries: int, keys: int, group: int) -> int:
        """How many scores the kernels compute for one head."""
        longest = tile_queries(queries, group, self)
        sizes = ((rows.stop - rows.start, at) for rows, at in self.runs(queries, longest))
        return sum(count * len(self.reach(at, count, keys)) for count, at in sizes)


def tile_queries(queries: int, group: int, band: Band) -> int:
    longest = max(_TILE_ROWS // group, 16)
    return min(longest, max(queries // 8, 32)) if band.causal or band.window else longest


def _cut(whole: range, longest: int) -> list[slice]:
    """Near-equal parts, as few as possible."""
    parts = -(-len(whole) // longest)
    edges = (whole.start + len(whole) * part // max(parts, 1) for part in range(parts + 1))
    return [slice(start, stop) for start, stop in pairwise(edges)]


@lru_cache(maxsize=64)
def _triangle(rows: int, columns: int, diagonal: int, above: bool, dtype: np.dtype) -> np.ndarray:
    """Minus infinity where `column - row > diagonal` is `above`, and zero elsewhere. The result is
    a view of one vector."""
    hidden = (np.arange(1 - rows, columns) > diagonal) == above
    return sliding_window_view(np.where(hidden, -np.inf, 0).astype(dtype), columns)[::-1]


class Tile(NamedTuple):
    batch: slice
    heads: slice
    """Of the key and value heads."""
    rows: slice
    position: int
    """That of the first query."""

    def queries(self, array: np.ndarray) -> np.ndarray:
        """The tile's part of an array that is shaped, or broadcasts, like the grouped queries."""
        index = self.batch, self.heads, slice(None), self.rows
        sizes = zip(index, array.shape, strict=False)
        return array[tuple(slice(None) if size == 1 else cut for cut, size in sizes)]

    def block(self, array: np.ndarray, keys: slice) -> np.ndarray:
        """Likewise, for an array that broadcasts to the grouped scores."""
        part = self.queries(array)
        return part if part.shape[-1] == 1 else part[..., keys]

    def keys(self, array: np.ndarray, keys: slice) -> np.ndarray:
        """The part of an array that is shaped like the keys or the values."""
        return array[self.batch, self.heads, keys]


def stacked(array: np.ndarray) -> np.ndarray:
    """A dense grouped array with the heads of a group as one matrix, for one larger product."""
    batch, heads, group, rows, columns = array.shape
    return array.reshape(batch, heads, group * rows, columns)


class Scores:
    """The scores of one call of a kernel, made a block at a time.

    Arrays are *grouped*: [batch, key heads, query heads per key head, queries, anything].
    """

    def __init__(
        self,
        q: np.ndarray,
        k: np.ndarray,
        extras: Mapping[str, np.ndarray],
        attrs: Mapping[str, Any],
    ) -> None:
        self._k, self._band = k, Band.of(attrs)
        self._group = q.shape[1] // k.shape[1]
        self._q = self.grouped(q)
        self.scale, self.dropout = attrs["scale"], attrs["dropout"]
        self.fill, self.masking = attrs["fill"], attrs["masking"]
        self._padding, self._column_seeds = extras.get("padding"), extras.get("column_seeds")
        self._bias, self._mask, self._row_seeds = (
            self.grouped(extras[name]) if name in extras else None
            for name in ("bias", "mask", "row_seeds")
        )
        self._tile_queries = min(tile_queries(q.shape[2], self._group, self._band), q.shape[2])
        rows = self._tile_queries * self._group
        self._block_keys = max(min(BLOCK // rows, k.shape[2]), 1)
        self._tile_heads = max(BLOCK // (rows * self._block_keys), 1)
        self._buffers = temporaries(np.broadcast_to(q.dtype.type(0), max(BLOCK, rows)), 2)

    def grouped(self, array: np.ndarray) -> np.ndarray:
        heads = (1, 1) if array.shape[1] == 1 else (self._k.shape[1], self._group)
        return array.reshape(len(array), *heads, *array.shape[2:], copy=False)

    def tiles(self) -> Iterator[Tile]:
        batch, heads, _, queries, _ = self._q.shape
        for rows, group, run in product(
            _cut(range(batch), max(self._tile_heads // heads, 1)),
            _cut(range(heads), self._tile_heads),
            self._band.runs(queries, self._tile_queries),
        ):
            yield Tile(rows, group, *run)

    def scaled_queries(self, tile: Tile) -> np.ndarray:
        return np.multiply(tile.queries(self._q), self.scale, order="C")

    def key_runs(self, tile: Tile, everything: bool) -> list[slice]:
        """The keys of the tile's blocks: all, or only those that its queries may see."""
        keys = range(self._k.shape[2])
        if not everything:
            keys = self._band.reach(tile.position, tile.rows.stop - tile.rows.start, len(keys))
            if self._padding is not None and keys:
                real = np.flatnonzero(self._padding[tile.batch, keys.start : keys.stop].any(0))
                keys = keys[real[0] : real[-1] + 1] if real.size else range(0)
        return _cut(keys, self._block_keys)

    def product(self, left: np.ndarray, right: np.ndarray, buffer: int) -> np.ndarray:
        """Grouped `left` times transposed `right`, in one of the two buffers."""
        shape = (*left.shape[:-1], right.shape[-2])
        block = self._buffers[buffer][: math.prod(shape)].reshape(shape)
        np.matmul(stacked(left), right.mT, out=stacked(block))
        return block

    def block(self, tile: Tile, q: np.ndarray, keys: slice, filled: bool) -> np.ndarray:
        """The scores in buffer 0. Hidden ones are minus infinity, or if `filled`, have the fill."""
        scores = self.product(q, tile.keys(self._k, keys), 0)
        hidden = self.hidden(tile, keys) if filled else None
        if hidden is not None and self.masking == "replace-product":
            np.copyto(scores, self.fill, where=hidden)
        if self._bias is not None:
            scores += tile.block(self._bias, keys)
        if hidden is None:
            self._hide(scores, tile, keys)
        elif self.masking == "add":
            scores += np.where(hidden, scores.dtype.type(self.fill), 0)
        elif self.masking == "replace":
            np.copyto(scores, self.fill, where=hidden)
        return scores

    def hidden(self, tile: Tile, keys: slice) -> np.ndarray:
        """Which of a block's scores are hidden."""
        shape = (1, 1, 1, tile.rows.stop - tile.rows.start, keys.stop - keys.start)
        outside = np.zeros(shape, self._q.dtype)
        self._hide_outside_band(outside, tile, keys)
        hidden = outside < 0
        for visible in self._masks(tile, keys):
            hidden = hidden | ~visible
        return hidden

    def kept(self, tile: Tile, keys: slice) -> np.ndarray:
        """Which of a block's weights dropout keeps."""
        assert self._row_seeds is not None and self._column_seeds is not None
        return kept(tile.queries(self._row_seeds), self._column_seeds[keys], self.dropout)

    def _masks(self, tile: Tile, keys: slice) -> Iterator[np.ndarray]:
        if self._padding is not None:
            yield self._padding[tile.batch, None, None, None, keys]
        if self._mask is not None:
            yield tile.block(self._mask, keys)

    def _hide(self, scores: np.ndarray, tile: Tile, keys: slice) -> None:
        self._hide_outside_band(scores, tile, keys)
        for visible in self._masks(tile, keys):
            if not visible.all():
                scores += np.where(visible, 0, scores.dtype.type(-np.inf))

    def _hide_outside_band(self, scores: np.ndarray, tile: Tile, keys: slice) -> None:
        """Only the columns that an edge of the band crosses are touched."""
        rows, columns = scores.shape[-2:]
        last = tile.position - keys.start  # the last column that the first row sees
        start = max(last, 0)
        if self._band.causal and start < columns and last + 1 < columns:
            edge = _triangle(rows, columns - start, last - start, True, scores.dtype)
            scores[..., start:] += edge
        before = last - self._band.window  # the last column that the first row has left behind
        if self._band.window and (stop := min(before + rows, columns)) > 0:
            scores[..., :stop] += _triangle(rows, stop, before, False, scores.dtype)
