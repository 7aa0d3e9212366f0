"""Forms of attention and its gradient: PyTorch's fused kernels wherever they mean the same.

This file has the CPU's kernel, and `gpu.py` those of a GPU. The other cases are in
`written_out.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraph.ops.attention_calls import is_masked
from runtime.torch_backend.forms.attention import written_out
from runtime.torch_backend.forms.attention.gpu import GpuAttention
from runtime.torch_backend.forms.attention.written_out import Scores
from runtime.torch_backend.forms.site import Form, Operand, Site, in_step
from runtime.torch_backend.tensors import one_operator

_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_GRADIENT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_RUN, _FEWEST, _MOST = 64, 128, 1024
"""The kernel skips hidden keys only 512 at a time. So causal attention of between the fewest and
the most positions takes a run of queries at a time, with only the keys up to the run's end."""


def _runs(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool
) -> list[tuple[slice, slice, Tensor]]:
    """Each run's queries, its keys and its mask, or none if one call is faster."""
    count, group, found = q.shape[2], q.shape[1] // k.shape[1], []
    if not (causal and _FEWEST <= count <= _MOST) or (mask is not None and mask.shape[1] > 1):
        return []
    for start in range(0, count, _RUN):
        stop = min(start + _RUN, count)
        own = q.new_full((1, 1, stop - start, stop), -torch.inf).triu_(start + 1)
        if mask is not None:
            own = own + mask.expand(-1, -1, count, -1)[:, :, start:stop, :stop]
        found.append((slice(start, stop), slice(stop), own.repeat(1, 1, group, 1)))
    return found


def _by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """The queries of the heads that share their keys, as those of one head."""
    return x.reshape(*k.shape[:2], -1, *x.shape[3:])


def _by_position(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """New memory in the order in which the kernel stores its results."""
    return like.new_empty(shape[0], shape[2], shape[1], *shape[3:], dtype=dtype).transpose(1, 2)


def _results(q: Tensor, *others: Any) -> list[Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return [_by_position(q, q.shape, q.dtype), _by_position(q, q.shape[:3], wide)]


def _gradients(*arguments: Any) -> list[Tensor]:
    return [_by_position(x, x.shape, x.dtype) for x in arguments[:3]]


def _stored_by_position(results: Sequence[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in results]


@one_operator(_results)
def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> list[Tensor]:
    q, k, v = map(_dense_rows, (q, k, v))
    if not (runs := _runs(q, k, mask, causal)):
        return _stored_by_position(_KERNEL(q, k, v, 0.0, causal, attn_mask=mask, scale=scale))
    results = _results(q)
    for rows, keys, own in runs:
        operands = _by_key_head(q[:, :, rows], k), k[:, :, keys], v[:, :, keys]
        parts = _KERNEL(*operands, attn_mask=own, scale=scale)
        for result, part in zip(results, parts, strict=True):
            _store(result[:, :, rows], part)
    return results


@one_operator(_gradients)
def cpu_attention_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    q, k, v, g, y = map(_dense_rows, (q, k, v, g, y))
    if not (runs := _runs(q, k, mask, causal)):
        found = _GRADIENT(g, q, k, v, y, logsumexp, 0.0, causal, attn_mask=mask, scale=scale)
        return _stored_by_position(found)
    of_q = _by_position(q, q.shape, q.dtype)
    of_k, of_v = (_by_position(x, x.shape, logsumexp.dtype).zero_() for x in (k, v))
    for rows, keys, own in runs:
        grouped = [_by_key_head(x[:, :, rows], k) for x in (g, q, y, logsumexp)]
        operands = *grouped[:2], k[:, :, keys], v[:, :, keys], *grouped[2:]
        parts = _GRADIENT(*operands, 0.0, False, attn_mask=own, scale=scale)
        _store(of_q[:, :, rows], parts[0])
        of_k[:, :, keys] += parts[1]
        of_v[:, :, keys] += parts[2]
    return [of_q, of_k.to(k.dtype), of_v.to(v.dtype)]


def _store(target: Tensor, by_key_head: Tensor) -> None:
    part = by_key_head.unflatten(2, (-1, target.shape[2]))
    target.unflatten(1, part.shape[1:3]).copy_(part)


class _CpuAttention:
    """The kernel's view of a node: a causal flag, and a mask to add for everything else."""

    def __init__(self, scores: Scores) -> None:
        self.scores, band = scores, scores.band
        self.operands, self.scale = (scores.q, scores.k, scores.v), scores.attrs["scale"]
        square = scores.queries == scores.keys and (band.offset, band.stripes) == (0, 1)
        self.causal = band.causal and not band.window and square
        by_position = (band.causal or bool(band.window)) and not self.causal
        self.masked = by_position or is_masked(scores.attrs)

    @property
    def is_possible(self) -> bool:
        scores = self.scores
        attends_to_hidden = self.masked and scores.attrs["fill"] > -torch.inf
        if attends_to_hidden or scores.attrs["dropout"] or "bias" in scores.extras:
            return False
        return scores.q.shape[3] == scores.v.shape[3]

    def mask(self) -> Operand | None:
        if not self.masked:
            return None
        scores = self.scores
        visible = scores.visible(slice(0, scores.queries), by_position=not self.causal)
        assert visible is not None
        mask = torch.where(visible, 0.0, -torch.inf).to(scores.q.dtype)
        return mask.expand(-1, -1, -1, scores.keys)

    def forward(self) -> list[Operand]:
        found = in_step(cpu_attention, *self.operands, self.mask(), self.causal, self.scale)
        logsumexp = found[1]
        if self.masked:  # for a row that sees nothing, the kernel gives a logsumexp of 0
            visible: Operand = self.scores.visible(slice(0, self.scores.queries))
            logsumexp = torch.where(visible.any(3), logsumexp, -torch.inf)
        return [found[0], logsumexp]

    def backward(self, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
        logsumexp = torch.nan_to_num(logsumexp, neginf=0.0) if self.masked else logsumexp
        settings = self.mask(), self.causal, self.scale
        found = in_step(cpu_attention_grad, *self.operands, g, y, logsumexp, *settings)
        return [found[0], found[1], found[2]]


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    """The kernel takes any order of the first three axes, but assumes that the last is dense."""
    return x if x.stride(3) == 1 and 0 not in x.stride() else x.contiguous()


def _fused(site: Site, scores: Scores) -> _CpuAttention | GpuAttention:
    return _CpuAttention(scores) if site.device.type == "cpu" else GpuAttention(site, scores)


def _attention(site: Site, *inputs: Operand, **attrs: Any) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if written_out.is_empty(scores):
        logsumexp = scores.q.new_full(site.shapes[1], -torch.inf, dtype=site.dtypes[1])
        return [scores.q.new_zeros(site.shape), logsumexp]
    fused = _fused(site, scores)
    return fused.forward() if fused.is_possible else written_out.forward(scores)


def _attention_grad(
    site: Site, g: Operand, y: Operand, logsumexp: Operand, *inputs: Operand, **attrs: Any
) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if written_out.is_empty(scores):
        types = zip(site.shapes, site.dtypes, strict=True)
        return [g.new_zeros(shape, dtype=dtype) for shape, dtype in types]
    fused = _fused(site, scores)
    if fused.is_possible:
        return fused.backward(g, y, logsumexp)
    return written_out.backward(scores, g, y, logsumexp)


FORMS: dict[str, Form] = {"Attention": _attention, "AttentionGrad": _attention_grad}
