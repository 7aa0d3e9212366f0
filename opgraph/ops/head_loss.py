"""A model's head and its cross-entropy in one kernel, which never holds all of the logits.

The pass `chunk-loss` puts this operator into lowered programs. It works on a slice of the rows at a
time, and leaves out those whose label is ignored. The logits of a row are

    z = scale * (x @ w + bias),  or, with a cap,  cap * tanh(z).

Its operands are `x`, `w`, the class of each column, the labels, and then those that the attribute
`operands` names: the `bias`, and the cotangent `g` of each row's loss. It gives the two sums of
CrossEntropySums, and then the gradients of the operands that `gradients` names. All
of these are float32 or wider.

If the classes are split along the mesh `axes`, the ranks there exchange two numbers for each row of
a slice. The two sums and the gradient of `x` are then terms of a sum over those ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import widened
from opgraph.ir.graph import Node, Type, Value
from opgraph.ops.cross_entropy import IGNORED, check_labels
from opgraph.ops.record import Matrices, Operator
from opgraph.ops.shapes import require

_BLOCK_CLASSES = 4096
"""numpy widens the weights, and adds to their gradient, for this many classes at a time."""

Combine = Callable[[np.ndarray, str], np.ndarray]
"""Gives the "max" or the "sum" of an array over the ranks that split the classes."""


def slicing(rows: int, most: int) -> tuple[int, int]:
    """How many slices some rows need, and the rows of the largest if they are about equal."""
    count = -(-rows // most)
    return count, -(-rows // max(count, 1))


def _infer(
    x: Value,
    w: Value,
    classes: Value,
    labels: Value,
    *extras: Value,
    transposed: bool,
    operands: tuple[str, ...],
    gradients: tuple[str, ...],
    **attrs: Any,
) -> list[Type]:
    given = {"x": x, "w": w, **dict(zip(operands, extras, strict=True))}
    rows, matrix = (x.shape[0], 1), w.shape[:: -1 if transposed else 1]
    require(matrix == (*x.shape[1:], *classes.shape), "it needs one column of weights per class.")
    require(labels.shape == given.get("g", labels).shape == rows, "it needs one label per row.")
    require(given.get("bias", classes).shape == classes.shape, "it needs one bias per class.")
    shapes = [rows, rows, *(given[name].shape for name in gradients)]
    return [Type(widened(x.dtype), shape) for shape in shapes]


def head_loss(
    x: np.ndarray,
    w: np.ndarray,
    classes: np.ndarray,
    labels: np.ndarray,
    *extras: np.ndarray,
    out: Sequence[np.ndarray],
    size: int,
    transposed: bool,
    scale: float,
    cap: float | None,
    slice_rows: int,
    operands: tuple[str, ...],
    gradients: tuple[str, ...],
    axes: tuple[int, ...],
    combine: Combine = lambda own, reduction: own,
) -> None:
    check_labels(labels, size)
    given, (totals, margins) = dict(zip(operands, extras, strict=True)), out[:2]
    of, wide = dict(zip(gradients, out[2:], strict=True)), totals.dtype
    totals.fill(1)
    for array in out[1:]:
        array.fill(0)
    columns = np.full(size, -1)
    columns[classes] = np.arange(len(classes))
    blocks = [slice(at, at + _BLOCK_CLASSES) for at in range(0, len(classes), _BLOCK_CLASSES)]

    def matrix(block: slice) -> np.ndarray:
        return (w[block].T if transposed else w[:, block]).astype(wide, copy=False)

    counted = np.flatnonzero(labels != IGNORED)
    count, most = slicing(len(counted), slice_rows)
    buffer = np.empty((most, len(classes)), wide)
    for rows in np.array_split(counted, count) if count else ():
        part, z = x[rows].astype(wide, copy=False), buffer[: len(rows)]
        for block in blocks:
            np.matmul(part, matrix(block), out=z[:, block])
        if "bias" in given:
            z += given["bias"].astype(wide)
        if scale != 1:
            z *= scale
        if cap is not None:
            slope = np.square(np.tanh(z, out=z))
            np.subtract(1, slope, out=slope)
            z *= cap
        z -= combine(z.max(1, keepdims=True), "max")
        column = columns[labels[rows, 0]]
        here = np.flatnonzero(column >= 0)
        margins[rows[here], 0] = -z[here, column[here]]
        totals[rows] = np.exp(z, out=z).sum(1, keepdims=True)
        if not gradients:
            continue
        total = combine(totals[rows], "sum")
        z[here, column[here]] -= total[here, 0]
        z *= given["g"][rows].astype(wide) * (scale * (cap or 1)) / total
        if cap is not None:
            z *= slope
        if "x" in of:
            of["x"][rows] = sum(z[:, block] @ matrix(block).T for block in blocks)
        for block in blocks if "w" in of else ():
            if transposed:
                of["w"][block] += z[:, block].T @ part
            else:
                of["w"][:, block] += part.T @ z[:, block]
        if "bias" in of:
            of["bias"] += z.sum(0)


def _matrices(node: Node) -> Matrices:
    """One product gives the logits, and one more each gradient but that of the bias."""
    (rows, width), (classes,) = (concrete(node.inputs[at].shape, {}) for at in (0, 2))
    products = 1 + len({"x", "w"}.intersection(node.attrs["gradients"]))
    return Matrices(products, rows, width, classes)


HEAD_LOSS = Operator("HeadLoss", _infer, kernel=head_loss, product=_matrices)
