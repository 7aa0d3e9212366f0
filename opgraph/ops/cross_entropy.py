"""The two kernels of a cross-entropy whose logits are too large to copy.

The forward pass reduces each row of logits to three numbers: its largest logit, and the two sums
below. The backward pass turns the logits into their gradient in place. Both can split the classes,
and then exchange only those numbers. `classes` holds the class of each column, so a shard needs no
offset. Labels have size 1 on the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.dims import Dim
from opgraph.ir.dtypes import widened
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import elementwise, floating
from opgraph.ops.record import Data, Operator, Sample, positive, streaming
from opgraph.ops.rule import Rule, all_but
from opgraph.ops.shapes import require

IGNORED = -100
"""The label of a row that does not count."""
_BLOCK = 1 << 15
"""Elements. The exponentials of a block stay in the cache until they are summed."""


def _sums_type(
    logits: Value, largest: Value, classes: Value, labels: Value, size: Dim
) -> list[Type]:
    rows = (*logits.shape[:-1], 1)
    require(largest.shape == labels.shape == rows, "it needs one maximum and label per row.")
    require(classes.shape == logits.shape[-1:], "it needs one class per column.")
    return [Type(widened(floating(logits, largest)), rows)] * 2


def _sums_rule(logits: Value, *others: Value, size: Dim) -> Rule:
    last = logits.rank - 1
    rows = all_but(logits.rank, [last])
    return Rule([range(logits.rank), rows, [last], rows], [rows, rows])


def check_labels(labels: np.ndarray, size: int) -> None:
    if (bad := labels[(labels != IGNORED) & ((labels < 0) | (labels >= size))]).size:
        raise InputError(
            f"label {bad[0]} is not a class: it is out of range for {size} classes. "
            f"Mark rows to ignore with {IGNORED}."
        )


def _sums_kernel(
    logits: np.ndarray,
    largest: np.ndarray,
    classes: np.ndarray,
    labels: np.ndarray,
    *,
    out: Sequence[np.ndarray],
    size: int,
) -> None:
    check_labels(labels, size)
    arrays = np.atleast_2d(logits, largest, labels, *out)
    if logits.flags.c_contiguous:  # short rows can then share a block across the outer axes
        arrays = tuple(array.reshape(labels.size, array.shape[-1]) for array in arrays)
    step = max(1, _BLOCK // max(classes.size, 1))
    for outer in np.ndindex(*arrays[0].shape[:-2]):
        for start in range(0, arrays[0].shape[-2], step):
            x, top, label, total, margin = (a[outer][start : start + step] for a in arrays)
            shifted = x - top
            np.negative(shifted.sum(-1, keepdims=True, where=classes == label), out=margin)
            np.exp(shifted, out=shifted).sum(-1, keepdims=True, out=total)


def _sums(
    logits: Tensor, largest: Tensor, classes: Tensor, labels: Tensor, size: Dim
) -> tuple[Tensor, Tensor]:
    shifted = logits - largest
    picked = classes.apply("Equal", labels).apply("Where", shifted, 0)
    return shifted.apply("Exp").sum([-1]), -picked.sum([-1])


def _gradient_kernel(
    logits: np.ndarray,
    largest: np.ndarray,
    total: np.ndarray,
    g: np.ndarray,
    classes: np.ndarray,
    labels: np.ndarray,
    *,
    out: np.ndarray,
) -> None:
    scale = np.where(labels == IGNORED, 0, g)
    factor = scale / total
    np.exp(np.subtract(logits, largest, out=out), out=out)
    out *= factor
    np.subtract(out, scale, out=out, where=classes == labels)


def _gradient(
    logits: Tensor, largest: Tensor, total: Tensor, g: Tensor, classes: Tensor, labels: Tensor
) -> Tensor:
    scale = labels.apply("Equal", IGNORED).apply("Where", 0, g)
    wanted = classes.apply("Equal", labels).apply("Where", scale, 0)
    return (logits - largest).apply("Exp") * (scale / total) - wanted


_LOGITS, _ROWS = (3, 5, 7), (3, 5, 1)
_CLASSES, _LABELS = Data((7,), 0, 7, "int64"), Data(_ROWS, 0, 7, "int64")

CROSS_ENTROPY_SUMS = Operator(
    # (logits, largest, classes, labels) -> the sum of exp(logits - largest), and by how much the
    # label's logit is below the largest. `size` is the number of classes on all shards together.
    "CrossEntropySums",
    _sums_type,
    _sums_rule,
    _sums_kernel,
    expansion=_sums,
    stays_whole=True,
    work=streaming(6),
    index_bounds=lambda logits, *others, **attrs: {-1: logits.shape[-1:]},
    gpu_passes=10.6,  # several kernels, which work on float32 copies of the logits
    samples=[Sample(_LOGITS, _ROWS, _CLASSES, _LABELS, size=7)],
)
LOGITS_GRAD = elementwise(
    "LogitsGrad",  # (logits, largest, sum of exponentials, g, classes, labels)
    _gradient_kernel,
    [Sample(_LOGITS, _ROWS, positive(*_ROWS), _ROWS, _CLASSES, _LABELS)],
    dtype=lambda logits, largest, *others: floating(logits, largest),
    effort=4,
    expansion=_gradient,
    stays_whole=True,
    float32_operands=(2, 3),
    gpu_passes=6.61,
)
