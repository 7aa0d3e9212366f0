"""Converters for the operators that normalise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.build.batch_norm import batch_norm_inference, batch_norm_training, per_channel
from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.dims import Dim, product
from opgraph.ir.tensor import Tensor
from opgraph.ops.normalization import inverse_deviation


def _softmax(op: str) -> Callable[..., Tensor]:
    return lambda call, x, dim, *ignored: call.tensor(x).apply(op, axis=dim)


def zero_if_masked(weights: Tensor, bias: Tensor, axis: int) -> Tensor:
    """A softmax, with zeros in each row whose `bias` is minus infinity throughout. Other NaNs stay,
    since they show a fault."""
    return bias.max([axis]).apply("Equal", -math.inf).apply("Where", 0, weights)


def _safe_softmax(call: AtenCall, x: Tensor, dim: int, *ignored: Any) -> Tensor:
    x = call.tensor(x)
    return zero_if_masked(x.apply("Softmax", axis=dim), x, dim)


def _layer_norm(
    call: AtenCall,
    x: Tensor,
    shape: Sequence[Dim],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *ignored: Any,
) -> list[Tensor]:
    """The result, the mean and the inverse deviation. Only the first has a gradient."""
    scale, shift = call.tensor(weight or 1), call.tensor(bias or 0)
    y, mean, variance = x.apply("LayerNorm", scale, shift, axis=-len(shape), epsilon=epsilon)
    return [y, *map(call.builder.detached, (mean, inverse_deviation(variance, epsilon)))]


def _rms_norm(
    call: AtenCall, x: Tensor, shape: Sequence[Dim], weight: Tensor | None, epsilon: float | None
) -> Tensor:
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    y = x * inverse_deviation((x * x).mean(range(-len(shape), 0)), epsilon)
    return y * weight if weight else y


def _group_norm(
    call: AtenCall,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *ignored: Any,
) -> Tensor:
    rows = x.reshape((x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    y = rows.apply("LayerNorm", 1, 0, epsilon=epsilon)[0].reshape(x.shape)
    y = y * per_channel(weight, x) if weight else y
    return y + per_channel(bias, x) if bias else y


def _batch_norm(
    call: AtenCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor | None]:
    """The result, two statistics that only PyTorch's own gradient reads, and the new running mean
    and variance."""
    ones, zeros = (call.tensor(value).expand(x.shape[1:2]) for value in (1, 0))
    operands = x, weight or ones, bias or zeros, mean or zeros, variance or ones
    if not training:
        return [batch_norm_inference(*operands, epsilon=epsilon), None, None, mean, variance]
    y, *running = batch_norm_training(*operands, epsilon=epsilon, kept=1 - momentum, unbiased=True)
    return [y, None, None, *running]


CONVERTERS: Converters = {
    **dict.fromkeys(("_log_softmax", "log_softmax.int"), _softmax("LogSoftmax")),
    **dict.fromkeys(("_softmax", "softmax.int"), _softmax("Softmax")),
    "_native_batch_norm_legit.no_stats": lambda call, x, weight, bias, *rest: _batch_norm(
        call, x, weight, bias, None, None, *rest
    ),
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda call, x, weight, bias, mean, variance, *rest: (
        _batch_norm(call, x, weight, bias, mean, variance, False, *rest)
    ),
    "_safe_softmax": _safe_softmax,
    "group_norm": _group_norm,
    "layer_norm": lambda *given: _layer_norm(*given)[0],
    "native_group_norm": lambda call, x, weight, bias, n, c, size, groups, epsilon: [
        _group_norm(call, x, groups, weight, bias, epsilon)
    ],
    "native_layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
