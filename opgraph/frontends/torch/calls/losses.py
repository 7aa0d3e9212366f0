"""Traces the losses that export cannot: CTC, which reads the values of its lengths, and the
losses of `x[mask]`, which ask how many rows that has."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from opgraph.frontends.torch.calls import markers

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def are_selected(pair: Any) -> bool:
    """Whether these are two tensors whose numbers of rows depend on the data."""
    return len(pair) == 2 and all(
        isinstance(x, torch.Tensor) and markers.depends_on_data(list(x.shape[:1])) for x in pair
    )


def selected_loss(
    func: Any, x: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """A function of `torch.nn.functional` on two selections, which must be equally long."""
    torch._check(x.shape[0] == target.shape[0])
    is_modern = kwargs.get("size_average") is None and kwargs.get("reduce") is None
    if func not in (F.cross_entropy, F.nll_loss) or not is_modern:
        return func(x, target, *args, **kwargs)
    settings = kwargs["weight"], _REDUCTIONS[kwargs["reduction"]], kwargs["ignore_index"]
    if func is F.nll_loss:
        return markers.NLL_LOSS(x, target, *settings)
    return markers.CROSS_ENTROPY(x, target, *settings, kwargs["label_smoothing"])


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
