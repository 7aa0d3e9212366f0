"""The converter for Pad: along each axis, a Concat of the tensor and its two margins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require, with_dim, wrap_axis


def _margin(call: OnnxNode, x: Tensor, axis: int, width: Dim, before: bool) -> Tensor:
    mode, size = call.attr("mode", "constant"), x.shape[axis]
    shape = with_dim(x.shape, axis, width)
    if mode == "constant":
        value = call.optional(2) or call.builder.constant(call.attr("value", 0), x.dtype)
        return value.reshape(()).expand(shape)
    if mode == "edge":
        require(size != 0, f"axis {axis} is empty, so it has no edge.")
        return x.apply("Slice", axis=axis, start=0 if before else size - 1, count=1).expand(shape)
    require(mode in ("reflect", "wrap"), f"it has no mode '{mode}'.")
    period = size if mode == "wrap" else 2 * size - 2
    require(call.builder.at_most(1, period), f"axis {axis} is too short to {mode}.")
    steps = call.builder.apply("Range", shape=(width,), start=-width if before else size)
    phase = steps.apply("Mod", period)
    return x.apply(
        "Gather", phase if mode == "wrap" else phase.apply("Min", period - phase), axis=axis
    )


def _pad(call: OnnxNode) -> Tensor:
    x, pads, at_most = call[0], call.numbers(1, "pads"), call.builder.at_most
    axes = [wrap_axis(axis, x.rank) for axis in call.numbers(3, "axes") or range(x.rank)]
    require(len(pads) == 2 * len(axes), f"it needs two pads for each of {len(axes)} axes.")
    for index, axis in enumerate(axes):
        low, high = pads[index :: len(axes)]
        start, end = (0 if at_most(0, width) else -width for width in (low, high))
        count = x.shape[axis] - start - end  # a negative pad cuts
        if not at_most(0, count):
            require(call.attr("mode", "constant") == "constant", f"it cuts all of axis {axis}.")
            x = _margin(call, x, axis, x.shape[axis] + low + high, True)
            continue
        if count != x.shape[axis]:
            x = x.apply("Slice", axis=axis, start=start, count=count)
        before, after = (
            [] if width == 0 else [_margin(call, x, axis, width, side)]
            for width, side in ((low + start, True), (high + end, False))
        )
        if before or after:
            x = call.builder.apply("Concat", *before, x, *after, axis=axis)
    return x


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"Pad": _pad}
