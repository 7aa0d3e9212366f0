"""Computes a large gradient of a small batch in bands, and updates each band while it is cached.

A weight's gradient is a product over the batch. If the batch is small, writing that product to
memory and reading it back takes as long as computing it. So the backward pass only copies the two
thin operands, and the update multiplies them. The copies and the band lie in the memory that is set
aside for the gradient, so the step's memory plan stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Graph, Node
from opgraph.ops.fused import FUSED
from opgraph.ops.matmul import MATMUL
from runtime.execution.kernels import Scratch, blockwise
from runtime.transport.link import Call

_BAND_BYTES = 2 << 20
_LEAST_ROWS = 128
"""BLAS packs the right operand again for each band, which costs little beside this many rows."""
_LARGEST_BATCH = 128
"""With more, the product's time goes into arithmetic, and bands only slow it down."""


class Bands(NamedTuple):
    """What runs in place of a product and of the update that reads it."""

    product: Node
    update: Node
    copies: list[Call]
    """These run where the product stands."""
    turns: list[tuple[Node, list[Call]]]
    """These run where the update stands. Each comes with the node whose work it does."""


def thin_gradients(
    graph: Graph, arrays: Mapping[str, np.ndarray], sizes: Mapping[str, int], scratch: Scratch
) -> Iterator[Bands]:
    """`arrays` has the array of every value."""
    for gradient in dict.fromkeys(graph.gradients.values()):
        product, whole = graph.producers.get(gradient.name), arrays[gradient.name]
        update = _only_update(graph, product, arrays) if product else None
        if not (product and update):
            continue
        a, b = (
            arrays[value.name].T if product.attrs[name] else arrays[value.name]
            for value, name in zip(product.inputs, ("transpose_a", "transpose_b"), strict=True)
        )
        rows = max(_LEAST_ROWS, _BAND_BYTES // max(whole[:1].nbytes, 1))
        band = whole[:rows]
        if len(b) > _LARGEST_BATCH or 2 * band.size + a.size + b.size >= whole.size:
            continue
        left, right, _ = np.split(whole[rows:].reshape(-1), [a.size, a.size + b.size])
        left, right = left.reshape(a.shape), right.reshape(b.shape)
        turns: list[tuple[Node, list[Call]]] = []
        for start in range(0, len(whole), rows):
            cut = slice(start, start + rows)
            out = band[: len(left[cut])]
            parts = [
                out if value == gradient else arrays[value.name][cut if value.rank else ...]
                for value in (*update.inputs, *update.outputs)
            ]
            turns.append((product, [partial(np.matmul, left[cut], right, out=out)]))
            turns.append((update, blockwise(update.attrs["body"], parts, sizes, scratch, len(out))))
        copies: list[Call] = [partial(np.copyto, left, a), partial(np.copyto, right, b)]
        yield Bands(product, update, copies, turns)


def _only_update(graph: Graph, product: Node, arrays: Mapping[str, np.ndarray]) -> Node | None:
    """The elementwise kernel that alone reads this product of two matrices, if there is one."""
    result = product.outputs[0]
    matrices = all(x.rank == 2 and x.dtype != BFLOAT16 for x in (*product.inputs, result))
    if product.op is not MATMUL or not matrices or product.origin.once:
        return None
    readers = graph.consumers[result.name]
    is_result = result in (*graph.outputs.values(), *graph.updates.values())
    if is_result or len(readers) != 1 or (update := readers[0]).op is not FUSED:
        return None
    body, whole = update.attrs["body"], arrays[result.name]
    fits = (
        all(node.is_elementwise and node.outputs[0].shape == result.shape for node in body.nodes)
        and all(value.shape in (result.shape, ()) for value in update.inputs)
        and not any(np.may_share_memory(whole, arrays[value.name]) for value in update.outputs)
    )
    return update if fits else None
