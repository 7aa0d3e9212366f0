"""Composites that normalise along an axis, which they keep whole. Their expansions need not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.ir.dims import product
from opgraph.ir.dtypes import widened
from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import floating
from opgraph.ops.record import Data, Operator, Precision, Sample, positive, streaming
from opgraph.ops.reductions import sum_into
from opgraph.ops.rule import Rule, all_but, broadcast_labels
from opgraph.ops.shapes import broadcast, require, with_dim, wrap_axis

_SAFE_SUM = 1e18


def _along_axis(name: str, expansion: Callable[..., Tensor], arity: int, **fields: Any) -> Operator:
    def rule(*inputs: Value, axis: int) -> Rule:
        labels = all_but(inputs[0].rank, [axis])
        return Rule([labels] * len(inputs), [labels])

    return Operator(
        name,
        lambda *inputs, axis: Type(floating(*inputs), inputs[0].shape),
        rule,
        normalize=lambda x, *others, axis=-1: {"axis": wrap_axis(axis, x.rank)},
        expansion=expansion,
        samples=[
            Sample(*[(3, 5, 7)] * arity, axis=1),
            Sample(*[Data((5, 7), 995, 1000)] * arity),
        ],
        **fields,
    )


def _softmax(x: Tensor, axis: int) -> Tensor:
    exp = (x - x.max([axis])).apply("Exp")
    return exp * exp.sum([axis]).apply("Reciprocal")


def _softmax_kernel(x: np.ndarray, *, out: np.ndarray, axis: int) -> None:
    """Subtracting the maximum costs a third of the time, and is needed only where a sum comes
    close to overflowing or vanishing."""
    total = np.empty(with_dim(x.shape, axis, 1), x.dtype)  # type: ignore[type-var]
    sum_into(np.exp(x, out=out), out=total, axes=(axis,))
    if not 1 / _SAFE_SUM < total.min() <= total.max() < _SAFE_SUM:
        np.subtract(x, x.max(axis, keepdims=True), out=out)
        sum_into(np.exp(out, out=out), out=total, axes=(axis,))
    out *= np.reciprocal(total, out=total)


def _softmax_grad(g: Tensor, y: Tensor, axis: int) -> Tensor:
    # A row that is masked throughout has NaNs, which the model removes later. They must not
    # come back through the gradient.
    y = y.apply("PositivePart")
    return (g - (g * y).sum([axis])) * y


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.max([axis])
    # The maximum's own term is left to Log1p, so that a probability near 1 keeps its digits.
    largest = shifted.apply("Equal", 0).cast(x.dtype)
    others = (shifted.apply("Exp") - largest).sum([axis]) + (largest.sum([axis]) - 1)
    return shifted - others.apply("Log1p")


SOFTMAX = _along_axis(
    "Softmax",
    _softmax,
    1,
    kernel=_softmax_kernel,
    blockwise=True,
    work=streaming(5),
    gradient=lambda g, y, x, axis: g.apply("SoftmaxGrad", y, axis=axis),
    gpu_passes=2.32,
    magnitude="at most one",
)
SOFTMAX_GRAD = _along_axis("SoftmaxGrad", _softmax_grad, 2, gpu_passes=2.07)
LOG_SOFTMAX = _along_axis(
    "LogSoftmax",
    _log_softmax,
    1,
    gradient=lambda g, y, x, axis: g - y.apply("Exp") * g.sum([axis]),
    precision=Precision.HIGH,
    gpu_passes=2.32,
)


def _layer_norm_form(x: Value, *others: Value, axis: int = -1, epsilon: float = 1e-5) -> dict:
    return {"axis": wrap_axis(axis, x.rank), "epsilon": epsilon}


def _layer_norm_type(x: Value, scale: Value, bias: Value, axis: int, epsilon: float) -> list[Type]:
    fits = broadcast(x.shape, scale.shape, bias.shape) == x.shape
    require(fits, "scale and bias must broadcast to the input's shape.")
    statistic = Type(widened(floating(x, scale, bias)), x.shape[:axis] + (1,) * (x.rank - axis))
    return [x.type, statistic, statistic]


def _row_rule(inputs: Sequence[Value], outputs: int, axis: int) -> Rule:
    shape = inputs[0].shape

    def rows(value: Value) -> list[int | None]:
        labels = broadcast_labels(value.shape, shape)
        return [None if label is None or label >= axis else label for label in labels]

    return Rule([rows(value) for value in inputs], [rows(inputs[0])] * outputs)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, ...]:
    axes = range(axis, x.rank)
    mean = x.mean(axes)
    centred = x - mean
    variance = (centred * centred).mean(axes)
    return centred * inverse_deviation(variance, epsilon) * scale + bias, mean, variance


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return (variance + epsilon).apply("Sqrt").apply("Reciprocal")


def _layer_norm_grad(
    g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and that of the scale before it is summed over rows."""
    axes = range(axis, x.rank)
    inverse = inverse_deviation(variance, epsilon)
    normal = (x - mean) * inverse
    scaled = g * scale
    of_scale = g * normal
    along = normal * (scaled * normal).mean(axes)
    return (scaled - scaled.mean(axes) - along) * inverse, of_scale


