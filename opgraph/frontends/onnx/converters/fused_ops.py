"""Converters for the fused operators that onnxruntime's optimizer writes, other than attention.

They become the plain operators that they stand for. Our own passes fuse those again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from onnx import helper

from opgraph.frontends.onnx.converters import activation_ops, math_ops, shape_ops, window_ops
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.converters.norm_ops import layer_norm, root_mean_square_norm
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require

_EPSILON = 1e-12


def _with_bias(call: OnnxNode, x: Tensor, index: int) -> Tensor:
    return x + call[index] if call.optional(index) else x


def _skip_layer_norm(call: OnnxNode) -> list[Tensor]:
    total = _with_bias(call, call[0], 4) + call[1]
    epsilon = call.attr("epsilon", _EPSILON)
    return [*layer_norm(total, call[2], call.optional(3), -1, epsilon), total]


def _skip_simplified_layer_norm(call: OnnxNode) -> list[Tensor]:
    total = _with_bias(call, call[0], 3) + call[1]
    y, inverse = root_mean_square_norm(total, call[2], -1, call.attr("epsilon", _EPSILON))
    return [y, call.builder.constant(0, y.dtype).expand(inverse.shape), inverse, total]


def _embed_layer_norm(call: OnnxNode) -> list[Tensor]:
    """Its second result is each row's length without padding, which Attention takes as a mask."""
    ids, b = call[0], call.builder
    positions = call.optional(8) or b.apply("Range", shape=ids.shape[1:])
    total = call[2].apply("Gather", ids) + call[3].apply("Gather", positions)
    if call.optional(1):
        total = total + call[4].apply("Gather", call[1])
    y = layer_norm(total, call[5], call[6], -1, call.attr("epsilon", _EPSILON))[0]
    if mask := call.optional(7):
        return [y, mask.apply("Equal", 1).cast("int32").sum([1]).reshape(ids.shape[:1]), total]
    return [y, b.constant(0, "int32").expand(ids.shape[:1]), total]


def _fused_matmul(call: OnnxNode) -> Tensor:
    """`transBatch` says that an operand's rows are its first axis."""
    a, b = (
        x.transpose([*range(1, x.rank - 1), 0, x.rank - 1]) if call.attr(f"transBatch{name}") else x
        for x, name in zip(call.operands, "AB", strict=True)
    )
    y = math_ops.multiply(a, b, call.attr("transA", 0), call.attr("transB", 0) and b.rank > 1)
    return y if (alpha := call.attr("alpha", 1.0)) == 1 else y * alpha


def _gelu(approximate: str) -> Callable[[OnnxNode], Tensor]:
    return lambda call: _with_bias(call, call[0], 1).apply("Gelu", approximate=approximate)


def _quick_gelu(call: OnnxNode) -> Tensor:
    x, alpha = call[0], call.attr("alpha", 1.702)
    return x.apply("Silu") if alpha == 1 else x * (x * alpha).apply("Sigmoid")


def _activated(call: OnnxNode, y: Tensor, parameters: Mapping[str, float]) -> Tensor:
    """`y` after the standard operator that the node names, which has these attributes."""
    op = call.attr("activation", "Identity")
    converters = activation_ops.CONVERTERS | math_ops.CONVERTERS | shape_ops.CONVERTERS
    require(op in converters, f"its activation {op} is not supported.")
    node = helper.make_node(op, [], [], **parameters)  # type: ignore[arg-type]
    return converters[op](replace(call, node=node, inputs=[y]))


def _fused_gemm(call: OnnxNode) -> Tensor:
    named = {name: call.attr(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _activated(call, math_ops.CONVERTERS["Gemm"](call), named)


def _fused_conv(call: OnnxNode) -> Tensor:
    names = ("min", "max") if call.attr("activation") == "Clip" else ("alpha", "beta")
    named = dict(zip(names, call.attr("activation_params", ()), strict=False))
    return _activated(call, _with_bias(call, window_ops.CONVERTERS["Conv"](call), 3), named)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "SimplifiedLayerNormalization": lambda call: root_mean_square_norm(
        call[0], call[1], call.attr("axis", -1), call.attr("epsilon", 1e-5)
    ),
    "com.microsoft.BiasGelu": _gelu("none"),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.FastGelu": _gelu("tanh"),
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.Gelu": _gelu("none"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified_layer_norm,
}
