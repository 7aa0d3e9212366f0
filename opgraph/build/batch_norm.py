"""Batch normalisation over axis 1, written out in primitives, for every frontend."""

from __future__ import annotations

from opgraph.ir.tensor import Tensor
from opgraph.ops.normalization import inverse_deviation


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return vector.cast(x.dtype).reshape((-1, *[1] * (x.rank - 2)))


def batch_norm_inference(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    """Normalise with the given running statistics."""
    scale, bias, mean, variance = (per_channel(each, x) for each in (scale, bias, mean, variance))
    factor = scale * inverse_deviation(variance, epsilon)
    return (x - mean) * factor + bias


def batch_norm_training(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float,
    kept: float,
    unbiased: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise with the batch's own statistics. Gives the result and the new running statistics,
    which the caller stores with `Builder.update`.

    `kept` is the share of the old statistic in the new one: ONNX's `momentum`, and one minus
    PyTorch's. PyTorch averages the `unbiased` variance, and ONNX the population's.
    """
    scale, bias = per_channel(scale, x), per_channel(bias, x)
    axes = [0, *range(2, x.rank)]
    mean = x.mean(axes)
    centred = x - mean
    variance = observed = (centred * centred).mean(axes)
    if unbiased:
        count = x.value.size // mean.value.size
        observed = variance * count / (count - 1)

    def averaged(old: Tensor, new: Tensor) -> Tensor:
        return old * kept + new.reshape(old.shape).cast(old.dtype) * (1 - kept)

    y = centred * (scale * inverse_deviation(variance, epsilon)) + bias
    return y, averaged(running_mean, mean), averaged(running_variance, observed)
