"""Losses, before their mean. The expansions can split the classes, with no gather and no clamp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.cross_entropy import IGNORED
from opgraph.ops.elementwise import elementwise, floating
from opgraph.ops.record import Data, Operator, Precision, Sample
from opgraph.ops.rule import Rule, all_but
from opgraph.ops.shapes import require, with_dim

LOWEST_LOG = -100
NO_PROBABILITY = (
    "binary cross-entropy was given a value outside 0 to 1. "
    "For logits, use binary_cross_entropy_with_logits."
)


def _per_row(logits: Value) -> Type:
    return Type(logits.dtype, with_dim(logits.shape, logits.rank - 1, 1))


def _row_rule(*inputs: Value, outputs: int = 1) -> Rule:
    rank = inputs[0].rank
    rows = [all_but(rank, [rank - 1]) if value.rank else [] for value in inputs]
    return Rule(rows, [rows[0]] * outputs)


def _cross_entropy_type(logits: Value, labels: Value) -> Type:
    require(labels.shape == _per_row(logits).shape, "it needs one label per row.")
    return _per_row(logits)


def _shifted_exp(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    largest = logits.max([-1])
    exp = (logits - largest).apply("Exp")
    return largest, exp, exp.sum([-1])


def _class_index(labels: np.ndarray, *, out: np.ndarray) -> None:
    """Class 0 for ignored rows. Any other negative label would be read from the end."""
    if (bad := labels[(labels < 0) & (labels != IGNORED)]).size:
        raise InputError(f"label {bad[0]} is not a class. Mark rows to ignore with {IGNORED}.")
    np.maximum(labels, 0, out=out)


def _row_statistics(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """The loss and its gradient both ask for these, and clean-up merges the two copies."""
    largest, size = logits.max([-1]), logits.shape[-1]
    classes = logits.builder.apply("Range", shape=(size,), dtype=labels.dtype.name)
    return largest, classes, *logits.apply("CrossEntropySums", largest, classes, labels, size=size)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    *_, total, margin = _row_statistics(logits, labels)
    return labels.apply("Equal", IGNORED).apply("Where", 0, total.apply("Log") + margin)


def _cross_entropy_grad(logits: Tensor, labels: Tensor, g: Tensor) -> Tensor:
    largest, classes, total, _ = _row_statistics(logits, labels)
    return logits.apply("LogitsGrad", largest, total, g, classes, labels)


def _dense_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    largest, exp, total = _shifted_exp(logits)
    return (labels * (total.apply("Log") - (logits - largest))).sum([-1]), exp / total - labels


def _dense_gradient(g: Sequence[Any], y: Any, logits: Tensor, labels: Tensor) -> tuple:
    probabilities = y[1] + labels
    of_logits = g[0] * (probabilities * labels.sum([-1]) - labels)
    of_labels = -g[0] * logits.apply("LogSoftmax")
    if g[1] is None:
        return of_logits, of_labels
    return of_logits + g[1].apply("SoftmaxGrad", probabilities), of_labels - g[1]


def _binary_cross_entropy(p: np.ndarray, target: np.ndarray, *, out: np.ndarray) -> None:
    if not all(((x >= 0) & (x <= 1)).all() for x in (p, target)):
        raise InputError(NO_PROBABILITY)
    logs = np.maximum(np.log(p), LOWEST_LOG), np.maximum(np.log1p(-p), LOWEST_LOG)
    out[...] = (target - 1) * logs[1] - target * logs[0]


def _binary_gradient(g: Tensor, y: Tensor, p: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch's, which still pulls a saturated probability towards its target."""
    log_odds = p.apply("Log") - (-p).apply("Log1p")
    return g * (p - target) / ((1 - p) * p).apply("Max", 1e-12), -g * log_odds


def _square(x: Tensor) -> Tensor:
    return x * x


_LABELS = Data((3, 5, 1), 0, 7, "int64")

CLASS_INDEX = elementwise("ClassIndex", _class_index, [Sample(_LABELS)], keeps_indices=True)
BINARY_CROSS_ENTROPY = elementwise(
    "BinaryCrossEntropy",  # (probabilities, targets), with logarithms of at least LOWEST_LOG
    _binary_cross_entropy,
    [Sample(Data((5, 7), 0.1, 0.9), Data((5, 7), 0.1, 0.9))],
    dtype=floating,
    effort=8,
    gradient=_binary_gradient,
    precision=Precision.HIGH,
)
SQUARED_ERROR = elementwise(
    "SquaredError",
    precision=Precision.HIGH,
    samples=[Sample((5, 7), (5, 7))],
    dtype=floating,
    expansion=lambda x, target: _square(x - target),
    gradient=lambda g, y, x, target: ((x - target) * (g * 2), (target - x) * (g * 2)),
)
CROSS_ENTROPY = Operator(
    "CrossEntropy",  # classes on the last axis; labels and losses have size 1 there
    _cross_entropy_type,
    _row_rule,
    expansion=_cross_entropy,
    gradient=lambda g, y, logits, labels: (logits.apply("CrossEntropyGrad", labels, g), None),
    precision=Precision.HIGH,
    index_bounds=lambda logits, *others, **attrs: {-1: logits.shape[-1:]},
    samples=[Sample((3, 5, 7), _LABELS), Sample(Data((3, 5, 7), -500, 500), _LABELS)],
)
CROSS_ENTROPY_GRAD = Operator(
    "CrossEntropyGrad",
    lambda logits, labels, g: logits.type,
    _row_rule,
    expansion=_cross_entropy_grad,
    precision=Precision.HIGH,
    samples=[Sample((3, 5, 7), _LABELS, (3, 5, 1))],
)
DENSE_CROSS_ENTROPY = Operator(
    "SoftmaxCrossEntropyWithLogits",  # labels are probabilities; gives the loss and p - labels
    lambda logits, labels: [_per_row(logits), Type(floating(logits, labels), logits.shape)],
    lambda *inputs: _row_rule(*inputs, outputs=2),
    expansion=_dense_cross_entropy,
    gradient=_dense_gradient,
    precision=Precision.HIGH,
    samples=[Sample((5, 7), Data((5, 7), 0, 1))],
)
