"""Converters for the ONNX operators that normalise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from opgraph.build.batch_norm import batch_norm_inference, batch_norm_training, per_channel
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.record import was_training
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


def batch_norm(call: OnnxNode, as_in_pytorch: bool = False) -> Sequence[Tensor]:
    """The running statistics are measurements, not parameters.

    `as_in_pytorch` is for a layer that PyTorch would train, which averages another variance.
    """
    require(call.attr("spatial", 1), "statistics for each position are not supported.")
    for index in (3, 4):
        call.builder.frozen(call[index])
    if not (call.attr("training_mode") or as_in_pytorch):
        require(not call.wants(1), "training mode needs opset 14. Export the model in eval mode.")
        return [batch_norm_inference(*call.operands, epsilon=_epsilon(call))]
    kept, epsilon = call.attr("momentum", 0.9), _epsilon(call)
    return batch_norm_training(*call.operands, epsilon=epsilon, kept=kept, unbiased=as_in_pytorch)


def is_training(node: onnx.NodeProto, as_in_source: bool) -> bool:
    """Whether the node is a batch norm in training mode or, `as_in_source`, came from one."""
    if node.op_type != "BatchNormalization":
        return False
    says_so = any(each.name == "training_mode" and each.i for each in node.attribute)
    return says_so or (as_in_source and was_training(node))


def running_statistics(graph: onnx.GraphProto, as_in_source: bool) -> dict[str, int]:
    """The names that batch norms update in training mode, each with the number of its node's
    result that is its new value. A tensor with several readers cannot hold a statistic for each."""
    readers = Counter(name for node in graph.node for name in node.input)
    fed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    derived = {name for node in graph.node if node.input for name in node.output}
    return {
        name: result
        for node in graph.node
        if is_training(node, as_in_source)
        for result, name in enumerate(node.input[3:5], 1)
        if readers[name] == 1 and name not in derived and name not in fed
    }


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
    "BatchNormalization": batch_norm,
    "GroupNormalization": lambda call: _in_groups(call, call.attr("num_groups")),
    "InstanceNormalization": lambda call: _in_groups(call, call[0].shape[1]),
    "LayerNormalization": _layer,
    "LRN": _local_response,
    "RMSNormalization": _root_mean_square,
}
