"""The operators. One `Operator` record defines each, in the file of its family.

Start with `record.py` and `rule.py`, then `elementwise.py`. A new family is listed here.
"""

import copyreg
import difflib
from typing import Any

from opgraph.errors import ModelError
from opgraph.ops import (
    activations,
    attention,
    bitwise,
    channels_last,
    checks,
    collectives,
    convolution,
    creation,
    cross_entropy,
    dropout,
    elementwise,
    fused,
    indexing,
    joining,
    losses,
    matmul,
    micro_batches,
    normalization,
    optimizers,
    own_gradient,
    packing,
    pooling,
    quantized,
    reductions,
    resampling,
    rounding,
    scans,
    scatter_into,
    tiled,
    torch_call,
    views,
)
from opgraph.ops.record import Operator

OPERATORS: dict[str, Operator] = {
    op.name: op
    for family in (
        activations,
        attention,
        bitwise,
        channels_last,
        checks,
        collectives,
        convolution,
        creation,
        cross_entropy,
        dropout,
        elementwise,
        tiled,
        fused,
        indexing,
        joining,
        losses,
        matmul,
        micro_batches,
        normalization,
        optimizers,
        own_gradient,
        packing,
        pooling,
        quantized,
        reductions,
        resampling,
        rounding,
        scans,
        scatter_into,
        torch_call,
        views,
    )
    for op in vars(family).values()
    if isinstance(op, Operator)
}

ADDED_OPERATORS: dict[str, Operator] = {}
"""Users' own, whose names have a dot. A device cannot look them up, so they are sent whole."""


def lookup(name: str) -> Operator:
    known = ADDED_OPERATORS if "." in name else OPERATORS
    if name not in known:
        close = difflib.get_close_matches(name, OPERATORS | ADDED_OPERATORS)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ModelError(f"there is no operator '{name}'.{hint}")
    return known[name]


def _reduce(op: Operator) -> Any:
    """A built-in operator is sent to a device by its name."""
    return (lookup, (op.name,)) if OPERATORS.get(op.name) is op else op.__reduce_ex__(2)


copyreg.pickle(Operator, _reduce)
