"""The numpy kernels of Attention and its gradient. They hold two blocks of scores at a time.

A tile is computed in the cheapest of three ways that is exact for it:

1. Exponentials of the scores as they are, if no row's sum comes close to overflowing or vanishing.
2. With a running maximum subtracted, as a softmax in blocks usually is.
3. Likewise, but over all keys, with the hidden scores filled as the attributes say. This is for
   *faint* rows, whose visible scores are missing or so low that a finite fill competes with them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opgraph.ops.attention_blocks import Scores, Tile, stacked
from opgraph.ops.buffers import filled
from opgraph.ops.dropout import keep_scale

LARGEST_FILL = -1e4
"""A hidden score counts for nothing beside a visible one only if the fill is at most this."""
_FAINT = -1e3
"""A row is faint if its logsumexp is below this. So large a number has also lost the digits from
which the gradient could recover the weights."""
_SAFE = 30.0
"""No maximum need be subtracted while the magnitude of each row's logsumexp is below this."""


class _Sums(NamedTuple):
    """Per query, sums over the keys of `exp(score - peak)`: alone, and times the values."""

    peak: np.ndarray
    total: np.ndarray
    mixed: np.ndarray

    def logsumexp(self) -> np.ndarray:
        return np.log(self.total) + self.peak

    def normalizer(self) -> np.ndarray:
        return np.where(self.total == 0, 0, 1 / self.total)


def _sweep(
    scores: Scores, tile: Tile, q: np.ndarray, v: np.ndarray, *, shifted: bool, everything: bool
) -> _Sums:
    total = np.zeros((*q.shape[:-1], 1), q.dtype)
    mixed = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    peak = np.full_like(total, np.finfo(q.dtype).min if shifted else 0)
    for keys in scores.key_runs(tile, everything):
        block = scores.block(tile, q, keys, everything)
        if shifted:
            before, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
            block -= peak
            decay = np.exp(before - peak)
            total *= decay
            mixed *= decay
        np.exp(block, out=block)
        width = block.shape[-1]
        total += (block.reshape(-1, width) @ filled(width, block.dtype, 1)).reshape(total.shape)
        if scores.dropout:
            block *= scores.kept(tile, keys)
        mixed += (stacked(block) @ tile.keys(v, keys)).reshape(mixed.shape)
    return _Sums(peak, total, mixed)


@np.errstate(all="ignore")
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *extras: np.ndarray,
    out: Sequence[np.ndarray],
    operands: Sequence[str],
    **attrs: Any,
) -> None:
    scores = Scores(q, k, dict(zip(operands, extras, strict=True)), attrs)
    result, logsumexp = scores.grouped(out[0]), scores.grouped(out[1][..., None])
    has_fill, shifted = scores.fill > -np.inf, False
    for tile in scores.tiles():
        queries = scores.scaled_queries(tile)
        sums = _sweep(scores, tile, queries, v, shifted=shifted, everything=False)
        found = sums.logsumexp()
        low, high = found.min(), found.max()
        faint = has_fill and low < _FAINT
        if faint or not (shifted or -_SAFE < low <= high < _SAFE):
            shifted |= not high < _SAFE  # large scores tend to be in the next tile too
            sums = _sweep(scores, tile, queries, v, shifted=True, everything=faint)
            found = sums.logsumexp()
        tile.queries(logsumexp)[...] = found
        factor = sums.normalizer() * keep_scale(scores.dropout)
        np.multiply(sums.mixed, factor, out=tile.queries(result))


def _weights(
    scores: Scores, tile: Tile, q: np.ndarray, v: np.ndarray, logsumexp: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | float, bool]:
    """A shift and a factor such that the softmax is `exp(score - shift) * factor`, and whether
    the hidden keys count."""
    if np.abs(logsumexp).max() < _SAFE:
        return None, np.exp(-logsumexp), False
    has_fill = scores.fill > -np.inf
    known = logsumexp if has_fill else np.where(logsumexp == -np.inf, 0, logsumexp)
    if not known.min() < _FAINT:
        return known, 1.0, False
    sums = _sweep(scores, tile, q, v[..., :0], shifted=True, everything=has_fill)
    return sums.peak, sums.normalizer(), has_fill


def _add_summed(target: np.ndarray, block: np.ndarray) -> None:
    axes = tuple(axis for axis, size in enumerate(target.shape) if size != block.shape[axis])
    target += block.sum(axes, keepdims=True) if axes else block


@np.errstate(all="ignore")
def attention_gradient(
    g: np.ndarray,
    y: np.ndarray,
    logsumexp: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *extras: np.ndarray,
    out: Sequence[np.ndarray],
    operands: Sequence[str],
    bias_gradient: bool,
    **attrs: Any,
) -> None:
    """With weights `p`, the scores' gradient is `p * (g @ v.T - sum(g * y))`. Each row's factor of
    `p` is applied to `g`, which is much smaller."""
    for array in out[1:]:
        array.fill(0)
    if not g.size:
        return
    scores = Scores(q, k, dict(zip(operands, extras, strict=True)), attrs)
    g, y, logsumexp, of_q = map(scores.grouped, (g, y, logsumexp[..., None], out[0]))
    of_bias = scores.grouped(out[3]) if bias_gradient else None
    for tile in scores.tiles():
        queries = scores.scaled_queries(tile)
        shift, factor, everything = _weights(scores, tile, queries, v, tile.queries(logsumexp))
        incoming = np.multiply(tile.queries(g), factor, order="C")
        mean = np.vecdot(incoming, tile.queries(y))[..., None]
        if scores.dropout:
            incoming *= keep_scale(scores.dropout)
        of_queries = np.zeros_like(stacked(queries))
        for keys in scores.key_runs(tile, everything):
            weights = scores.block(tile, queries, keys, everything)
            if shift is not None:
                weights -= shift
            np.exp(weights, out=weights)
            of_scores = scores.product(incoming, tile.keys(v, keys), 1)
            if scores.dropout:
                of_scores *= (kept := scores.kept(tile, keys))
            of_scores -= mean
            of_scores *= weights
            if scores.dropout:
                weights *= kept
            if everything and scores.masking == "replace":
                of_scores *= ~scores.hidden(tile, keys)
            if of_bias is not None:
                _add_summed(tile.block(of_bias, keys), of_scores)
            if everything and scores.masking == "replace-product":
                of_scores *= ~scores.hidden(tile, keys)
            of_k, of_v = tile.keys(out[1], keys), tile.keys(out[2], keys)
            of_v += stacked(weights).mT @ stacked(incoming)
            of_k += stacked(of_scores).mT @ stacked(queries)
            of_queries += stacked(of_scores) @ tile.keys(k, keys)
        np.multiply(of_queries.reshape(queries.shape), scores.scale, out=tile.queries(of_q))
