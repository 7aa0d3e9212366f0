"""Converters for the ONNX operators that normalise."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from opgraph.build.batch_norm import batch_norm_inference, batch_norm_training, per_channel
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.dims import Dim, product
from opgraph.ir.tensor import Tensor
from opgraph.names import some_of
from opgraph.ops.normalization import inverse_deviation
from opgraph.ops.shapes import require, wrap_axis

logger = logging.getLogger(__name__)


def _softmax(call: OnnxNode) -> Tensor:
    x, op = call[0], call.node.op_type
    if call.opset >= 13:
        return x.apply(op, axis=call.attr("axis", -1))
    # Older opsets normalise over the axis and all that follow it.
    axis = wrap_axis(call.attr("axis", 1), x.rank)
    return x.reshape((*x.shape[:axis], product(x.shape[axis:]))).apply(op).reshape(x.shape)


def _epsilon(call: OnnxNode) -> float:
    return call.attr("epsilon", 1e-5)


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float
) -> list[Tensor]:
    """The result, the mean and the inverse of the deviation."""
    y, mean, variance = x.apply("LayerNorm", scale, bias or 0, axis=axis, epsilon=epsilon)
    return [y, mean, inverse_deviation(variance, epsilon)]


def _layer(call: OnnxNode) -> list[Tensor]:
    return layer_norm(call[0], call[1], call.optional(2), call.attr("axis", -1), _epsilon(call))


def root_mean_square_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> list[Tensor]:
    """The result, and the inverse of the root."""
    inverse = inverse_deviation((x * x).mean(range(wrap_axis(axis, x.rank), x.rank)), epsilon)
    return [(x * inverse).cast(scale.dtype) * scale, inverse]


def _root_mean_square(call: OnnxNode) -> Tensor:
    return root_mean_square_norm(call[0], call[1], call.attr("axis", -1), _epsilon(call))[0]


def _batch(call: OnnxNode) -> Sequence[Tensor]:
    """The running statistics are measurements, not parameters."""
    require(call.attr("spatial", 1), "statistics for each position are not supported.")
    for index in (3, 4):
        call.builder.frozen(call[index])
    if not call.attr("training_mode"):
        require(not call.wants(1), "training mode needs opset 14. Export the model in eval mode.")
        return [batch_norm_inference(*call.operands, epsilon=_epsilon(call))]
    kept = call.attr("momentum", 0.9)
    return batch_norm_training(*call.operands, epsilon=_epsilon(call), kept=kept, unbiased=False)


def running_statistics(graph: onnx.GraphProto) -> dict[str, int]:
    """The names that BatchNormalization nodes update in training mode, each with the number of
    its node's result that is its new value.

    Exporters merge equal tensors, such as the zeros of fresh layers. One that has several readers
    cannot hold a statistic for each of them, so it stays as it is.
    """
    readers = Counter(name for node in graph.node for name in node.input)
    found = {
        name: result
        for node in graph.node
        if node.op_type == "BatchNormalization"
        and any(each.name == "training_mode" and each.i for each in node.attribute)
        for result, name in enumerate(node.input[3:5], 1)
    }
    fed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    derived = {name for node in graph.node if node.input for name in node.output}
    shared = [name for name in found if name in derived or readers[name] > 1]
    if shared:
        logger.warning(
            "training will not update the running statistics %s, which are not tensors of their "
            "own layer alone. Export the model once its layers' statistics differ.",
            some_of(shared),
        )
    return {name: result for name, result in found.items() if name not in {*shared, *fed}}


def _in_groups(call: OnnxNode, groups: Dim) -> Tensor:
    x = call[0]
    require(call[1].shape == x.shape[1:2], "it needs a scale per channel, as from opset 21 on.")
    rows = x.reshape((x.shape[0], groups, -1))
    normal = rows.apply("LayerNorm", 1, 0, epsilon=_epsilon(call))[0].reshape(x.shape)
    return normal * per_channel(call[1], x) + per_channel(call[2], x)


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
