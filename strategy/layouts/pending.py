"""Decides where a pending sum may pass through a multiplication or a division.

On paper `(a + b) / t` is `a / t + b / t`. In floating point it is not: at t = 0, terms of opposite
signs give `inf - inf`, which is NaN, where their sum gives infinity. A factor that is infinite, or
large enough to make one term overflow, does the same. A plan must be right on data that the search
did not see, so a sum stays pending only where the graph itself bounds the other operand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from opgraph.ir.graph import Graph, Node

_MOST_GROWTH = 2.0**20
"""By how much a term may grow. It then overflows float32 only if it was above 3e32 already."""


class Magnitudes(NamedTuple):
    """What is known of the absolute values in a tensor, whatever the inputs and weights are."""

    least: float = 0.0
    most: float = inf


def known_bounds(graph: Graph) -> dict[str, Magnitudes]:
    """The bounds of every value."""
    bounds = {
        name: Magnitudes(0, 1) if v.dtype == bool else Magnitudes()
        for name, v in graph.values.items()
    }
    for node in graph.nodes:
        if found := _bounds_of(node, [bounds[value.name] for value in node.inputs]):
            bounds[node.outputs[0].name] = found
    return bounds


def may_pass(node: Node, pending: Sequence[int], bounds: Mapping[str, Magnitudes]) -> bool:
    """Whether it is safe to leave the operands `pending` unreduced, if `node` is linear in them."""
    others = [
        bounds[value.name]
        for index, value in enumerate(node.inputs)
        if index not in pending and value.is_float
    ]
    if node.op.name == "Div":
        return all(divisor.least >= 1 / _MOST_GROWTH for divisor in others)
    return all(factor.most <= _MOST_GROWTH for factor in others)


def _bounds_of(node: Node, operands: Sequence[Magnitudes]) -> Magnitudes | None:
    name = node.op.name
    if not (node.outputs and node.outputs[0].is_float):
        return None
    if name == "Constant":
        values = node.attrs["values"]
        if all(isinstance(value, int | float) for value in values):  # else they hold dynamic sizes
            sizes = np.abs(np.array(values, float))
            return Magnitudes(float(sizes.min(initial=inf)), float(sizes.max(initial=0)))
    elif node.op.magnitude == "at most one":
        return Magnitudes(0, 1)
    elif node.op.magnitude == "of its operand":
        return operands[0]
    elif name == "Mul" and all(each.most <= _MOST_GROWTH for each in operands):
        return Magnitudes(0, operands[0].most * operands[1].most)
    return None
