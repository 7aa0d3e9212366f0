"""The kernels that a HeadLoss node runs for each slice of its rows, and the memory that they take.

No label counts as ignored, since a plan must serve any batch.
"""

from __future__ import annotations

from typing import NamedTuple

from opgraph.build.builder import Builder
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node
from opgraph.ops.head_loss import slicing
from opgraph.ops.record import nbytes

SMALL_KERNELS = 12
"""In each slice, those that work on one number for each row."""


class Slices(NamedTuple):
    """Of a node whose shapes are bound."""

    number: int
    kernels: tuple[Node, ...]
    """The large ones of one slice."""
    exchanges: int
    """The AllReduces of each slice, if the classes are split."""
    exchanged_bytes: int
    scratch_bytes: int


def slices_of(node: Node) -> Slices:
    (rows, width), attrs, b = concrete(node.inputs[0].shape, {}), node.attrs, Builder()
    number, rows = slicing(rows, attrs["slice_rows"])
    narrow, wide, transposed = node.inputs[0].dtype, node.outputs[0].dtype, attrs["transposed"]
    x, w = b.input("x", (rows, width), narrow), b.input("w", node.inputs[1].shape, narrow)
    logits = x.apply("MatMul", w, transpose_b=transposed)
    z = logits.cast(wide)
    is_capped, is_scaled = attrs["cap"] is not None, attrs["scale"] != 1
    for _ in range(("bias" in attrs["operands"]) + is_scaled + 5 * is_capped):
        z = -z
    z = (z - z.max([1])).apply("Exp")
    total = z.sum([1])
    wider = nbytes(z.value) * (narrow != wide)
    if attrs["gradients"]:
        z * total  # It is rounded as it is written over the logits.
    if "x" in attrs["gradients"]:
        logits.apply("MatMul", w, transpose_b=not transposed)
    if "w" in attrs["gradients"]:
        left, right = (logits, x) if transposed else (x, logits)
        term = left.apply("MatMul", right, transpose_a=True)
        if narrow != wide:  # Otherwise the product adds to the sum as it writes.
            term.apply("Accumulate", dtype=wide.name)
            wider = max(wider, nbytes(term.value))
    scratch = nbytes(logits.value) + wider + is_capped * nbytes(z.value)
    exchanges = (2 if attrs["gradients"] else 1) if attrs["axes"] else 0
    return Slices(number, b.finish({}).nodes, exchanges, nbytes(total.value), scratch)
