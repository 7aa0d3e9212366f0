"""Matrix products, batched with broadcasting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opgraph.ir.dims import Shape, concrete, evaluate, product
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Matrices, Operator, Sample, Work, touched_bytes
from opgraph.ops.rule import Rule, broadcast_labels
from opgraph.ops.shapes import broadcast, common_dtype, require

_THIN = 32


def _matrix(value: Value, transposed: bool) -> Shape:
    return value.shape[-2:][:: -1 if transposed else 1]


def _form(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> dict:
    return {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}


def _infer(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Type:
    require(a.rank >= 2 and b.rank >= 2, "both operands need rank 2 or more.")
    (m, k), (inner, n) = _matrix(a, transpose_a), _matrix(b, transpose_b)
    require(k == inner, f"the inner sizes {k} and {inner} differ.")
    return Type(common_dtype((a, b)), (*broadcast(a.shape[:-2], b.shape[:-2]), m, n))


def _rule(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Rule:
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    return Rule(
        [
            [*broadcast_labels(a.shape[:-2], batch), *("km" if transpose_a else "mk")],
            [*broadcast_labels(b.shape[:-2], batch), *("nk" if transpose_b else "kn")],
        ],
        [[*range(len(batch)), *"mn"]],
        order=[*range(len(batch)), *"mkn"],
    )


def _kernel(
    a: np.ndarray, b: np.ndarray, *, out: np.ndarray, transpose_a: bool, transpose_b: bool
) -> None:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if b.ndim == 2 and a.ndim > 2:  # one GEMM, not one per matrix of the batch
        rows = math.prod(a.shape[:-1])
        a, out = a.reshape(rows, a.shape[-1]), out.reshape(rows, out.shape[-1], copy=False)
    if transpose_b and out.ndim == 2 and _THIN * len(out) <= min(b.shape):
        # BLAS packs a large transposed matrix a third faster on the left than on the right.
        out[...] = (b.T @ a.T).T
    else:
        np.matmul(a, b, out=out)


def _times(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return a.apply("MatMul", b, transpose_a=transpose_a, transpose_b=transpose_b)


def _rows(x: Tensor) -> Tensor:
    return x.reshape((product(x.shape[:-1]), x.shape[-1]))


def _gradient(
    g: Tensor, y: Tensor, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool
) -> tuple[Tensor, Tensor]:
    of_a = _times(b, g, transpose_b, True) if transpose_a else _times(g, b, False, not transpose_b)
    if b.rank == 2 and not transpose_a:  # let the product sum over the batch too
        a, g = _rows(a), _rows(g)
    of_b = _times(g, a, True, transpose_a) if transpose_b else _times(a, g, not transpose_a, False)
    return of_a, of_b


def product_work(node: Node, multiplies: Any) -> Work:
    """Matrix products also pack their operands, which dominates when they are thin."""
    return Work(2.0 * evaluate(multiplies, {}), touched_bytes(node))


def _matrices(node: Node) -> Matrices:
    a, b, (*outer, m, n) = (concrete(value.shape, {}) for value in node.inputs + node.outputs)
    batch, transposed = math.prod(outer), node.attrs["transpose_a"]
    if len(b) == 2 and not transposed:  # one tall matrix, not a batch
        batch, m = 1, batch * m
    return Matrices(batch, m, a[-2 if transposed else -1], n, (a[-1], b[-1], n))


MATMUL = Operator(
    "MatMul",
    _infer,
    _rule,
    _kernel,
    normalize=_form,
    gradient=_gradient,
    product=_matrices,
    samples=[
        Sample((5, 7), (7, 3)),
        Sample((3, 5, 7), (4, 7), transpose_b=True),
        Sample((3, 7, 5), (7, 2), transpose_a=True),
        Sample((2, 1, 7, 5), (3, 2, 7), transpose_a=True, transpose_b=True),
    ],
)
