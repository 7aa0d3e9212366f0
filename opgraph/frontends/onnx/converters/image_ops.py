"""Converters for the ONNX operators that resize images, or trade their space for channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.working_out import Ratio
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.resampling import resampled
from opgraph.ops.shapes import require, wrap_axis

Target = tuple[Dim, float]
"""An axis's new size, and the scale that the model states for it, or else 0."""


def _scaled(size: Dim, scale: Any) -> Target:
    require(isinstance(scale, float) and 0 < scale < np.inf, "its scales must be positive numbers.")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale)), scale
    if not (ratio := Ratio.of(scale)):
        raise ModelError(f"{size} times {scale} cannot be rounded before the size is known.")
    return size * ratio.top // ratio.bottom, scale


def _sized(old: Sequence[Any], new: Sequence[Any], policy: str) -> list[Target]:
    if policy == "stretch":
        return [(size, 0.0) for size in new]
    fixed = all(isinstance(size, int) for size in (*old, *new))
    require(fixed, "it keeps the aspect ratio only of fixed sizes.")
    choose = {"not_larger": min, "not_smaller": max}
    require(policy in choose, f"it has no policy '{policy}'.")
    scale = choose[policy](after / before for before, after in zip(old, new, strict=True))
    return [(int(scale * size + 0.5), scale) for size in old]


def _targets(call: OnnxNode, axes: Sequence[int]) -> list[Target]:
    old = [call[0].shape[axis] for axis in axes]
    scales = call.numbers(1 if call.opset < 11 or call.node.op_type == "Upsample" else 2, "scales")
    given = scales or call.numbers(3, "sizes") or ()
    require(len(given) == len(axes), f"it needs a scale or a size for each of {len(axes)} axes.")
    if scales:
        return list(map(_scaled, old, scales))
    return _sized(old, given, call.attr("keep_aspect_ratio_policy", "stretch"))


def _settings(call: OnnxNode, scale: float) -> dict[str, Any]:
    mode = call.attr("mode", "nearest").replace("bilinear", "linear")
    if call.opset < 11 or call.node.op_type == "Upsample":
        rounding = "ceil" if scale < 1 else "floor"
        return {"mode": mode, "coordinates": "asymmetric", "rounding": rounding}
    return {
        "mode": mode,
        "coordinates": call.attr("coordinate_transformation_mode", "half_pixel"),
        "rounding": call.attr("nearest_mode", "round_prefer_floor"),
        "cubic": call.attr("cubic_coeff_a", -0.75),
        "exclude_outside": bool(call.attr("exclude_outside")),
        "antialias": bool(call.attr("antialias")) and mode != "nearest",
    }


def _resize(call: OnnxNode) -> Tensor:
    x = call[0]
    axes = [wrap_axis(axis, x.rank) for axis in call.attr("axes") or range(x.rank)]
    crops = call.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = (crops and call.numbers(1, "roi")) or [0.0] * len(axes) + [1.0] * len(axes)
    steps = {}
    for index, (axis, (count, scale)) in enumerate(zip(axes, _targets(call, axes), strict=True)):
        region = tuple(roi[index :: len(axes)])
        if count != x.shape[axis] or scale not in (0, 1) or region != (0, 1):
            steps[axis] = {
                "count": count,
                "scale": scale,
                "region": region,
                **_settings(call, scale),
            }
    is_exact = x.value.is_float or call.attr("mode", "nearest") == "nearest"
    y = resampled(x if is_exact else x.cast("float32"), steps)
    if crops and (outside := call.attr("extrapolation_value")):
        shape = [size if axis in steps else 1 for axis, size in enumerate(x.shape)]
        inside = resampled(call.builder.constant(1).expand(shape), steps).apply("Greater", 0.5)
        y = inside.apply("Where", y, outside if y.value.is_float else int(outside))
    if is_exact:
        return y
    limits = np.iinfo(x.dtype)
    return y.apply("Round").apply("Max", limits.min).apply("Min", limits.max).cast(x.dtype)


def _depth_order(call: OnnxNode) -> tuple[int, ...]:
    """Where the channel and a block's row and column lie in the depth, outermost first."""
    mode = call.attr("mode", "DCR")
    require(call[0].rank == 4 and mode in ("DCR", "CRD"), "it needs rank 4, and DCR or CRD.")
    return (3, 5, 1) if mode == "DCR" else (1, 3, 5)


def _depth_to_space(call: OnnxNode) -> Tensor:
    order, block = (0, *_depth_order(call), 2, 4), call.attr("blocksize")
    batch, depth, height, width = call[0].shape
    spaced = (batch, depth // block**2, height, block, width, block)
    x = call[0].reshape([spaced[axis] for axis in order])
    moved = x.transpose([order.index(axis) for axis in range(6)])
    return moved.reshape((*spaced[:2], height * block, width * block))


def _space_to_depth(call: OnnxNode) -> Tensor:
    order, block = (0, *_depth_order(call), 2, 4), call.attr("blocksize")
    batch, depth, height, width = call[0].shape
    spaced = call[0].reshape((batch, depth, height // block, block, width // block, block))
    return spaced.transpose(order).reshape((batch, depth * block**2, *spaced.shape[2::2]))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "DepthToSpace": _depth_to_space,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _resize,
}
