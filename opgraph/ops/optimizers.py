"""Optimizer updates as elementwise composites, with MindSpore's operands and formulas.

Each gives the new weight, then its new state.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import elementwise_rule, floating
from opgraph.ops.record import Data, Operator, Sample, positive
from opgraph.ops.shapes import require

_SHAPE = (5, 7)
_RATE = Data((), 0.1, 0.9)


def _optimizer(name: str, outputs: Callable[..., int], **fields: Any) -> Operator:
    def infer(*inputs: Value, **attrs: Any) -> list[Type]:
        shape = inputs[0].shape
        require(all(x.shape in (shape, ()) for x in inputs), "operands are scalars or one shape.")
        return [Type(floating(*inputs), shape)] * outputs(**attrs)

    def rule(*inputs: Value, **attrs: Any) -> Any:
        return elementwise_rule(*inputs, outputs=outputs(**attrs))

    return Operator(name, infer, rule, **fields)


def _momentum(
    var: Tensor, accum: Tensor, lr: Tensor, grad: Tensor, momentum: Tensor, **attrs: bool
) -> tuple[Tensor, Tensor]:
    accum = accum * momentum + grad
    step = accum * momentum + grad if attrs["use_nesterov"] else accum
    return accum, var - step * lr


def _moments(m: Tensor, v: Tensor, b1: Tensor, b2: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return m * b1 + grad * (1 - b1), v * b2 + grad * grad * (1 - b2)


def _adam(*inputs: Tensor, use_nesterov: bool) -> tuple[Tensor, ...]:
    var, m, v, b1_power, b2_power, lr, b1, b2, epsilon, grad = inputs
    rate = lr * (1 - b2_power).apply("Sqrt") / (1 - b1_power)
    m, v = _moments(m, v, b1, b2, grad)
    step = m * b1 + grad * (1 - b1) if use_nesterov else m
    return var - step / (v.apply("Sqrt") + epsilon) * rate, m, v


def _adam_weight_decay(*inputs: Tensor) -> tuple[Tensor, ...]:
    var, m, v, lr, b1, b2, epsilon, decay, grad = inputs
    m, v = _moments(m, v, b1, b2, grad)
    return var - (m / (v.apply("Sqrt") + epsilon) + var * decay) * lr, m, v


_MOMENTUM_INPUTS = (_SHAPE, _SHAPE, _RATE, _SHAPE, _RATE)
_MOMENTS = (_SHAPE, _SHAPE, positive(*_SHAPE))

SGD = _optimizer(
    "SGD",
    lambda: 1,
    expansion=lambda var, lr, grad: var - grad * lr,
    samples=[Sample(_SHAPE, _RATE, _SHAPE)],
)
APPLY_MOMENTUM = _optimizer(
    "ApplyMomentum",  # gives the new accumulator only `with_accum`
    lambda use_nesterov, with_accum: 1 + with_accum,
    normalize=lambda *inputs, use_nesterov=False, with_accum=False: {
        "use_nesterov": use_nesterov,
        "with_accum": with_accum,
    },
    expansion=_momentum,
    expansion_items=(1, 0),
    samples=[
        Sample(*_MOMENTUM_INPUTS),
        Sample(*_MOMENTUM_INPUTS, use_nesterov=True, with_accum=True),
    ],
)
ADAM = _optimizer(
    "Adam",
    lambda use_nesterov: 3,
    normalize=lambda *inputs, use_nesterov=False: {"use_nesterov": use_nesterov},
    expansion=_adam,
    gpu_passes=1.12,
    samples=[Sample(*_MOMENTS, *[_RATE] * 6, _SHAPE)],
)
ADAM_WEIGHT_DECAY = _optimizer(
    "AdamWeightDecay",
    lambda: 3,
    expansion=_adam_weight_decay,
    gpu_passes=1.12,
    samples=[Sample(*_MOMENTS, *[_RATE] * 5, _SHAPE)],
)
OPTIMIZERS = (SGD, APPLY_MOMENTUM, ADAM, ADAM_WEIGHT_DECAY)
