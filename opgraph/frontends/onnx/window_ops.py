"""Converters for convolution and pooling, whose padding ONNX can state in several ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opgraph.frontends.onnx.node import OnnxNode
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


def _conv(call: OnnxNode) -> Tensor:
    x, w, bias = call[0], call[1], call.optional(2)
    y = x.apply("Conv", w, group=call.attr("group", 1), **_window(call, w.shape[2:]))
    return y if bias is None else y.apply("BiasAdd", bias, axis=1)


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
    "Conv": _conv,
    "GlobalAveragePool": lambda call: call[0].mean(range(2, call[0].rank)),
    "GlobalMaxPool": lambda call: call[0].max(range(2, call[0].rank)),
    "MaxPool": _max_pool,
}
