"""The operators with which a model states a gradient of its own.

The backward computation stands among the forward nodes, as a formula that reads `Cotangent` nodes.
`OwnGradient` ties that formula to the values that it is about. This passes `x` on, and negates its
gradient:

    g = Cotangent(x)
    y = OwnGradient(x, g, x, Neg(g), results=1)

Autodiff copies the formula with the true cotangents in place of the `Cotangent` nodes. The copy is
made of ordinary nodes, so a sum is never left pending through one that is not linear.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from opgraph.ops.record import Operator, no_work
from opgraph.ops.shapes import like_first

T = TypeVar("T")


class OwnGradientInputs(NamedTuple, Generic[T]):
    """The inputs of an OwnGradient node, in order."""

    results: Sequence[T]
    """The node passes them on. No gradient flows into the nodes that made them."""
    cotangents: Sequence[T]
    """The output of a Cotangent node for each result."""
    operands: Sequence[T]
    gradients: Sequence[T]
    """For each operand, as computed from the cotangents."""


def own_gradient_inputs(inputs: Sequence[T], results: int) -> OwnGradientInputs[T]:
    rest = inputs[2 * results :]
    half = len(rest) // 2
    return OwnGradientInputs(
        inputs[:results], inputs[results : 2 * results], rest[:half], rest[half:]
    )


COTANGENT = Operator(
    "Cotangent",  # A graph that runs without being differentiated reads zeros here.
    like_first,
    expansion=lambda y: y.builder.constant(0, y.dtype).expand(y.shape),
    work=no_work,
)
OWN_GRADIENT = Operator(
    "OwnGradient",
    lambda *inputs, results: [value.type for value in inputs[:results]],
    expansion=lambda *inputs, results: [y * 1 for y in inputs[:results]],
    work=no_work,
)