def _layer_norm_gradient(
    g: Sequence[Any], y: Sequence[Tensor], x: Tensor, scale: Tensor, bias: Tensor, **attrs: Any
) -> tuple[Tensor, ...]:
    (of_y, of_mean, of_variance), (_, mean, variance) = g, y
    of_x, of_scale = of_y.apply("LayerNormGrad", x, scale, mean, variance, **attrs)
    count = product(x.shape[attrs["axis"] :])
    if of_mean is not None:
        of_x += of_mean / count
    if of_variance is not None:
        of_x += of_variance * 2 / count * (x - mean)
    return of_x, of_scale, of_y


LAYER_NORM = Operator(
    "LayerNorm",  # gives the result, the mean and the population variance
    _layer_norm_type,
    lambda *inputs, axis, epsilon: _row_rule(inputs, 3, axis),
    normalize=_layer_norm_form,
    expansion=_layer_norm,
    gradient=_layer_norm_gradient,
    gpu_passes=1.32,
    samples=[Sample((3, 5, 7), (7,), (7,)), Sample((5, 3, 4), (3, 4), (), axis=1)],
)
LAYER_NORM_GRAD = Operator(
    "LayerNormGrad",
    lambda g, *others, axis, epsilon: [g.type, g.type],
    lambda *inputs, axis, epsilon: _row_rule(inputs, 2, axis),
    normalize=_layer_norm_form,
    expansion=_layer_norm_grad,
    float32_operands=(3, 4),
    gpu_passes=1.59,
    samples=[Sample((5, 7), (5, 7), (7,), (5, 1), positive(5, 1))],
)


def _rms_norm_type(x: Value, scale: Value, axis: int, epsilon: float) -> list[Type]:
    require(
        broadcast(x.shape, scale.shape) == x.shape, "scale must broadcast to the input's shape."
    )
    return _layer_norm_type(x, scale, scale, axis, epsilon)[:2]


def _rms_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    inverse = inverse_deviation((x * x).mean(range(axis, x.rank)), epsilon)
    return x * inverse * scale, inverse


def _rms_norm_grad(
    g: Tensor, x: Tensor, scale: Tensor, inverse: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and that of the scale before it is summed over rows."""
    normal = x * inverse
    of_scale = g * normal
    along = normal * (of_scale * scale).mean(range(axis, x.rank))
    return (g * scale - along) * inverse, of_scale


def _rms_norm_gradient(
    g: Sequence[Any], y: Sequence[Tensor], x: Tensor, scale: Tensor, **attrs: Any
) -> tuple[Tensor, Tensor]:
    (of_y, of_inverse), (_, inverse) = g, y
    of_x, of_scale = of_y.apply("RMSNormGrad", x, scale, inverse, **attrs)
    if of_inverse is not None:
        count = x.value.size // inverse.value.size
        of_x -= of_inverse * inverse * inverse * inverse / count * x
    return of_x, of_scale


RMS_NORM = Operator(
    "RMSNorm",  # gives the result, and one over the root of the mean square plus epsilon
    _rms_norm_type,
    lambda *inputs, axis, epsilon: _row_rule(inputs, 2, axis),
    normalize=_layer_norm_form,
    expansion=_rms_norm,
    gradient=_rms_norm_gradient,
    gpu_passes=1.25,
    samples=[Sample((3, 5, 7), (7,)), Sample((5, 3, 4), (3, 4), axis=1)],
)
RMS_NORM_GRAD = Operator(
    "RMSNormGrad",
    lambda g, *others, axis, epsilon: [g.type, g.type],
    lambda *inputs, axis, epsilon: _row_rule(inputs, 2, axis),
    normalize=_layer_norm_form,
    expansion=_rms_norm_grad,
    float32_operands=(3,),
    gpu_passes=1.86,
    samples=[Sample((5, 7), (5, 7), (7,), positive(5, 1))],
)
