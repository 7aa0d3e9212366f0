"""The built-in operators, by name."""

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


def lookup(name: str) -> Operator:
    if name not in OPERATORS:
        close = difflib.get_close_matches(name, OPERATORS)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ModelError(f"there is no operator '{name}'.{hint}")
    return OPERATORS[name]
