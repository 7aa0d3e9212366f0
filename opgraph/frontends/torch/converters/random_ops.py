"""Converters for dropout and other random operators.

All draw from the counter-based generator of `Builder.dropout`, not from PyTorch's, so that every
plan sees the same numbers. `draws.py` runs these converters to give an eager module those numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Operand, Tensor
from opgraph.ops.shapes import broadcast, require
from opgraph.ops.views import with_axis

_LEVELS = 1 << 24
"""As many as a float32 tells apart below 1."""


def _dropout(call: AtenCall, x: Tensor, ratio: float, train: bool | None) -> Tensor:
    require(0 <= ratio <= 1, f"the ratio must be between 0 and 1, but it is {ratio}.")
    return x if train is False else call.builder.dropout(x, ratio)


def _dropout_and_mask(call: AtenCall, x: Tensor, ratio: float, train: bool | None) -> list[Tensor]:
    y, ones = _dropout(call, x, ratio, train), call.tensor(1).expand(x.shape)
    if y is not x:
        node = call.builder.producer(y.value)
        assert node
        seeds = (Tensor(call.builder, value) for value in node.inputs[1:])
        ones = ones.apply("Dropout", *seeds, **node.attrs)
    return [y, ones.cast(bool)]


def _channel_dropout(call: AtenCall, x: Tensor, ratio: float, train: bool) -> Tensor:
    if not (train and ratio):
        return x
    ones = call.tensor(1).expand((*x.shape[:2], *[1] * (x.rank - 2)))
    return x * call.builder.dropout(ones, ratio)


def _words(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """32 random bits for each element. Along the last axis no two words are equal."""
    rows, columns = call.builder.dropout_seeds(tuple(shape))
    return rows.apply("Hash", columns)


def _uniform(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """From 0 up to, but without, 1."""
    return _words(call, shape).apply("Mod", _LEVELS).cast("float32") / _LEVELS


def _exponential(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """With mean 1, and never 0, because programs take its logarithm or divide by it."""
    return -(_uniform(call, shape).apply("Max", 0.5 / _LEVELS).apply("Log"))


def _normal(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """By the method of Box and Muller."""
    radius = ((1 - _uniform(call, shape)).apply("Log") * -2).apply("Sqrt")
    return call.tensor(radius * (_uniform(call, shape) * math.tau).apply("Cos"))


def _scaled_normal(
    call: AtenCall, mean: Operand, deviation: Operand, shape: Sequence[Dim] | None = None
) -> Tensor:
    """As in PyTorch, the mean and the deviation get no gradient."""
    shift, scale = (call.builder.detached(call.tensor(x)) for x in (mean, deviation))
    shape = broadcast(shift.shape, scale.shape) if shape is None else shape
    return _normal(call, shape) * scale + shift


def _bernoulli(call: AtenCall, x: Tensor, chance: Operand | None = None) -> Tensor:
    threshold = call.tensor(x if chance is None else chance, "float32")
    return call.tensor(_uniform(call, x.shape).apply("Less", threshold))


def _integers(call: AtenCall, shape: Sequence[Dim], *limits: Operand | None) -> Tensor:
    """`limits` are the end of the range, or its start and its end. No end means as far as the
    dtype counts exactly. The remainder is of 63 random bits, so its bias is negligible."""
    low, high = (0, 0, *(limits or [None]))[-2:]
    if high is None and call.dtype.kind == "f":
        high = 2 ** (np.finfo(call.dtype).nmant + 1) + 1
    elif high is None:
        high = 2 if call.dtype == bool else min(np.iinfo(call.dtype).max + 1, 2**63 - 1)
    if isinstance(low, int) and isinstance(high, int):
        require(0 < high - low < 2**63, f"it cannot draw integers from {low} up to {high}.")
    assert low is not None
    start, end = call.tensor(low, "int64"), call.tensor(high, "int64")
    upper, lower = (_words(call, shape).cast("int64").apply("Mod", 2**bits) for bits in (31, 32))
    return call.tensor((upper * 2**32 + lower).apply("Mod", end - start) + start)


def _permutation(call: AtenCall, count: Dim) -> Tensor:
    return call.tensor(_words(call, (count,)).apply("TopK", k=count)[1])


def _multinomial(call: AtenCall, weights: Tensor, count: Dim, replacement: bool) -> Tensor:
    weights = call.builder.detached(weights).cast("float32")
    if not replacement:  # each class arrives after an exponential time, and the first ones win
        return (weights / _exponential(call, weights.shape)).apply("TopK", k=count)[1]
    ends = with_axis(weights.apply("CumSum", axis=-1), weights.rank - 1)
    shape = (*weights.shape[:-1], count)
    points = with_axis(1 - _uniform(call, shape), weights.rank) * ends.max([-1])
    return ends.apply("Less", points).cast("int64").sum([-1]).reshape(shape)


def _random_leaky_relu(
    call: AtenCall, x: Tensor, noise: Tensor, low: float, high: float, train: bool, generator: None
) -> list[Tensor]:
    """The result, and the factor on each element, which PyTorch's own gradient reads."""
    if not train:
        return [x.apply("Greater", 0).apply("Where", x, x * ((low + high) / 2)), noise]
    slopes = call.tensor(_uniform(call, x.shape)) * (high - low) + low
    factors = x.apply("Greater", 0).apply("Where", 1, slopes)
    return [x * factors, factors]


CONVERTERS: Converters = {
    **dict.fromkeys(
        ("randint_like", "random"), lambda call, x, *limits: _integers(call, x.shape, *limits)
    ),
    "bernoulli": _bernoulli,
    "cauchy": lambda call, x, median, scale: call.tensor(
        ((_uniform(call, x.shape) - 0.5) * math.pi).apply("Tan") * scale + median
    ),
    "dropout": _dropout,
    "exponential": lambda call, x, rate: call.tensor(_exponential(call, x.shape) / rate),
    "feature_dropout": _channel_dropout,
    "geometric": lambda call, x, chance: call.tensor(
        (_exponential(call, x.shape) / -math.log1p(-chance)).apply("Ceil")
    ),
    "log_normal": lambda call, x, mean, std: _scaled_normal(call, mean, std, x.shape).apply("Exp"),
    "multinomial": _multinomial,
    "native_dropout": _dropout_and_mask,
    "normal": _scaled_normal,
    "normal_functional": lambda call, x, mean, std: _scaled_normal(call, mean, std, x.shape),
    "rand": lambda call, shape: call.tensor(_uniform(call, shape)),
    "rand_like": lambda call, x: call.tensor(_uniform(call, x.shape)),
    "randint": lambda call, *given: _integers(call, given[-1], *given[:-1]),
    "randn": _normal,
    "randn_like": lambda call, x: _normal(call, x.shape),
    "randperm": _permutation,
    "rrelu_with_noise_functional": _random_leaky_relu,
    "uniform": lambda call, x, low, high: call.tensor(_uniform(call, x.shape)) * (high - low) + low,
}
