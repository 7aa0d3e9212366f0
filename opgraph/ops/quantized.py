"""Operators on quantised values, which stay 8 bits wide, or narrower, on the devices."""

from __future__ import annotations

import math

import numpy as np

from opgraph.ir.graph import Node, Type, Value
from opgraph.ops.matmul import product_work
from opgraph.ops.record import Data, Operator, Sample, Work, nbytes, streaming
from opgraph.ops.rule import Rule, broadcast_labels
from opgraph.ops.shapes import broadcast, require

_EXACT_TERMS = 256
"""So many products of two numbers within ±255 add up exactly in float32."""


def _product_type(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Type:
    for x, zero, inner in (a, a_zero, -1), (b, b_zero, -2):
        require(x.rank >= 2, "both operands need rank 2 or more.")
        require(x.dtype.name in ("int8", "uint8"), "it needs integers of 8 bits.")
        require(zero.dtype == x.dtype, "a zero point needs its operand's dtype.")
        fits = broadcast(x.shape, zero.shape) == x.shape and (1, 1, *zero.shape)[inner] == 1
        require(fits, "a zero point must be one number, or one for each row or column.")
    require(a.shape[-1] == b.shape[-2], f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ.")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    return Type(np.dtype("int32"), (*batch, a.shape[-2], b.shape[-1]))


def _product_rule(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Rule:
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    operands = [[*broadcast_labels(x.shape[:-2], batch), *own] for x, own in ((a, "mk"), (b, "kn"))]
    zeros = [
        [
            None if n == 1 else label
            for n, label in zip(zero.shape, labels[len(labels) - zero.rank :], strict=True)
        ]
        for zero, labels in zip((a_zero, b_zero), operands, strict=True)
    ]
    lead = range(len(batch))
    return Rule([*operands, *zeros], [[*lead, *"mn"]], order=[*lead, *"mkn"])


def _product(
    a: np.ndarray, b: np.ndarray, a_zero: np.ndarray, b_zero: np.ndarray, *, out: np.ndarray
) -> None:
    """BLAS has no integers. It multiplies floats, a part of the inner axis at a time."""
    out.fill(0)
    for start in range(0, a.shape[-1], _EXACT_TERMS):
        part = slice(start, start + _EXACT_TERMS)
        left = np.subtract(a[..., part], a_zero, dtype="float32")
        right = np.subtract(b[..., part, :], b_zero, dtype="float32")
        if b.ndim == 2:  # one GEMM, not one per matrix of the batch
            left = left.reshape(math.prod(a.shape[:-1]), left.shape[-1])
        out += (left @ right).astype("int32").reshape(out.shape)


def _product_work(node: Node) -> Work:
    flops, streamed = product_work(node, node.outputs[0].size * node.inputs[0].shape[-1])
    return Work(flops, streamed + 8 * sum(map(nbytes, node.inputs)))


def _unpacked_type(x: Value, bits: int, signed: bool) -> Type:
    require(x.dtype == np.uint8 and bits in (1, 2, 4), "it cuts bytes into 1, 2 or 4 bits.")
    return Type(np.dtype("int8" if signed else "uint8"), (*x.shape, 8 // bits))


def _unpack(x: np.ndarray, *, out: np.ndarray, bits: int, signed: bool) -> None:
    """A field is shifted to the top of its byte and back, which extends its sign."""
    for field in range(8 // bits):
        raised = np.multiply(x, 1 << (8 - bits * (field + 1)), dtype="uint8").view(out.dtype)
        np.right_shift(raised, 8 - bits, out=out[..., field])


def _bytes(*shape: int, signed: bool = False) -> Data:
    return Data(shape, -128, 128, "int8") if signed else Data(shape, 0, 256, "uint8")


INTEGER_MATMUL = Operator(
    "IntegerMatMul",  # (a - a_zero) @ (b - b_zero), exactly, in int32
    _product_type,
    _product_rule,
    _product,
    work=_product_work,
    samples=[
        Sample(_bytes(3, 5, 7), _bytes(7, 4, signed=True), _bytes(), _bytes(4, signed=True)),
        Sample(_bytes(2, 3, 600), _bytes(2, 600, 2), _bytes(2, 3, 1), _bytes(1)),
    ],
)
UNPACK_BITS = Operator(
    "UnpackBits",  # the fields of each byte, the lowest first, along a new last axis
    _unpacked_type,
    lambda x, bits, signed: Rule([range(x.rank)], [[*range(x.rank), None]]),
    _unpack,
    work=streaming(8),
    samples=[Sample(_bytes(5, 3), bits=4, signed=True), Sample(_bytes(7), bits=2, signed=False)],
)
