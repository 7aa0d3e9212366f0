"""Converters for dropout and other random operators.

All draw from the counter-based generator of `Builder.dropout`, not from PyTorch's, so that every
plan sees the same numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Operand, Tensor

_LEVELS = 1 << 24
"""As many as a float32 tells apart below 1."""


def _dropout(call: AtenCall, x: Tensor, ratio: float, train: bool | None) -> Tensor:
    return x if train is False else call.builder.dropout(x, ratio)


def _channel_dropout(call: AtenCall, x: Tensor, ratio: float, train: bool) -> Tensor:
    if not (train and ratio):
        return x
    ones = call.tensor(1).expand((*x.shape[:2], *[1] * (x.rank - 2)))
    return x * call.builder.dropout(ones, ratio)


def _uniform(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """From 0 up to, but without, 1."""
    rows, columns = call.builder.dropout_seeds(tuple(shape))
    return rows.apply("Hash", columns).apply("Mod", _LEVELS).cast("float32") / _LEVELS


def _normal(call: AtenCall, shape: Sequence[Dim]) -> Tensor:
    """By the method of Box and Muller."""
    radius = ((1 - _uniform(call, shape)).apply("Log") * -2).apply("Sqrt")
    return call.tensor(radius * (_uniform(call, shape) * math.tau).apply("Cos"))


def _bernoulli(call: AtenCall, x: Tensor, chance: Operand | None = None) -> Tensor:
    threshold = call.tensor(x if chance is None else chance, "float32")
    return call.tensor(_uniform(call, x.shape).apply("Less", threshold))


CONVERTERS: Converters = {
    "bernoulli": _bernoulli,
    "dropout": _dropout,
    "feature_dropout": _channel_dropout,
    "native_dropout": lambda *given: [_dropout(*given)],
    "normal_functional": lambda call, x, mean, deviation: _normal(call, x.shape) * deviation + mean,
    "rand": lambda call, shape: call.tensor(_uniform(call, shape)),
    "rand_like": lambda call, x: call.tensor(_uniform(call, x.shape)),
    "randn": _normal,
    "randn_like": lambda call, x: _normal(call, x.shape),
    "uniform": lambda call, x, low, high: call.tensor(_uniform(call, x.shape)) * (high - low) + low,
}
