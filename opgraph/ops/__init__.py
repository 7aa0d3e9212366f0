"""The operators, by name."""

import difflib

from opgraph.errors import ModelError
from opgraph.operator import Operator
from opgraph.ops import (
    activations,
    collectives,
    convolution,
    creation,
    elementwise,
    formats,
    fused,
    indexing,
    joining,
    losses,
    matmul,
    normalization,
    optimizers,
    packing,
    pooling,
    reductions,
    scans,
    views,
)

OPERATORS: dict[str, Operator] = {
    op.name: op
    for family in (
        activations,
        collectives,
        convolution,
        creation,
        elementwise,
        formats,
        fused,
        indexing,
        joining,
        losses,
        matmul,
        normalization,
        optimizers,
        packing,
        pooling,
        reductions,
        scans,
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
