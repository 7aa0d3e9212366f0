"""Stores the values of products in a profile's tiled formats, and gives each collective a kernel.

Each rewritten node is followed by a conversion back to the default format. A reader that wants
the tiles looks through that conversion, and those that nobody reads are dropped.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.ir.box import Box, coordinate, whole_box
from opgraph.ir.graph import Graph, Node, Phase, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import COLLECTIVES, KEEP_FIRST, LOCAL_SLICE, RECEIVE, SEND
from opgraph.ops.elementwise import CAST
from opgraph.ops.tile_formats import DEFAULT, Format, format_named
from passes.program.constants import constant_names
from strategy.layouts.device_profiles import (
    PROFILES,
    Kernel,
    Transfer,
    product_formats,
    profile_named,
    select,
)
from strategy.layouts.layout import Mesh


def select_formats(graph: Graph, mesh: Mesh, profile: str) -> Graph:
    if profile_named(profile) == PROFILES["cpu"]:
        return graph
    result = rewrite(graph, _Selection(graph, mesh, profile).rule)
    return graph if result is graph else replace(result, nodes=result.needed_for(result.results))


def _shards_optimizer(graph: Graph) -> bool:
    """Whether a trained weight or its update moves between devices."""
    state = set(graph.updates)
    for node in graph.nodes:
        moves = node.op in (*COLLECTIVES, LOCAL_SLICE, KEEP_FIRST, CAST)
        if node.inputs[0].name in state if moves else node.origin.phase == Phase.UPDATE:
            if node.op in COLLECTIVES:
                return True
            state.update(value.name for value in node.outputs)
    return False


def _joined(outer: Box, inner: Box) -> Box:
    """A box with the dimensions of both."""
    return Box(
        outer.factors + inner.factors, outer.starts + inner.starts, outer.extents + inner.extents
    )


def _stacked(label: Box, buffer: Box) -> Box:
    """Buffers end to end along their axis 0, one for each element of `label`."""
    first, *rest = buffer.factors
    return replace(_joined(label, buffer), factors=(label.factored_shape + first, *rest))


def _members(transfer: Transfer) -> tuple[Box, Box]:
    """A dimension with an element for each member: this rank's part of it, and all of it."""
    sizes = tuple(transfer.mesh[axis] for axis in transfer.axes)
    mine = Box((sizes,), tuple(map(coordinate, transfer.axes)), (1,) * len(sizes))
    return mine, Box((sizes,), (0,) * len(sizes), sizes)


def _buffer_boxes(transfer: Transfer, stored: Format) -> tuple[Box, Box]:
    """The `have` and `want` of a collective that moves raw buffers."""
    have, want = transfer.have, transfer.want
    if transfer.op in ("AllGather", "ReduceScatter"):
        buffer = whole_box(stored.device_shape(transfer.piece_and_whole[0].shape))
        piece, whole = (_stacked(label, buffer) for label in _members(transfer))
        return (piece, whole) if transfer.op == "AllGather" else (whole, piece)
    # A tiled buffer cannot be cut. The start of its box identifies it, if members differ in that.
    moved = [index for index, start in enumerate(have.starts) if start != want.starts[index]]
    sizes = tuple(have.factored_shape[index] for index in moved)
    largest = whole_box(stored.device_shape(have.global_shape))

    def labelled(box: Box) -> Box:
        label = Box((sizes,), tuple(box.starts[index] for index in moved), (1,) * len(moved))
        return _stacked(label, replace(largest, extents=stored.device_shape(box.shape)))

    return labelled(have), labelled(want)


def _run(
    x: Tensor, transfer: Transfer, kernel: Kernel, boxes: tuple[Box, Box], attrs: dict[str, Any]
) -> Tensor:
    """Add the collective, with whatever its kernel needs to carry the dtype of `x`."""
    have, want = boxes
    reduces_locally, as_words = kernel.op != transfer.op, kernel.dtype != transfer.dtype
    if reduces_locally:
        reduction = attrs.pop("reduction")
        have, want = map(_joined, _members(transfer), boxes)
    x = x.reshape(have.shape)
    if as_words:
        x = x.apply("ToWords", word=kernel.dtype.name)
        have, want = (_joined(box, whole_box(x.shape[-1:])) for box in (have, want))
    attrs |= {"have": have, "want": want}
    if kernel.op == RECEIVE.name:
        x = x.apply(SEND.name, **attrs)
    x = x.apply(kernel.op, **attrs)
    if as_words:
        x = x.apply("FromWords", dtype=transfer.dtype.name)
    return x.apply("CombineTerms", reduction=reduction) if reduces_locally else x


class _Selection:
    def __init__(self, graph: Graph, mesh: Mesh, profile: str) -> None:
        self._mesh, self._profile = mesh, profile
        self._constants = constant_names(graph)
        self._parallel_optimizer = _shards_optimizer(graph)
        self._buffers: dict[tuple[str, Format], Tensor] = {}

    def rule(self, b: Rewriter, node: Node) -> Replacement:
        if node.op in COLLECTIVES:
            return None if node.op is SEND else self._collective(b, node)
        formats = product_formats(node.op.name, node.outputs[0].rank, self._profile)
        if formats is None:
            return None
        pairs = zip(node.inputs, formats[:-1], strict=True)
        result = b.apply(
            f"Tiled{node.op.name}",
            *(self._buffer(b, node, value, stored) for value, stored in pairs),
            formats=tuple(each.name for each in formats),
            shapes=tuple(value.shape for value in node.inputs + node.outputs),
            **node.attrs,
        )
        return self._converted_back(b, node, result, formats[-1])

    def _collective(self, b: Rewriter, node: Node) -> Replacement:
        """A Receive is rewritten together with its Send."""
        (operand,) = (b.producer(node.inputs[0], SEND.name) or node).inputs
        conversion = b.producer(operand, "FromFormat")
        transfer = Transfer(
            node.op.name,
            operand.dtype,
            format_named(conversion.attrs["format"]) if conversion else DEFAULT,
            self._mesh,
            node.attrs["axes"],
            node.attrs["have"],
            node.attrs["want"],
            self._parallel_optimizer,
        )
        kernel, attrs = select(transfer, self._profile), dict(node.attrs)
        if kernel.format is DEFAULT:
            if kernel.dtype == operand.dtype:
                return None
            return _run(Tensor(b, operand), transfer, kernel, (transfer.have, transfer.want), attrs)
        buffer = self._buffer(b, node, operand, kernel.format)
        boxes = _buffer_boxes(transfer, kernel.format)
        result = _run(buffer, transfer, kernel, boxes, attrs | {"format": kernel.format.name})
        result = result.reshape(kernel.format.device_shape(transfer.want.shape))
        return self._converted_back(b, node, result, kernel.format)

    def _buffer(self, b: Rewriter, reader: Node, value: Value, stored: Format) -> Tensor:
        """`value` in a tiled format. No conversion is made twice."""
        if (key := (value.name, stored)) not in self._buffers:
            once = reader.origin.once or value.name in self._constants
            with b.naming(f"{value.name}/ToFormat", replace(reader.origin, once=once)):
                self._buffers[key] = Tensor(b, value).apply("ToFormat", format=stored.name)
        return self._buffers[key]

    def _converted_back(self, b: Rewriter, node: Node, buffer: Tensor, stored: Format) -> Tensor:
        with b.naming(f"{node.name}/FromFormat", node.origin):
            result = buffer.apply("FromFormat", format=stored.name, shape=node.outputs[0].shape)
        self._buffers[result.value.name, stored] = buffer
        return result
