"""Attention on a GPU, as the calls of fused kernels that `attention_calls.py` lists.

The kernel is the one that PyTorch would choose. With dropout it draws masks of its own, from the
step's seed and the node's `stream`. A step that has no seed writes the scores out instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from opgraph.ops import attention_calls
from opgraph.ops.attention_calls import Call
from runtime.torch_backend.forms.attention import gpu_kernels
from runtime.torch_backend.forms.attention.written_out import Scores, joined
from runtime.torch_backend.forms.site import Operand, Site, in_step

_HIDDEN = -6e4
"""Added to a hidden score. With minus infinity, some kernels give NaN for a blind row."""


@torch.compiler.disable
def _forward_with_dropout(*arguments: Any) -> Any:
    return gpu_kernels.forward_with_dropout(*arguments)


@torch.compiler.disable
def _backward_with_dropout(*arguments: Any) -> Any:
    return gpu_kernels.backward_with_dropout(*arguments)


class GpuAttention:
    """A *blind* row is one that sees no key."""

    def __init__(self, site: Site, scores: Scores) -> None:
        self._scores, self._site, attrs = scores, site, scores.attrs
        self._masked = attention_calls.is_masked(attrs)
        self._averages = attention_calls.averages_blind_rows(attrs)
        self._runs = attention_calls.kernel_calls(attrs, scores.band, scores.queries, scores.keys)
        self._calls = [call for run in self._runs for call in run]

    @property
    def is_possible(self) -> bool:
        scores, attrs = self._scores, self._scores.attrs
        sizes = scores.q.dtype.itemsize, scores.q.shape[3], scores.v.shape[3]
        if not attention_calls.has_gpu_kernel(attrs, *sizes):
            return False
        if attrs["dropout"] and self._site.seed is None:
            return False
        if attrs["fill"] > -torch.inf and not self._averages and self._may_be_blind:
            return False
        return all(map(self._kernel, self._calls))

    @property
    def _may_be_blind(self) -> bool:
        """Otherwise each query sees at least the key at its own position."""
        band, scores = self._scores.band, self._scores
        end = band.end(scores.queries)
        by_position = self._calls[0].by_position and (band.offset < 0 or end > scores.keys)
        return self._masked or by_position

    def _kernel(self, call: Call) -> str | None:
        scores, masked = self._scores, self._masked or call.by_position
        single = any(each.stop - each.start == 1 for each in (call.rows, call.keys))
        head = scores.q.dtype, int(scores.q.shape[3])
        return gpu_kernels.chosen_kernel(
            scores.device, *head, masked, scores.attrs["dropout"], single
        )

    def _operands(self, call: Call) -> tuple[tuple[Any, ...], bool, Operand | None]:
        """The kernel's inputs, its causal flag, and the blind rows if there can be any."""
        scores, blind = self._scores, None
        q, k, v = scores.q[:, :, call.rows], scores.k[:, :, call.keys], scores.v[:, :, call.keys]
        if not (self._masked or call.by_position):
            return (q, k, v, None), call.causal, None
        # Both kernels that take a mask take the causal flag beside it, and skip what that hides.
        causal = call.causal
        visible: Operand = scores.visible(call.rows, call.keys, by_position=call.by_position)
        visible = visible.expand(-1, -1, -1, call.keys.stop - call.keys.start)
        if causal and "mask" not in scores.extras:
            blind = (visible.cumsum(3) == 0).transpose(2, 3)
        elif self._may_be_blind:
            seen: Operand = scores.visible(call.rows, call.keys) if causal else visible
            blind = ~seen.any(3, keepdim=True)
        if self._averages and blind is not None:
            q, visible = q.masked_fill(blind, 0), visible | blind
        mask = torch.where(visible, scores.q.new_zeros(()), _HIDDEN).contiguous()
        return (q, k, v, mask), causal, blind

    def _call(self, functions: Sequence[Any], call: Call, *arguments: Any) -> Operand:
        """`functions` are those without dropout and with it."""
        attrs, kernel = self._scores.attrs, self._kernel(call)
        if not attrs["dropout"]:
            return in_step(functions[0], kernel, *arguments, attrs["scale"])
        stream = self._site.seed, *attrs["stream"], call.rows.start, call.keys.start
        return in_step(functions[1], stream, kernel, *arguments, attrs["scale"], attrs["dropout"])

    def _part(self, call: Call) -> tuple[Operand, Operand]:
        inputs, causal, blind = self._operands(call)
        found = self._call((gpu_kernels.forward, _forward_with_dropout), call, inputs, causal)
        y, logsumexp = found[0], found[1]
        if blind is None:
            return y, logsumexp
        fill = self._scores.attrs["fill"]
        if self._averages:
            return y, torch.where(blind.squeeze(3), logsumexp + fill, logsumexp)
        return y.masked_fill_(blind, 0), logsumexp.masked_fill(blind.squeeze(3), fill)

    def _merged(self, run: Sequence[Call]) -> tuple[Operand, Operand]:
        parts = [self._part(call) for call in run]
        if len(parts) == 1:
            return parts[0]
        (before, first), (diagonal, second) = parts
        share = torch.sigmoid(second - first).nan_to_num_(0.0).unsqueeze(3)
        y = torch.lerp(before.float(), diagonal.float(), share).to(self._scores.q.dtype)
        return y, torch.logaddexp(first, second)

    def forward(self) -> list[Operand]:
        results, statistics = zip(*map(self._merged, self._runs), strict=True)
        return [_by_position(results), joined(statistics)]

    def _gradients(self, call: Call, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
        scores, (inputs, causal, blind) = self._scores, self._operands(call)
        g, y, logsumexp = (x[:, :, call.rows] for x in (g, y, logsumexp))
        averaged = blind if self._averages else None
        if averaged is not None:
            even = logsumexp.new_full((), scores.keys).log_()
            logsumexp = torch.where(averaged.squeeze(3), even, logsumexp)
        elif blind is not None:
            logsumexp = torch.nan_to_num(logsumexp, neginf=0.0)
        functions = gpu_kernels.backward, _backward_with_dropout
        found = self._call(functions, call, inputs, (g, y, logsumexp), causal)
        of_q, of_k, of_v = found[0], found[1], found[2]
        if averaged is None:
            return [of_q, of_k, of_v]
        if not attention_calls.absorbs_scores(scores.attrs):
            return [of_q.masked_fill_(averaged, 0), of_k, of_v]
        # The kernel saw zeros for these queries, so it left out what they add to the keys'
        # gradient. A second call has them alone, and keys of zero to give the same even weights.
        _, k, v, mask = inputs
        alone = scores.q.masked_fill(~averaged, 0), torch.zeros_like(k), v, mask
        results = g.masked_fill(~averaged, 0), y, torch.where(averaged.squeeze(3), even, 0)
        return [of_q, of_k.add_(self._call(functions, call, alone, results, causal)[1]), of_v]

    def backward(self, g: Operand, y: Operand, logsumexp: Operand) -> list[Operand]:
        scores, [first, *others] = self._scores, self._calls
        if not others and first.keys.stop == scores.keys:
            return self._gradients(first, g, y, logsumexp)
        of_q = []
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in (scores.k, scores.v)]
        for run in self._runs:
            terms = []
            for call in run:
                term, *shared = self._gradients(call, g, y, logsumexp)
                terms.append(term)
                for total, part in zip(totals, shared, strict=True):
                    total[:, :, call.keys].add_(part)
            of_q.append(reduce(torch.add, terms))
        return [_by_position(of_q), *(total.to(scores.q.dtype) for total in totals)]


def _by_position(runs: Sequence[Operand]) -> Operand:
    """Joins runs of queries, and keeps the order in memory that the kernels give."""
    if len(runs) == 1:
        return runs[0]
    return torch.cat([x.transpose(1, 2) for x in runs], 1).transpose(1, 2)
