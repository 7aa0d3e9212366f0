"""Converters for activations, and for Dropout."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.record import metadata
from opgraph.ir.tensor import Tensor
from opgraph.ops.activations import softplus


def _clip(call: OnnxNode) -> Tensor:
    """PyTorch exports clamp, hardtanh and relu6 as Clip. Only clamp has a slope at its bounds."""
    source = metadata(call.node, "pkg.torch.onnx.fx_node")
    x, slope = call[0], not re.search(r"aten\.(hardtanh|relu6)", source)
    for index, name in ((1, "min"), (2, "max")):
        if (bound := call.optional(index) or call.attr(name)) is not None:
            x = x.apply("Clamp", bound, upper=name == "max", slope_at_bound=slope)
    return x


def _dropout(call: OnnxNode) -> list[Tensor]:
    x, b = call[0], call.builder
    ratio = call.number(2, "training_mode") and call.number(1, "ratio", 0.5)
    if not ratio:
        return [x, b.constant(1, "bool" if call.opset >= 10 else x.dtype).expand(x.shape)]
    seeds = b.dropout_seeds(x.shape, call.attr("seed", 0))
    y, factors = (each.apply("Dropout", *seeds, ratio=ratio) for each in (x, b.constant(1)))
    return [y, factors.apply("Greater", 0)]


def _if_negative(x: Tensor, instead: Tensor) -> Tensor:
    return x.apply("Greater", 0).apply("Where", x, instead)


def _elu(x: Tensor, alpha: float) -> Tensor:
    """An Exp that overflowed in the branch not taken would make the gradient NaN."""
    negative = x.apply("Greater", 0).apply("Where", 0, x)
    return _if_negative(x, (negative.apply("Exp") - 1) * alpha)


def _shrink(x: Tensor, bias: float, threshold: float) -> Tensor:
    wide = x if x.value.is_float else x.cast("float64")
    moved = wide - wide.apply("Sign") * bias
    return wide.apply("Abs").apply("Greater", threshold).apply("Where", moved, 0).cast(x.dtype)


def _gelu(call: OnnxNode, x: Tensor) -> Tensor:
    return x.apply("Gelu", approximate=call.attr("approximate", "none"))


def _gated_gelu(call: OnnxNode) -> Tensor:
    """In float32, 1 + erf keeps fewer digits of a negative gate than ONNX's tests ask for."""
    return _gelu(call, call[0].cast("float64")).cast(call[0].dtype) * call[1]


def _swish(call: OnnxNode) -> Tensor:
    return call[0] * (call[0] * call.attr("alpha", 1.0)).apply("Sigmoid")


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).apply("Relu").apply("Clamp", 1, upper=True, slope_at_bound=False)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Celu": lambda call: _elu(call[0] / (alpha := call.attr("alpha", 1.0)), 1) * alpha,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": lambda call: _elu(call[0], call.attr("alpha", 1.0)),
    "GeGLU": _gated_gelu,
    "Gelu": lambda call: _gelu(call, call[0]),
    "HardSigmoid": lambda call: _hard_sigmoid(
        call[0], call.attr("alpha", 0.2), call.attr("beta", 0.5)
    ),
    "HardSwish": lambda call: call[0] * _hard_sigmoid(call[0], 1 / 6, 0.5),
    "LeakyRelu": lambda call: _if_negative(call[0], call[0] * call.attr("alpha", 0.01)),
    "Mish": lambda call: call[0] * softplus(call[0]).apply("Tanh"),
    "PRelu": lambda call: _if_negative(call[0], call[0] * call[1]),
    "Selu": lambda call: (
        _elu(call[0], call.attr("alpha", 1.6732632)) * call.attr("gamma", 1.050701)
    ),
    "Shrink": lambda call: _shrink(call[0], call.attr("bias", 0.0), call.attr("lambd", 0.5)),
    "Softplus": lambda call: softplus(call[0]),
    "Softsign": lambda call: call[0] / (call[0].apply("Abs") + 1),
    "SwiGLU": lambda call: _swish(call) * call[1],
    "Swish": _swish,
    "ThresholdedRelu": lambda call: (
        call[0].apply("Greater", call.attr("alpha", 1.0)).apply("Where", call[0], 0)
    ),
}
