"""Converters for losses."""

from __future__ import annotations

from opgraph.frontends.torch.converters.call import AtenCall, Converters, moved
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.activations import softplus
from opgraph.ops.losses import IGNORED
from opgraph.ops.views import with_axis

_NONE, _MEAN = 0, 1
"""PyTorch's numbers for `reduction`. The third is the sum."""


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return (losses.mean() if reduction == _MEAN else losses.sum()).reshape(())


def _classes_last(x: Tensor) -> Tensor:
    return moved(x, min(1, x.rank - 1), x.rank - 1)


class _Labels:
    """Class labels with a last axis of size 1, and how much each counts in a mean."""

    def __init__(
        self, call: AtenCall, target: Tensor, classes: Dim, weight: Tensor | None, ignored: int
    ) -> None:
        self._shape = target.shape
        labels = with_axis(target.cast("int64"), target.rank)
        self.skipped = labels.apply("Equal", ignored)
        self.marked = labels
        if ignored != IGNORED:  # then a label that equals IGNORED is an error like any other
            counted = call.index(self.skipped.apply("Where", 0, labels), classes)
            self.marked = self.skipped.apply("Where", IGNORED, counted)
        self.index = self.marked.apply("ClassIndex")
        self.share = self.skipped.apply("Not").cast(call.dtype)
        if weight is not None:
            self.share *= weight.apply("Gather", self.index, axis=0)

    def reduced(self, losses: Tensor, reduction: int) -> Tensor:
        """The divisor depends on the labels alone, so micro-batches can know it in advance."""
        if reduction == _MEAN:
            return (losses.sum() / self.share.sum()).reshape(())
        return _reduced(losses.reshape(self._shape), reduction)


def _cross_entropy(
    call: AtenCall,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Tensor:
    logits = _classes_last(x)
    classes = call.tensor(logits.shape[-1])

    def each_class() -> Tensor:
        losses = -logits.apply("LogSoftmax", axis=-1)
        return losses if weight is None else losses * weight

    if target.value.is_float:  # probabilities
        shares = _classes_last(call.tensor(target))
        if smoothing:
            shares = shares * (1 - smoothing) + smoothing / classes
        return _reduced((each_class() * shares).sum([-1]).reshape(logits.shape[:-1]), reduction)
    labels = _Labels(call, target, logits.shape[-1], weight, ignored)
    losses = logits.apply("CrossEntropy", labels.marked)
    if weight is not None:
        losses *= labels.share
    if smoothing:
        uniform = labels.skipped.apply("Where", 0, each_class().mean([-1]))
        losses = losses * (1 - smoothing) + uniform * smoothing
    return labels.reduced(losses, reduction)


def _negative_log_likelihood(
    call: AtenCall, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    scores = _classes_last(x)
    labels = _Labels(call, target, scores.shape[-1], weight, ignored)
    picked = scores.apply("GatherElements", labels.index, axis=-1)
    return labels.reduced(labels.skipped.apply("Where", 0, -picked) * labels.share, reduction)


def _binary_cross_entropy(
    call: AtenCall, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    losses = x.apply("BinaryCrossEntropy", call.tensor(target))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary_cross_entropy_with_logits(
    call: AtenCall,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    positive_weight: Tensor | None,
    reduction: int,
) -> Tensor:
    x, target, if_positive = call.tensor(x), call.tensor(target), softplus(-call.tensor(x))
    if positive_weight is not None:
        if_positive *= (call.tensor(positive_weight) - 1) * target + 1
    losses = (1 - target) * x + if_positive
    return _reduced(losses if weight is None else losses * weight, reduction)


def _squared_error(call: AtenCall, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced(call.tensor(x).apply("SquaredError", call.tensor(target)), reduction)


CONVERTERS: Converters = {
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _negative_log_likelihood),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "cross_entropy_loss": _cross_entropy,
    "mse_loss": _squared_error,
}
