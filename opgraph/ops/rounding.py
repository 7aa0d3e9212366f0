"""Rounding to a floating-point format of 16 bits, where a model in float32 asks for it."""

from __future__ import annotations

import numpy as np

from opgraph.ir.graph import Value
from opgraph.ops.elementwise import elementwise, floating
from opgraph.ops.record import Sample
from opgraph.ops.shapes import require


def _dtype(x: Value, to: str) -> np.dtype:
    require(to in ("bfloat16", "float16"), "`to` must be 'bfloat16' or 'float16'.")
    return floating(x)


ROUND_TO = elementwise(
    # The nearest values that the format `to` has, in the operand's own dtype. Unlike two Casts, it
    # is part of what the model computes, so no change of precision removes it. As in PyTorch, the
    # gradient is rounded too.
    "RoundTo",
    lambda x, out, to: np.copyto(out, x.astype(to).astype(out.dtype)),
    [Sample((5, 7), to="bfloat16"), Sample((5, 7), to="float16")],
    dtype=_dtype,
    effort=3,
    gradient=lambda g, y, x, to: g.apply("RoundTo", to=to),
)
