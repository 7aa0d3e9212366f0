"""Attention with its scores written out, a run of queries at a time.

This serves the cases that fused kernels cannot: dropout that must draw the same mask
under every plan, a bias, and rows that attend to hidden keys because they see no other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from math import prod
from typing import Any

import torch

from opgraph.ops.attention_blocks import Band
from opgraph.ops.dropout import keep_scale
from runtime.torch_backend.forms.elementwise import kept
from runtime.torch_backend.forms.site import Operand, Site

_MOST_SCORES = {"cpu": 1 << 20, "cuda": 1 << 26}
"""At a time. A CPU wants them in its cache, and a GPU wants few calls."""
_FEWEST_QUERIES = 24
_FAINT = -1e3
"""A logsumexp below this has lost too many digits to normalise the weights by itself."""


def _positions(band: Band, queries: int, device: torch.device) -> torch.Tensor:
    """Where each query stands among the keys, as a column."""
    runs = (
        torch.arange(at, at + run.stop - run.start, dtype=torch.int32, device=device)
        for run, at in band.runs(queries, queries)
    )
    return torch.cat(list(runs))[:, None]


class Scores:
    """The operands and attributes of one Attention node. `rows` is always a run of queries."""

    def __init__(self, site: Site, inputs: Sequence[Operand], **attrs: Any) -> None:
        self.q, self.k, self.v, *extras = inputs
        self.extras, self.attrs = dict(zip(attrs["operands"], extras, strict=True)), attrs
        self.device, self._site = site.device, site
        self.batch, self.heads, self.queries, _ = self.q.shape
        self.key_heads, self.keys = self.k.shape[1:3]
        self.band = Band.of(attrs).among(self.queries)
        self.wide = torch.promote_types(self.q.dtype, torch.float32)

    def runs(self) -> Iterator[slice]:
        """Their number is a power of two, so that few graphs serve all lengths."""
        most = _MOST_SCORES.get(self.device.type, _MOST_SCORES["cuda"])
        scores, count = self.batch * self.heads * self.queries * self.keys, 1
        while scores > count * most and self.queries >= 2 * count * _FEWEST_QUERIES:
            count *= 2
        edges = [0, *(self.queries * number // count for number in range(1, count)), self.queries]
        return (slice(start, stop) for start, stop in pairwise(edges))

    def extra(self, name: str, rows: slice) -> Operand:
        whole = self.extras[name]
        return whole if whole.shape[2] == 1 else whole[:, :, rows]

    def visible(
        self, rows: slice, keys: slice = slice(None), *, by_position: bool = True
    ) -> Operand | None:
        """Which pairs may be seen, with rank 4. None means all."""
        parts = []
        if "padding" in self.extras:
            parts.append(self.extras["padding"][:, None, None, keys])
        if "mask" in self.extras:
            mask = self.extra("mask", rows)
            parts.append(mask if self.extras["mask"].shape[3] == 1 else mask[..., keys])
        if by_position and (self.band.causal or self.band.window):
            own = self._site.precomputed(_positions, self.band, self.queries, self.device)
            # The anchor makes these calls a part of the graph, so the mask is not stored in it.
            anchor = self.q.new_zeros((1, 1, 1, 1), dtype=torch.int32)
            queries = (anchor + own)[:, :, rows]
            others = (anchor + self._site.arange(self.keys, torch.int32))[..., keys]
            parts += [queries >= others] if self.band.causal else []
            parts += [queries - self.band.window < others] if self.band.window else []
        return reduce(torch.logical_and, parts) if parts else None

    def grouped(self, x: Operand, rows: slice, width: int) -> Operand:
        """[batch, heads, rows, width] with the heads that share a key head as one matrix."""
        count = self.heads // self.key_heads * (rows.stop - rows.start)
        return x.reshape(self.batch, self.key_heads, count, width)

    def ungrouped(self, x: Operand, rows: slice, width: int) -> Operand:
        return x.view(self.batch, self.heads, rows.stop - rows.start, width)

    def product(self, left: Operand, right: Operand, rows: slice) -> Operand:
        """`left[rows] @ right.T`, in the shape of the scores and in at least float32."""
        part = self.grouped(left[:, :, rows], rows, left.shape[3])
        return self.ungrouped(part @ right.transpose(2, 3), rows, self.keys).to(self.wide)

    def of(self, rows: slice, hidden: Operand | None) -> Operand:
        scores = self.product(self.q, self.k, rows).mul_(self.attrs["scale"])
        fill, masking = self.attrs["fill"], self.attrs["masking"]
        if hidden is not None and masking == "replace-product":
            scores = scores.masked_fill_(hidden, fill)
        if "bias" in self.extras:
            scores = scores.add_(self.extra("bias", rows))
        if hidden is not None and masking == "add":
            scores = scores.add_(torch.where(hidden, fill, 0.0))
        if hidden is not None and masking == "replace":
            scores = scores.masked_fill_(hidden, fill)
        return scores

    def hidden(self, rows: slice) -> Operand | None:
        visible = self.visible(rows)
        return None if visible is None else ~visible

    def dropout_factors(self, rows: slice) -> Operand | None:
        if not (ratio := self.attrs["dropout"]):
            return None
        mask = kept(self.extras["row_seeds"][:, :, rows], self.extras["column_seeds"], ratio)
        return mask.to(self.wide).mul_(keep_scale(ratio))


def joined(parts: Sequence[Operand]) -> Operand:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 2)


def forward(scores: Scores) -> list[Operand]:
    results, statistics = [], []
    for rows in scores.runs():
        values = scores.of(rows, scores.hidden(rows))
        peak = torch.nan_to_num(values.amax(3, keepdim=True), neginf=0.0)
        weights = values.sub_(peak).exp_()
        total = weights.sum(3, keepdim=True)
        statistics.append((total.log() + peak).squeeze(3))
        weights = weights.div_(total.clamp_min_(1))  # the sum is below 1 only if it is 0
        if (factors := scores.dropout_factors(rows)) is not None:
            weights = weights.mul_(factors)
        mixed = scores.grouped(weights.to(scores.v.dtype), rows, scores.keys) @ scores.v
        results.append(scores.ungrouped(mixed, rows, scores.v.shape[3]))
    return [joined(results), joined(statistics)]


def _summed(total: Operand | None, term: Operand) -> Operand:
    return term if total is None else total.add_(term)


def backward(scores: Scores, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
    """With weights `p`, the gradient of the scores is `p * (g @ v.T - sum(g * y))`."""
    q, k, v, dtype = scores.q, scores.k, scores.v, scores.q.dtype
    means = (g.to(scores.wide) * y).sum(3, keepdim=True)
    shifts = torch.nan_to_num(logsumexp, neginf=0.0).unsqueeze(3)
    of_q, of_bias, of_k, of_v = [], [], None, None
    for rows in scores.runs():
        hidden, shift = scores.hidden(rows), shifts[:, :, rows]
        weights = scores.of(rows, hidden).sub_(shift).exp_()
        weights = weights.div_(torch.where(shift < _FAINT, weights.sum(3, keepdim=True), 1.0))
        of_scores = scores.product(g, v, rows)
        if (factors := scores.dropout_factors(rows)) is not None:
            of_scores = of_scores.mul_(factors)
        of_scores = of_scores.sub_(means[:, :, rows]).mul_(weights)
        if factors is not None:
            weights = weights.mul_(factors)
        if hidden is not None and scores.attrs["masking"] == "replace":
            of_scores = of_scores.masked_fill_(hidden, 0)
        if scores.attrs["bias_gradient"]:
            of_bias.append(_like_bias(of_scores, scores.extras["bias"]))
        if hidden is not None and scores.attrs["masking"] == "replace-product":
            of_scores = of_scores.masked_fill_(hidden, 0)
        of_product = scores.grouped(of_scores.to(dtype), rows, scores.keys)
        weights = scores.grouped(weights.to(dtype), rows, scores.keys)
        queries, incoming = (scores.grouped(x[:, :, rows], rows, x.shape[3]) for x in (q, g))
        of_q.append(scores.ungrouped(of_product @ k, rows, q.shape[3]))
        of_k = _summed(of_k, (of_product.transpose(2, 3) @ queries).to(scores.wide))
        of_v = _summed(of_v, (weights.transpose(2, 3) @ incoming).to(scores.wide))
    assert of_k is not None and of_v is not None
    scale = scores.attrs["scale"]
    results = [joined(of_q).mul_(scale), of_k.mul_(scale).to(dtype), of_v.to(dtype)]
    if of_bias:
        bias = scores.extras["bias"]
        whole = reduce(torch.add, of_bias) if bias.shape[2] == 1 else joined(of_bias)
        results.append(whole.to(bias.dtype))
    return results


def _like_bias(of_scores: Operand, bias: Operand) -> Operand:
    axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return of_scores.sum(axes, keepdim=True) if axes else of_scores.clone()


def is_empty(scores: Scores) -> bool:
    return not prod((scores.batch, scores.heads, scores.queries, scores.keys))
