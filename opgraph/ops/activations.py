"""Elementwise composites."""

from __future__ import annotations

import math

from opgraph.ir.graph import Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.elementwise import elementwise, floating
from opgraph.ops.record import Data, Operator, Sample
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import common_dtype, require, wrap_axis

_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / ((-x).apply("Exp") + 1)


def _gelu_form(*inputs: Value, approximate: str = "none") -> dict:
    require(approximate in ("none", "tanh"), "`approximate` must be 'none' or 'tanh'.")
    return {"approximate": approximate}


def _odds_against(x: Tensor, square: Tensor) -> Tensor:
    """The approximate GELU scales `x` by (1 + tanh u) / 2, which is one over this plus one. Exp is
    up to twice as fast as Tanh, and with it nothing cancels where that factor is near 0 or 1."""
    return ((square * (-2 * _SLOPE * _CUBIC) - 2 * _SLOPE) * x).apply("Exp")


def _twice_normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).apply("Erf") + 1


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return _twice_normal_cdf(x) * x * 0.5
    return x / (_odds_against(x, x * x) + 1)


def _gelu_grad(g: Tensor, x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        density = (x * x * -0.5).apply("Exp") * _SLOPE
        return (density * x + _twice_normal_cdf(x)) * 0.5 * g
    square = x * x
    odds = _odds_against(x, square)
    factor = 1 / (odds + 1)
    # This order stays finite where the odds are zero or infinite.
    density = (square * (6 * _SLOPE * _CUBIC) + 2 * _SLOPE) * factor / (1 / odds + 1)
    return (density * x + factor) * g


def _silu_grad(g: Tensor, x: Tensor) -> Tensor:
    sigmoid = _sigmoid(x)
    return ((1 - sigmoid) * x + 1) * sigmoid * g


def _clamp_form(x: Value, bound: Value, upper: bool = False, slope_at_bound: bool = True) -> dict:
    return {"upper": bool(upper), "slope_at_bound": bool(slope_at_bound)}


def _clamp_gradient(
    g: Tensor, y: Tensor, x: Tensor, bound: Tensor, upper: bool, slope_at_bound: bool
) -> tuple[Tensor, Tensor]:
    inside = ("Less" if upper else "Greater") + ("OrEqual" if slope_at_bound else "")
    passes = x.apply(inside, bound)
    return passes.apply("Where", g, 0), passes.apply("Where", 0, g)


def _bias_add_type(x: Value, bias: Value, axis: int) -> Type:
    require(bias.shape == (x.shape[axis],), f"the bias must be as long as axis {axis}.")
    return Type(common_dtype((x, bias)), x.shape)


def softplus(x: Tensor) -> Tensor:
    return x.apply("Max", 0) + (-x.apply("Abs")).apply("Exp").apply("Log1p")


SIGMOID = elementwise(
    "Sigmoid",
    dtype=floating,
    expansion=_sigmoid,
    gradient=lambda g, y, x: g * y * (1 - y),
    magnitude="at most one",
)
SILU = elementwise(
    "Silu",  # x * Sigmoid(x), whose gradient needs only x to be kept
    dtype=floating,
    expansion=lambda x: x / ((-x).apply("Exp") + 1),
    gradient=lambda g, y, x: g.apply("SiluGrad", x),
)
SILU_GRAD = elementwise("SiluGrad", samples=[Sample((5, 7), (5, 7))], expansion=_silu_grad)
GELU = elementwise(
    "Gelu",
    samples=[Sample((5, 7)), Sample((5, 7), approximate="tanh")],
    dtype=floating,
    normalize=_gelu_form,
    expansion=_gelu,
    gradient=lambda g, y, x, approximate: g.apply("GeluGrad", x, approximate=approximate),
)
GELU_GRAD = elementwise(
    "GeluGrad", samples=[Sample((5, 7), (5, 7))], normalize=_gelu_form, expansion=_gelu_grad
)
CLAMP = elementwise(
    # Max or, with `upper`, Min, except that a tie does not share the gradient. At the bound, x
    # gets all of it (as in torch.clamp) or, without `slope_at_bound`, none (as in hardtanh).
    "Clamp",
    samples=[Sample((5, 7), ()), Sample((5, 7), (7,), upper=True, slope_at_bound=False)],
    normalize=_clamp_form,
    expansion=lambda x, bound, upper, slope_at_bound: x.apply("Min" if upper else "Max", bound),
    gradient=_clamp_gradient,
)
DETACH = elementwise(
    "Detach",  # the same values, through which no gradient flows
    samples=[Sample(Data((5, 7), dtype="int64"))],
    expansion=lambda x: x * 1,
    gradient=lambda g, y, x: None,
)
OVERWRITTEN = elementwise(
    "Overwritten",  # the values of `new`, whose gradient goes to `old`
    samples=[Sample(Data((5, 7), dtype="int64"), Data((5, 7), dtype="int64"))],
    expansion=lambda old, new: new * 1,
    gradient=lambda g, y, old, new: (g, None),
)
BIAS_ADD = Operator(
    "BiasAdd",
    _bias_add_type,
    lambda x, bias, axis: Rule([range(x.rank), [axis]], [range(x.rank)]),
    normalize=lambda x, bias, axis=1: {"axis": wrap_axis(axis, x.rank)},
    expansion=lambda x, bias, axis: x + bias.reshape(bias.shape + (1,) * (x.rank - 1 - axis)),
    gradient=lambda g, y, x, bias, axis: (
        g,
        g.sum([other for other in range(x.rank) if other != axis]).reshape(bias.shape),
    ),
    samples=[Sample((3, 5, 4), (5,)), Sample((3, 5), (5,), axis=-1)],
)
