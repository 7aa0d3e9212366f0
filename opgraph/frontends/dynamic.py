"""Gets past nodes that only fit if two dynamic sizes are related, which no file states.

A decoder's mask has its own size `total`, and is added to scores with `past + sequence` columns.
If the sample agrees, the import starts again with that sum as the mask's dimension. Checking an
input's shape then checks the relation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations

from opgraph.errors import ModelError
from opgraph.ir.dims import Dim, Expr, evaluate, substitute, symbol_name
from opgraph.ir.graph import Graph

Attempt = Callable[[Mapping[str, Dim]], Graph]
"""Imports the model with these sizes of its inputs replaced."""


class UnfitNode(ModelError):
    """The node at this position in the file cannot be imported. `dims` are those that it met."""

    def __init__(self, message: str, position: int, dims: Sequence[Dim]) -> None:
        super().__init__(message)
        self.position, self.dims = position, dims


def import_dynamic(
    attempt: Attempt, static: Mapping[str, int], dynamic: Mapping[str, int]
) -> Graph:
    """If a node only fits with some dynamic sizes fixed, the error names them."""
    try:
        return _relating(attempt, static, dynamic)
    except UnfitNode as unfit:
        alone = [{name: size} for name, size in dynamic.items()]
        for fixed in [*alone, dynamic] if len(alone) > 1 else alone:
            try:
                _relating(attempt, {**static, **fixed}, dynamic)
            except UnfitNode as again:
                if again.position <= unfit.position:
                    continue
            flags = " and ".join(f"--dynamic {name}" for name in fixed)
            raise ModelError(f"{unfit} It fits at the sample's sizes: drop {flags}.") from unfit
        raise


def _relating(
    attempt: Attempt, known: Mapping[str, Dim], sample: Mapping[str, int], beyond: int = -1
) -> Graph:
    """Sizes may be equal by chance, so a relation is kept only if it gets `beyond` a node."""
    try:
        return attempt(known)
    except UnfitNode as unfit:
        for relation in _relations(unfit.dims, sample) if unfit.position > beyond else ():
            related = {name: substitute(dim, relation) for name, dim in known.items()}
            try:
                return _relating(attempt, related | relation, sample, unfit.position)
            except UnfitNode as again:
                if again.position > unfit.position:
                    raise
        raise


def _relations(dims: Sequence[Dim], sample: Mapping[str, int]) -> Iterator[dict[str, Dim]]:
    """Each named size among `dims`, as another of them that it equals in the sample."""
    symbolic = dict.fromkeys(dim for dim in dims if isinstance(dim, Expr))
    for other, dim in permutations(symbolic, 2):
        name = symbol_name(dim)
        independent = name and substitute(other, {name: sample[name]}) == other
        if name and independent and evaluate(other, sample) == sample[name]:
            yield {name: other}
