"""Converters for the ONNX operators that normalise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraph.frontends.onnx.node import OnnxNode
from opgraph.ir.dims import Dim, product
from opgraph.ir.tensor import Tensor
from opgraph.ops.normalization import inverse_deviation
from opgraph.ops.shapes import require, wrap_axis


def _softmax(call: OnnxNode) -> Tensor:
    x, op = call[0], call.node.op_type
    if call.opset >= 13:
        return x.apply(op, axis=call.attr("axis", -1))
    # Older opsets normalise over the axis and all that follow it.
    axis = wrap_axis(call.attr("axis", 1), x.rank)
    return x.reshape((*x.shape[:axis], product(x.shape[axis:]))).apply(op).reshape(x.shape)


def _epsilon(call: OnnxNode) -> float:
    return call.attr("epsilon", 1e-5)


def _layer(call: OnnxNode) -> list[Tensor]:
    axis, epsilon = call.attr("axis", -1), _epsilon(call)
    bias = call.optional(2) or 0
    y, mean, variance = call[0].apply("LayerNorm", call[1], bias, axis=axis, epsilon=epsilon)
    return [y, mean, inverse_deviation(variance, epsilon)]


def _root_mean_square(call: OnnxNode) -> Tensor:
    x, scale = call[0], call[1]
    square = (x * x).mean(range(wrap_axis(call.attr("axis", -1), x.rank), x.rank))
    return (x * inverse_deviation(square, _epsilon(call))).cast(scale.dtype) * scale


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.cast(x.dtype).reshape((-1, *[1] * (x.rank - 2)))


def _batch(call: OnnxNode) -> list[Tensor]:
    """The running statistics are measurements, not parameters."""
    x, running = call[0], [call.builder.frozen(call[index]) for index in (3, 4)]
    scale, bias, mean, variance = (_per_channel(each, x) for each in call.operands[1:])
    if not call.attr("training_mode"):
        require(not call.wants(1), "training mode needs opset 14. Export the model in eval mode.")
        factor = scale * inverse_deviation(variance, _epsilon(call))
        return [(x - mean) * factor + bias]
    axes, kept = [0, *range(2, x.rank)], call.attr("momentum", 0.9)
    mean = x.mean(axes)
    centred = x - mean
    variance = (centred * centred).mean(axes)
    averages = (
        old * kept + new.reshape(old.shape).cast(old.dtype) * (1 - kept)
        for old, new in zip(running, (mean, variance), strict=True)
    )
    return [centred * (scale * inverse_deviation(variance, _epsilon(call))) + bias, *averages]


def _in_groups(call: OnnxNode, groups: Dim) -> Tensor:
    x = call[0]
    require(call[1].shape == x.shape[1:2], "it needs a scale per channel, as from opset 21 on.")
    rows = x.reshape((x.shape[0], groups, -1))
    normal = rows.apply("LayerNorm", 1, 0, epsilon=_epsilon(call))[0].reshape(x.shape)
    return normal * _per_channel(call[1], x) + _per_channel(call[2], x)


def _local_response(call: OnnxNode) -> Tensor:
    """The window slides over the channels, as if they were the first spatial axis."""
    x, size = call[0], call.attr("size")
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], -1))
    sums = squares.apply("SumPool", kernel=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0))
    base = sums.reshape(x.shape) * (call.attr("alpha", 1e-4) / size) + call.attr("bias", 1.0)
    return x * base.apply("Pow", -call.attr("beta", 0.75))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "BatchNormalization": _batch,
    "GroupNormalization": lambda call: _in_groups(call, call.attr("num_groups")),
    "InstanceNormalization": lambda call: _in_groups(call, call[0].shape[1]),
    "LayerNormalization": _layer,
    "LRN": _local_response,
    "RMSNormalization": _root_mean_square,
}
