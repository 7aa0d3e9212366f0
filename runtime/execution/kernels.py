"""Turns a compute node into calls on arrays that are fixed ahead.

A fused kernel runs block by block, so that its intermediate values never leave the cache. It
widens bfloat16 operands a block at a time, computes in float32, and rounds only what it stores.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import numpy as np

from opgraph.evaluation.evaluate import kernel_call
from opgraph.evaluation.widening import needs_widening
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import BFLOAT16, FLOAT32, widened
from opgraph.ir.graph import Graph, Node
from opgraph.ops.buffers import aligned_bytes
from opgraph.ops.fused import FUSED
from opgraph.structure.memory_plan import BLOCK_BYTES, may_overwrite
from runtime.blocks import Index, blocks
from runtime.transport.link import Call


class Scratch:
    """Buffers for the intermediate blocks of fused kernels, shared by all of them."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], np.ndarray] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def array(self, slot: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        needed = max(prod(shape) * dtype.itemsize, 1024)
        key = slot, 1 << (needed - 1).bit_length()
        if key not in self._buffers:
            self._buffers[key] = aligned_bytes(key[1])
        return np.ndarray(shape, dtype, self._buffers[key])


def kernel_calls(
    node: Node,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    scratch: Scratch,
) -> list[Call]:
    if node.op is FUSED:
        return blockwise(node.attrs["body"], [*inputs, *outputs], sizes, scratch)
    if needs_widening(node):  # tiles can cut the axis of a reduction, which blocks cannot
        in_blocks = node.is_elementwise
    else:  # any kernel but a ufunc may make temporaries
        in_blocks = node.op.blockwise and not isinstance(node.op.kernel, np.ufunc)
    if in_blocks:
        body = Graph(node.inputs, {}, (node,), {"out": node.outputs[0]})
        return blockwise(body, [*inputs, *outputs], sizes, scratch)
    return kernel_call(node, inputs, outputs, bind_attrs(node.attrs, sizes))


def _slots(body: Graph) -> dict[str, int]:
    """A scratch slot for each intermediate value. A slot is reused once its value is dead."""
    readers = Counter(value.name for node in body.nodes for value in node.inputs)
    kept = {value.name for value in body.outputs.values()}
    slots: dict[str, int] = {}
    free: list[int] = []
    for node in body.nodes:
        (result,) = node.outputs
        readers.subtract(value.name for value in node.inputs)
        dying = [v for v in dict.fromkeys(node.inputs) if v.name in slots and not readers[v.name]]
        if result.name not in kept:
            if overwritten := next((v for v in dying if may_overwrite(node, v, result)), None):
                dying.remove(overwritten)
                slots[result.name] = slots[overwritten.name]
            else:
                slots[result.name] = free.pop() if free else len(set(slots.values()))
        free += [slots[value.name] for value in dying]
    return slots


def _part(array: np.ndarray, index: Index, rank: int) -> np.ndarray:
    """The part of an array that a block of the rank-`rank` space reads, with broadcasting."""
    own = index[rank - array.ndim :] if index != (...,) else ()
    cuts = [slice(None) if size == 1 else cut for cut, size in zip(own, array.shape, strict=False)]
    return array[(*cuts, ...)]


def blockwise(
    body: Graph,
    arrays: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    scratch: Scratch,
    rows: int | None = None,
) -> list[Call]:
    """`arrays` are the body's inputs and outputs or, with `rows`, only so many rows of each."""
    values = (*body.inputs, *body.outputs.values())
    outer = {value.name: array for value, array in zip(values, arrays, strict=True)}
    shapes = [concrete(node.outputs[0].shape, sizes) for node in body.nodes]
    if rows is not None:
        shapes = [(rows, *shape[1:]) for shape in shapes]
    frame = tuple(
        map(max, zip(*shapes, *(a.shape for a in arrays if a.ndim == len(shapes[0])), strict=True))
    )
    # An axis can be cut if no node reduces it or one before it, and every result spans it.
    reduced = {axis for node in body.nodes for axis in node.reduced}
    whole = (a for a, size in enumerate(frame) if a in reduced or any(s[a] != size for s in shapes))
    limit = BLOCK_BYTES // max(widened(value.dtype).itemsize for value in body.values.values())
    slots = _slots(body)
    copies = len(body.nodes) == 1 and body.nodes[0].op.copies
    narrow = [name for name, array in outer.items() if array.dtype == BFLOAT16 and not copies]
    rounded = _rounded(body) if not copies else set()
    attrs = [bind_attrs(node.attrs, sizes) for node in body.nodes]
    calls: list[Call] = []
    for index in blocks(frame, limit, next(whole, len(frame))):
        block = {name: _part(array, index, len(frame)) for name, array in outer.items()}
        stored = {name: block[name] for name in narrow}
        for slot, name in enumerate(narrow, 1):
            block[name] = scratch.array(-slot, stored[name].shape, FLOAT32)
            if name not in body.producers:
                calls.append(partial(np.copyto, block[name], stored[name]))
        cut = () if index == (...,) else index
        lead = tuple(len(range(size)[part]) for part, size in zip(cut, frame, strict=False))
        for node, shape, bound in zip(body.nodes, shapes, attrs, strict=True):
            (result,) = node.outputs
            name = result.name
            if name in slots:
                local = lead + shape[len(lead) :]
                block[name] = scratch.array(slots[name], local, widened(result.dtype))
            calls += kernel_call(node, [block[v.name] for v in node.inputs], [block[name]], bound)
            if name in rounded:
                calls.append(partial(_round, block[name]))
            if name in stored:
                calls.append(partial(np.copyto, stored[name], block[name], casting="unsafe"))
    return calls


def _rounded(body: Graph) -> set[str]:
    """The bfloat16 results that later nodes must read as they would be stored: those that other
    kernels read too, and those that are compared, perhaps with a stored maximum."""
    return {
        name
        for name, readers in body.consumers.items()
        if name in body.producers and body.values[name].dtype == BFLOAT16
        for reader in readers
        if body.values[name] in body.outputs.values() or not reader.outputs[0].is_float
    }


def _round(array: np.ndarray) -> None:
    array[...] = array.astype(BFLOAT16)
