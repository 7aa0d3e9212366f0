"""Converters for convolution and pooling, whose padding ONNX can state in several ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opgraph.build.transposed_conv import conv_transpose
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.windows import window_form


def _window(call: OnnxNode, kernel: Sequence[Any], round_up: bool = True) -> dict[str, Any]:
    """Strides, dilations and explicit pads. `ceil_mode` becomes more padding at the end."""
    x, mode = call[0], call.attr("auto_pad", "NOTSET")
    form = window_form(x.rank, call.attr("strides"), call.attr("dilations"), call.attr("pads"))
    pads: list[Any] = list(form["pads"])
    spatial = x.rank - 2
    for axis, size in enumerate(x.shape[2:]):
        stride, span = form["strides"][axis], (kernel[axis] - 1) * form["dilations"][axis] + 1
        low, high = pads[axis], pads[spatial + axis]
        if mode.startswith("SAME"):
            total = ((size + stride - 1) // stride - 1) * stride + span - size
            total = total if call.builder.at_most(0, total) else 0
            low = total // 2 if mode == "SAME_UPPER" else total - total // 2
            high = total - low
        elif round_up and call.attr("ceil_mode"):
            last = (size + low + high - span + stride - 1) // stride * stride
            # A window that would start in the padding at the end does not count.
            if call.builder.at_most(last, size + low - 1):
                high = last + span - size - low
        pads[axis], pads[spatial + axis] = low, high
    return {**form, "pads": pads}


def convolved(call: OnnxNode, x: Tensor, w: Tensor) -> Tensor:
    return x.apply("Conv", w, group=call.attr("group", 1), **_window(call, w.shape[2:]))


def _with_bias(call: OnnxNode, y: Tensor) -> Tensor:
    return y.apply("BiasAdd", call[2], axis=1) if call.optional(2) else y


def _crops(call: OnnxNode, form: Mapping[str, Any]) -> list[int]:
    """What a transposed convolution cuts from its full result. A stated shape overrides `pads`."""
    x, w, mode, spatial = call[0], call[1], call.attr("auto_pad", "NOTSET"), call[0].rank - 2
    crops, wanted = list(form["pads"]), call.attr("output_shape", [])[-spatial:]
    for axis, added in enumerate(call.attr("output_padding") or [0] * spatial):
        if wanted or mode.startswith("SAME"):
            size, stride = x.shape[2 + axis], form["strides"][axis]
            full = (size - 1) * stride + (w.shape[2 + axis] - 1) * form["dilations"][axis] + 1
            total = full + added - (wanted[axis] if wanted else size * stride)
            require(isinstance(total, int), "its output_shape fits only an image of fixed size.")
            cut = max(total, 0)
            crops[axis] = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
            crops[spatial + axis] = (total if wanted else cut) - crops[axis]
        crops[spatial + axis] -= added
    return crops


def _conv_transpose(call: OnnxNode) -> Tensor:
    form = window_form(call[0].rank, *map(call.attr, ("strides", "dilations", "pads")))
    settings = call.attr("group", 1), form["strides"], form["dilations"], _crops(call, form)
    return _with_bias(call, conv_transpose(call[0], call[1], *settings))


def _max_pool(call: OnnxNode) -> Tensor:
    require(not call.wants(1), "its Indices output is not supported.")
    kernel = call.attr("kernel_shape")
    return call[0].apply("MaxPool", kernel=kernel, **_window(call, kernel))


def _average_pool(call: OnnxNode) -> Tensor:
    x, kernel = call[0], call.attr("kernel_shape")
    window, spatial = _window(call, kernel), x.shape[2:]
    total, uncounted = x.apply("SumPool", kernel=kernel, **window), window["pads"]
    if call.attr("count_include_pad"):  # but never the padding that `ceil_mode` adds
        counted = _window(call, kernel, round_up=False)["pads"]
        spatial = tuple(size + sum(counted[a :: len(kernel)]) for a, size in enumerate(spatial))
        uncounted = [every - some for every, some in zip(uncounted, counted, strict=True)]
    if not any(uncounted):
        return total / math.prod(kernel)
    ones = call.builder.constant(1, x.dtype).expand((1, 1, *spatial))
    return total / ones.apply("SumPool", kernel=kernel, **{**window, "pads": uncounted})


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "AveragePool": _average_pool,
    "Conv": lambda call: _with_bias(call, convolved(call, call[0], call[1])),
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda call: call[0].mean(range(2, call[0].rank)),
    "GlobalMaxPool": lambda call: call[0].max(range(2, call[0].rank)),
    "MaxPool": _max_pool,
}
