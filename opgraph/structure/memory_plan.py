"""Decides where each value of a bound program lives: liveness, aliasing and in-place writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opgraph.build.rewrite import as_tuple
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Graph, Node, Section, Value
from opgraph.ops.buffers import ALIGNMENT
from opgraph.ops.collectives import ALL_REDUCE, SEND, WAIT
from opgraph.ops.fused import FUSED
from opgraph.ops.optimizers import OPTIMIZERS

BLOCK_BYTES = 128 << 10
"""A fused kernel works on about this much of each value at a time."""


@dataclass(eq=False)
class Block:
    """Memory that holds one value, its views, and whatever is later written over it."""

    nbytes: int
    first: int
    last: int
    argument: str = ""
    """The input or weight whose array this is; empty for a block in the arena."""
    offset: int = 0


def views_of(node: Node, inputs: Sequence[np.ndarray], sizes: Mapping[str, int]) -> tuple:
    """What a view node shows of its inputs, perhaps not yet in the shape of its outputs."""
    if node.op is SEND:
        return (inputs[0],)
    assert node.op.view
    return as_tuple(node.op.view(*inputs, **bind_attrs(node.attrs, sizes)))


def is_view(node: Node) -> bool:
    return node.op.view is not None or node.op is SEND


def may_overwrite(node: Node, source: Value, result: Value) -> bool:
    """Whether the node is done with each element of `source` when it writes that of `result`."""
    steps = node.attrs["body"].nodes if node.op is FUSED else (node,)
    writer = next(index for index, step in enumerate(steps) if result in step.outputs)
    read_later = any(source in step.inputs for step in steps[writer + 1 :])
    is_optimizer = node.origin.section == Section.UPDATE and node.op in OPTIMIZERS
    by_element = steps[writer].is_elementwise or is_optimizer
    return source.type == result.type and by_element and not read_later


@lru_cache(maxsize=1024)
def _without_data(
    shape: tuple[int, ...], dtype: np.dtype, order: tuple[int, ...] | None
) -> np.ndarray:
    """An array with the strides of a dense one, and no memory. It must never be read."""
    order = order or tuple(range(len(shape)))
    inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    strides = [dtype.itemsize * prod(shape[axis] for axis in axes) for axes in inner]
    return as_strided(np.empty(1, dtype), shape, strides, writeable=False)


def _reshaped(view: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """None if that shape needs a copy."""
    try:
        return view.reshape(shape, copy=False)
    except ValueError:
        return None


class MemoryPlan:
    """`own` has the block of every value that some node writes. The others are views."""

    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, int],
        orders: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`orders` has the axes, outermost first, of each value that is not stored row by row."""
        self._graph, self._sizes, self._orders = graph, sizes, orders or {}
        self.shapes = {name: concrete(v.shape, sizes) for name, v in graph.values.items()}
        self.own: dict[str, Block] = {}
        self.updated_in_place: set[str] = set()
        """The weights into which a node writes their new values."""
        self._base: dict[str, Block] = {}
        self._contiguous: set[str] = set()
        self._find_lifetimes()
        self._write_in_place()
        self._arena = [block for block in dict.fromkeys(self.own.values()) if not block.argument]

    def place(self) -> int:
        """Give the blocks their offsets. Returns the arena's size."""
        return _place(self._arena)

    def _nbytes(self, value: Value) -> int:
        return prod(self.shapes[value.name]) * value.dtype.itemsize

    def _find_lifetimes(self) -> None:
        """Whether a view needs a copy depends on strides, so it is tried on arrays without data."""
        graph = self._graph
        arrays: dict[str, np.ndarray] = {}
        # AllReduce cuts its operand into ranges, so a strided view is copied for it.
        reduced = {node.inputs[0].name for node in graph.nodes if node.op is ALL_REDUCE}

        def allocate(value: Value, index: int, argument: str = "") -> None:
            self._base[value.name] = self.own[value.name] = Block(
                self._nbytes(value), index, index, argument
            )
            shape = self.shapes[value.name]
            arrays[value.name] = _without_data(shape, value.dtype, self._orders.get(value.name))

        for value in graph.arguments:
            allocate(value, -1, value.name)
        for index, node in enumerate(graph.nodes):
            for value in node.inputs:
                self._base[value.name].last = index
            if not is_view(node):
                for value in node.outputs:
                    allocate(value, index)
                continue
            views = views_of(node, [arrays[value.name] for value in node.inputs], self._sizes)
            for value, view in zip(node.outputs, views, strict=True):
                shown = _reshaped(view, self.shapes[value.name])
                if shown is None or (value.name in reduced and not shown.flags.c_contiguous):
                    allocate(value, index)
                else:
                    arrays[value.name] = shown
                    constant = Block(0, index, index, value.name)
                    self._base[value.name] = (
                        self._base[node.inputs[0].name] if node.inputs else constant
                    )
        kept = [value for node in graph.nodes if node.origin.once for value in node.outputs]
        for value in kept:
            self._base[value.name].first = -1
        for value in (*graph.outputs.values(), *graph.updates.values(), *kept):
            self._base[value.name].last = len(graph.nodes)
        self._keep_for_all_micro_batches()
        self._contiguous = {name for name, array in arrays.items() if array.flags.c_contiguous}

    def _keep_for_all_micro_batches(self) -> None:
        """What the setup section makes for the micro-batches must outlast the last of them."""
        nodes = self._graph.nodes
        if repeated := [i for i, node in enumerate(nodes) if node.origin.section.is_repeated]:
            for block in self._base.values():
                if block.first < repeated[0] <= block.last:
                    block.last = max(block.last, repeated[-1] + 1)

    def _fills_block(self, value: Value) -> bool:
        return (
            value.name in self._contiguous and self._nbytes(value) == self._base[value.name].nbytes
        )

    def _write_in_place(self) -> None:
        """An update goes straight into its weight, and other results over an input that dies."""
        states = {value.name: self.own[name] for name, value in self._graph.updates.items()}
        for node in self._graph.nodes:
            if node.op is WAIT and node.outputs[0].name in states:
                states[node.inputs[0].name] = states[node.outputs[0].name]
        moved: dict[Block, Block] = {}
        for index, node in enumerate(self._graph.nodes):
            readers: dict[Block, set[Value]] = {}
            for value in node.inputs:
                block = self._base[value.name]
                readers.setdefault(moved.get(block, block), set()).add(value)
            for result in node.outputs:
                if result.name not in self.own or node.origin.once:
                    continue
                reusable = [
                    block
                    for block, (source, *others) in readers.items()
                    if block.last == index
                    and not others
                    and self._fills_block(source)
                    and may_overwrite(node, source, result)
                ]
                state = states.get(result.name)
                if state and (state.last < index or state in reusable):
                    target = state
                    self.updated_in_place.add(state.argument)
                elif spare := [block for block in reusable if not block.argument]:
                    target = spare[0]
                else:
                    continue
                block = self.own[result.name]
                readers.pop(target, None)
                target.last = block.last
                moved[block] = self.own[result.name] = target


def _place(blocks: list[Block]) -> int:
    """Give each block, largest first, the lowest offset that is free for all of its life."""
    blocks.sort(key=lambda block: -block.nbytes)
    first, last = np.array([(b.first, b.last) for b in blocks], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(blocks)), np.int64)
    for count, block in enumerate(blocks):
        size = -(-block.nbytes // ALIGNMENT) * ALIGNMENT
        coexisting = np.flatnonzero((first[:count] <= block.last) & (last[:count] >= block.first))
        coexisting = coexisting[np.argsort(starts[coexisting])]
        floors = np.concatenate([[0], np.maximum.accumulate(ends[coexisting])])
        gaps = np.flatnonzero(starts[coexisting] - floors[:-1] >= size)
        block.offset = int(floors[gaps[0] if gaps.size else -1])
        starts[count], ends[count] = block.offset, block.offset + size
    return int(ends.max(initial=0))
