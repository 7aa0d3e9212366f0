"""The operator for a condition that a model asserts of its data."""

from __future__ import annotations

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.graph import Type, Value
from opgraph.ops.record import Data, Operator, Sample
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import require


def _type(x: Value, holds: Value, message: str) -> Type:
    require(holds.dtype == bool and not holds.rank, "the condition must be one boolean.")
    return x.type


def _check(x: np.ndarray, holds: np.ndarray, *, out: np.ndarray, message: str) -> None:
    if not holds:
        raise InputError(message)
    np.copyto(out, x)


CHECK = Operator(
    "Check",  # Passes `x` on if the condition holds. Otherwise the step fails with `message`.
    _type,
    lambda x, holds, message: Rule([range(x.rank), []], [range(x.rank)], linear=[(0,)]),
    _check,
    gradient=lambda g, y, x, holds, message: (g, None),
    copies=True,
    samples=[Sample((5, 7), Data((), 1, 2, "bool"), message="it does not hold")],
)
