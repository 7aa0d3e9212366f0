"""Traces the CTC loss, which export cannot, because the loss reads the values of its lengths."""

from __future__ import annotations

from typing import Any

import torch

from opgraph.frontends.torch.calls import markers


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """`F.ctc_loss`. Each row's loss is left to PyTorch, and their reduction is ours."""
    is_batched = log_probs.ndim == 3
    if not is_batched:
        log_probs, targets = log_probs[:, None], targets[None]
    steps, lengths = (_vector(each) for each in (input_lengths, target_lengths))
    losses = markers.CTC_LOSS(log_probs, targets.long(), steps, lengths, blank, 0, zero_infinity)
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" or not is_batched else losses


def padded_targets(labels: torch.Tensor, mask: torch.Tensor, lengths: Any) -> torch.Tensor:
    """The targets `labels[mask]` of Hugging Face's speech models, with one row for each sample."""
    torch._assert_async((mask.sum(1) == _vector(lengths)).all(), "the target lengths differ")
    order = (~mask).long().sort(dim=1, stable=True).indices
    return labels.masked_fill(~mask, 0).gather(1, order)


def _vector(lengths: Any) -> torch.Tensor:
    return (lengths if isinstance(lengths, torch.Tensor) else torch.tensor(lengths)).long().view(-1)
