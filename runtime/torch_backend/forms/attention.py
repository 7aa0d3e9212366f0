"""Forms of attention and its gradient: PyTorch's fused kernels wherever they mean the same.

This file has the CPU's kernel, and `gpu_attention.py` those of a GPU. The other cases are in
`attention_scores.py`.
"""

from __future__ import annotations

from typing import Any

import torch

from opgraph.ops.attention_calls import is_masked
from runtime.torch_backend.forms import attention_scores
from runtime.torch_backend.forms.attention_scores import Scores
from runtime.torch_backend.forms.gpu_attention import GpuAttention
from runtime.torch_backend.forms.site import Form, Operand, Site, in_step

aten = torch.ops.aten


class _CpuAttention:
    """The kernel's view of a node: a causal flag, and a mask to add for everything else."""

    def __init__(self, scores: Scores) -> None:
        self.scores, band = scores, scores.band
        self.scale = scores.attrs["scale"]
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

    def operands(self) -> list[Operand]:
        return [in_step(_dense_rows, x) for x in (self.scores.q, self.scores.k, self.scores.v)]

    def forward(self) -> list[Operand]:
        found = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *self.operands(), 0.0, self.causal, attn_mask=self.mask(), scale=self.scale
        )
        logsumexp = found[1]
        if self.masked:  # for a row that sees nothing, the kernel gives a logsumexp of 0
            visible: Operand = self.scores.visible(slice(0, self.scores.queries))
            logsumexp = torch.where(visible.any(3), logsumexp, -torch.inf)
        return [found[0], logsumexp]

    def backward(self, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
        g, y, operands = in_step(_dense_rows, g), in_step(_dense_rows, y), self.operands()
        logsumexp = torch.nan_to_num(logsumexp, neginf=0.0) if self.masked else logsumexp
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            g, *operands, y, logsumexp, 0.0, self.causal, attn_mask=self.mask(), scale=self.scale
        )
        return [found[0], found[1], found[2]]


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    """The kernel takes any order of the first three axes, but assumes that the last is dense."""
    return x if x.stride(3) == 1 and 0 not in x.stride() else x.contiguous()


def _fused(site: Site, scores: Scores) -> _CpuAttention | GpuAttention:
    return _CpuAttention(scores) if site.device.type == "cpu" else GpuAttention(site, scores)


def _attention(site: Site, *inputs: Operand, **attrs: Any) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if attention_scores.is_empty(scores):
        logsumexp = scores.q.new_full(site.shapes[1], -torch.inf, dtype=site.dtypes[1])
        return [scores.q.new_zeros(site.shape), logsumexp]
    fused = _fused(site, scores)
    return fused.forward() if fused.is_possible else attention_scores.forward(scores)


def _attention_grad(
    site: Site, g: Operand, y: Operand, logsumexp: Operand, *inputs: Operand, **attrs: Any
) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if attention_scores.is_empty(scores):
        types = zip(site.shapes, site.dtypes, strict=True)
        return [g.new_zeros(shape, dtype=dtype) for shape, dtype in types]
    fused = _fused(site, scores)
    if fused.is_possible:
        return fused.backward(g, y, logsumexp)
    return attention_scores.backward(scores, g, y, logsumexp)


FORMS: dict[str, Form] = {"Attention": _attention, "AttentionGrad": _attention_grad}
