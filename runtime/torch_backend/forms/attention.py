"""Forms of attention and its gradient: PyTorch's fused kernels wherever they mean the same.

On a CPU that is its flash attention. On a GPU it is flash attention for 16-bit floats without a
mask, and memory-efficient attention otherwise. The other cases are in `attention_scores.py`.
"""

from __future__ import annotations

from typing import Any, Literal

import torch

from runtime.torch_backend.forms import attention_scores
from runtime.torch_backend.forms.attention_scores import Scores
from runtime.torch_backend.forms.site import Form, Operand, Site

aten = torch.ops.aten

_ALIGNMENT = 8
"""Elements. The GPU kernels need a head's size and a mask's rows to be multiples of this."""
_WIDEST_HEAD = 256
_LOGSUMEXP_ALIGNMENT = 32
"""Memory-efficient attention pads each head's logsumexp to a multiple of this."""


class _Fused:
    """A fused kernel's view of a node: a causal flag, and a mask to add for everything else."""

    def __init__(self, scores: Scores) -> None:
        self.scores, band = scores, scores.band
        self.scale = scores.attrs["scale"]
        square = scores.queries == scores.keys and (band.offset, band.stripes) == (0, 1)
        self.causal = band.causal and not band.window and square
        by_position = (band.causal or bool(band.window)) and not self.causal
        self.masked = by_position or bool(scores.extras.keys() & {"padding", "mask"})

    @property
    def kernel(self) -> Literal["cpu", "flash", "efficient"] | None:
        scores, size = self.scores, self.scores.q.shape[3]
        attends_to_hidden = self.masked and scores.attrs["fill"] > -torch.inf
        if attends_to_hidden or scores.attrs["dropout"] or "bias" in scores.extras:
            return None
        if size != scores.v.shape[3]:
            return None
        if scores.device.type == "cpu":
            return "cpu"
        if size % _ALIGNMENT or size > _WIDEST_HEAD or scores.q.dtype == torch.float64:
            return None
        return "flash" if scores.q.dtype.itemsize == 2 and not self.masked else "efficient"

    def mask(self) -> Operand | None:
        if not self.masked:
            return None
        scores = self.scores
        visible = scores.visible(slice(0, scores.queries), by_position=not self.causal)
        assert visible is not None
        mask = torch.where(visible, 0.0, -torch.inf).to(scores.q.dtype)
        shape = scores.batch, scores.heads, scores.queries, scores.keys
        if self.kernel == "cpu":
            return mask.expand(-1, -1, -1, scores.keys)
        padded = aten.constant_pad_nd.default(
            mask.expand(-1, -1, -1, scores.keys), [0, -scores.keys % _ALIGNMENT]
        )
        return padded.contiguous()[..., : scores.keys].expand(shape)

    def operands(self) -> list[Operand]:
        scores = self.scores
        q, k, v = map(_with_dense_rows, (scores.q, scores.k, scores.v))
        if self.kernel == "efficient" and scores.heads > scores.key_heads:
            k, v = (x.repeat_interleave(scores.heads // scores.key_heads, 1) for x in (k, v))
        return [q, k, v]

    def forward(self) -> list[Operand]:
        scores, operands, scale = self.scores, self.operands(), self.scale
        if self.kernel == "cpu":
            found = aten._scaled_dot_product_flash_attention_for_cpu.default(
                *operands, 0.0, self.causal, attn_mask=self.mask(), scale=scale
            )
        elif self.kernel == "flash":
            found = aten._scaled_dot_product_flash_attention.default(
                *operands, 0.0, self.causal, scale=scale
            )
        else:
            found = aten._scaled_dot_product_efficient_attention.default(
                *operands, self.mask(), True, 0.0, self.causal, scale=scale
            )
        logsumexp = found[1][:, :, : scores.queries]
        if self.masked:  # for a row that sees nothing, the kernels give a logsumexp of 0
            visible: Operand = scores.visible(slice(0, scores.queries))
            logsumexp = torch.where(visible.any(3), logsumexp, -torch.inf)
        return [found[0], logsumexp]

    def backward(self, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
        scores, scale = self.scores, self.scale
        g, y, operands = _with_dense_rows(g), _with_dense_rows(y), self.operands()
        logsumexp = torch.nan_to_num(logsumexp, neginf=0.0) if self.masked else logsumexp
        if self.kernel == "cpu":
            found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                g, *operands, y, logsumexp, 0.0, self.causal, attn_mask=self.mask(), scale=scale
            )
            return [found[0], found[1], found[2]]
        seed = torch.zeros((), dtype=torch.int64)  # read only for the kernels' own dropout
        if self.kernel == "flash":
            lengths = None, None, scores.queries, scores.keys
            arguments = g, *operands, y, logsumexp.contiguous(), *lengths, 0.0, self.causal
            found = aten._scaled_dot_product_flash_attention_backward.default(
                *arguments, seed, seed, scale=scale
            )
            return [found[0], found[1], found[2]]
        padding = [0, -scores.queries % _LOGSUMEXP_ALIGNMENT]
        padded = aten.constant_pad_nd.default(logsumexp, padding, torch.inf).contiguous()
        arguments = g, *operands, self.mask(), y, padded, seed, seed, 0.0
        found = aten._scaled_dot_product_efficient_attention_backward.default(
            *arguments, [True, True, True, False], self.causal, scale=scale
        )
        shared = scores.key_heads, scores.heads // scores.key_heads
        return [found[0], *(found[item].unflatten(1, shared).sum(2) for item in (1, 2))]


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(3) == 1 and 0 not in x.stride() else x.contiguous()


def _with_dense_rows(x: Operand) -> Operand:
    """The kernels take any order of the first three axes, but assume that the last is dense.

    Strides are not known until the graph runs, so the test is a call in it.
    """
    if isinstance(x, torch.Tensor):
        return _dense_rows(x)
    return x.tracer.create_proxy("call_function", _dense_rows, (x,), {})


def _attention(site: Site, *inputs: Operand, **attrs: Any) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if attention_scores.is_empty(scores):
        logsumexp = scores.q.new_full(site.shapes[1], -torch.inf, dtype=site.dtypes[1])
        return [scores.q.new_zeros(site.shape), logsumexp]
    fused = _Fused(scores)
    return fused.forward() if fused.kernel else attention_scores.forward(scores)


def _attention_grad(
    site: Site, g: Operand, y: Operand, logsumexp: Operand, *inputs: Operand, **attrs: Any
) -> list[Operand]:
    scores = Scores(site, inputs, **attrs)
    if attention_scores.is_empty(scores):
        types = zip(site.shapes, site.dtypes, strict=True)
        return [g.new_zeros(shape, dtype=dtype) for shape, dtype in types]
    fused = _Fused(scores)
    if fused.kernel:
        return fused.backward(g, y, logsumexp)
    return attention_scores.backward(scores, g, y, logsumexp)


FORMS: dict[str, Form] = {"Attention": _attention, "AttentionGrad": _attention_grad}
