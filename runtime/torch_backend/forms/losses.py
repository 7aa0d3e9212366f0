"""Forms of cross-entropy: whole, and as the two kernels that can split the classes."""

from __future__ import annotations

import torch

from opgraph.ops.cross_entropy import IGNORED
from opgraph.ops.losses import LOWEST_LOG, NO_PROBABILITY
from runtime.torch_backend.forms.site import Form, Operand, Site, known


def checked_labels(site: Site, labels: Operand, classes: int) -> Operand:
    """Class 0 for the rows that are ignored."""
    counted = labels.masked_fill(labels == IGNORED, 0)
    site.check(
        counted, 0, classes, f"label {{}} is not a class. Mark rows to ignore with {IGNORED}."
    )
    return counted


def _class_index(site: Site, labels: Operand) -> Operand:
    return checked_labels(site, labels, 2**63).clamp_min(0)


def _cross_entropy(site: Site, logits: Operand, labels: Operand) -> Operand:
    classes = logits.shape[-1]
    index = checked_labels(site, labels, classes).long().clamp(0, classes - 1)
    picked = torch.log_softmax(logits, -1).gather(-1, index)
    return picked.neg_().masked_fill_(labels == IGNORED, 0)


def _cross_entropy_grad(site: Site, logits: Operand, labels: Operand, g: Operand) -> Operand:
    scale = torch.where(labels == IGNORED, 0, g)
    index = labels.long().clamp(0, logits.shape[-1] - 1)
    return torch.softmax(logits, -1).mul_(scale).scatter_add_(-1, index, -scale)


def _columns(classes: Operand, labels: Operand) -> tuple[Operand, Operand] | None:
    """The column of each label, and whether this shard has it. That is much cheaper than comparing
    each label with every class, but needs classes that are known to ascend."""
    values = known(classes)
    if values is None or not len(values) or not bool((values.diff() > 0).all()):
        return None
    column = torch.searchsorted(classes.contiguous(), labels.contiguous())
    column = column.clamp_max_(len(values) - 1)
    return column, classes[column] == labels


def _sums(
    site: Site, logits: Operand, largest: Operand, classes: Operand, labels: Operand, size: int
) -> list[Operand]:
    checked_labels(site, labels, size)
    if (found := _columns(classes, labels)) is None:
        return NotImplemented
    shifted = logits - largest.to(site.dtype)
    margin = torch.where(found[1], shifted.gather(-1, found[0]).neg_(), 0)
    return [shifted.exp_().sum(-1, keepdim=True), margin]


def _logits_grad(
    site: Site,
    logits: Operand,
    largest: Operand,
    total: Operand,
    g: Operand,
    classes: Operand,
    labels: Operand,
) -> Operand:
    found = _columns(classes, labels)
    if found is None or logits.shape != site.shape or labels.shape != (*site.shape[:-1], 1):
        return NotImplemented
    scale = torch.where(labels == IGNORED, 0, g)
    into = site.out if site.dtype == total.dtype else {}
    weights = torch.sub(logits, largest.to(total.dtype), **into).exp_().mul_(scale / total)
    return weights.scatter_add_(-1, found[0], torch.where(found[1], -scale, 0)).to(site.dtype)


def _binary_cross_entropy(site: Site, p: Operand, target: Operand) -> Operand:
    """Written out, because PyTorch's own would raise on one rank in the middle of a step."""
    for x in (p, target):
        site.check(~((x >= 0) & (x <= 1)), 0, 1, NO_PROBABILITY)
    logs = p.log().clamp_min_(LOWEST_LOG), (-p).log1p_().clamp_min_(LOWEST_LOG)
    return (target - 1) * logs[1] - target * logs[0]


FORMS: dict[str, Form] = {
    "BinaryCrossEntropy": _binary_cross_entropy,
    "ClassIndex": _class_index,
    "CrossEntropy": _cross_entropy,
    "CrossEntropyGrad": _cross_entropy_grad,
    "CrossEntropySums": _sums,
    "LogitsGrad": _logits_grad,
}
