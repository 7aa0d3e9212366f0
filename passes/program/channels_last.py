"""Stores images with their channels last, around 2-D convolutions whose weights are constant.

Each rewritten node is followed by a Transpose back, which is a view. A reader that can take the
channels last looks through it, and those that nobody reads are dropped. A bias, a residual and a
ReLU that follow a convolution become part of its kernel.
"""

from __future__ import annotations

from dataclasses import replace

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.ir.box import coordinates
from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import FLOAT32
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops import winograd
from opgraph.ops.channels_last import (
    CHANNELS_LAST_CONV,
    PREPARE_CONV_WEIGHT,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
)
from opgraph.ops.windows import Window
from passes.program.constants import constant_names
from strategy.layouts.layout import Mesh

_WINDOW = ("strides", "dilations", "pads")


def channels_last(graph: Graph, mesh: Mesh) -> Graph:
    result = rewrite(graph, _Conversion(graph, mesh).rule)
    return graph if result is graph else replace(result, nodes=result.needed_for(result.results))


class _Conversion:
    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self._graph, self._constants = graph, constant_names(graph)
        self._sizes = {**graph.sizes, **coordinates(mesh, 0)}
        self._results = set(graph.results)
        self._converted: dict[str, Tensor] = {}
        """For each value that a Transpose back makes, the tensor with its channels last."""
        self._read_once: set[str] = set()

    def rule(self, b: Rewriter, node: Node) -> Replacement:
        if len(node.outputs) != 1 or node.outputs[0].rank != 4 or node.origin.once:
            return None
        if node.op.name == "Conv":
            result = self._conv(b, node)
        elif any(value.name in self._converted for value in node.inputs):
            result = self._in_conv(b, node) or self._follower(b, node)
        else:
            return None
        if result is None:
            return None
        back, (old,) = result.transpose(TO_CHANNELS_FIRST), node.outputs
        self._converted[back.value.name] = result
        if len(self._graph.consumers.get(old.name, ())) == 1 and old not in self._results:
            self._read_once.add(back.value.name)
        return back

    def _last(self, b: Rewriter, value: Value) -> Tensor:
        """`value` with its channels last, as an operand that is broadcast to an image."""
        if value.name in self._converted or not value.rank:
            return self._converted.get(value.name, Tensor(b, value))
        image = Tensor(b, value).reshape((1,) * (4 - value.rank) + value.shape)
        return image.transpose(TO_CHANNELS_LAST)

    def _conv(self, b: Rewriter, node: Node) -> Tensor | None:
        x, w = node.inputs
        if node.attrs["group"] != 1 or w.name not in self._constants or w.dtype != FLOAT32:
            return None
        attrs = {name: node.attrs[name] for name in _WINDOW}
        image, weight, result = (concrete(v.shape, self._sizes) for v in (x, w, *node.outputs))
        pays = winograd.pays(image, weight, result, Window(weight[2:], **attrs), prepared=True)
        with b.naming(f"{node.name}/Prepare", replace(node.origin, once=True)):
            prepared = b.apply(PREPARE_CONV_WEIGHT, Tensor(b, w), for_winograd=pays)
        operands = self._last(b, x), Tensor(b, w), prepared
        return b.apply(CHANNELS_LAST_CONV, *operands, relu=False, **attrs)

    def _in_conv(self, b: Rewriter, node: Node) -> Tensor | None:
        """The convolution that makes an operand of `node`, made again with the work of `node`."""
        is_bias = node.op.name == "BiasAdd" and node.attrs["axis"] == 1
        is_residual = node.op.name == "Add" and len({v.type for v in node.inputs}) == 1
        if not (is_bias or is_residual or node.op.name == "Relu"):
            return None
        for value in node.inputs:
            is_free = value.name in self._read_once and node.inputs.count(value) == 1
            conv = is_free and b.producer(self._last(b, value).value, CHANNELS_LAST_CONV.name)
            if conv and not conv.attrs["relu"] and conv.origin.when == node.origin.when:
                others = (each for each in node.inputs if each != value)
                addends = [Tensor(b, each) if is_bias else self._last(b, each) for each in others]
                attrs = {**conv.attrs, "relu": not addends}
                with b.naming(f"{conv.name}/{node.op.name}", conv.origin):
                    return b.apply(conv.op, *b.tensors(conv.inputs), *addends, **attrs)
        return None

    def _follower(self, b: Rewriter, node: Node) -> Tensor | None:
        """`node` on images with their channels last, if it can take those."""
        name, attrs = node.op.name, node.attrs
        if name in ("MaxPool", "SumPool"):  # The channels become a third spatial axis.
            x = self._last(b, node.inputs[0])
            window = {key: (*attrs[key], 1) for key in ("kernel", "strides", "dilations")}
            pads = (*attrs["pads"][:2], 0, *attrs["pads"][2:], 0)
            y = x.reshape((x.shape[0], 1, *x.shape[1:])).apply(name, pads=pads, **window)
            return y.reshape((y.shape[0], *y.shape[2:]))
        if name == "BiasAdd":
            axis = TO_CHANNELS_FIRST[attrs["axis"]]
            return self._last(b, node.inputs[0]).apply(name, Tensor(b, node.inputs[1]), axis=axis)
        if name in ("Concat", "Slice"):
            attrs = {**attrs, "axis": TO_CHANNELS_FIRST[attrs["axis"]]}
        elif not node.is_elementwise or node.op.localize:  # The latter knows its axes.
            return None
        return b.apply(node.op, *(self._last(b, value) for value in node.inputs), **attrs)
