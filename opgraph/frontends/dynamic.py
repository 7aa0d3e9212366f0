"""Gets past nodes that only fit if two dynamic sizes are related, which no file states.

A decoder's mask has its own size `total`, and is added to scores with `past + sequence` columns.
If the sample agrees, the import starts again with that sum as the mask's dimension. Checking an
input's shape then checks the relation.

A size that the file names by a formula, such as `past + 1`, may become one even if it is not
dynamic itself. The name is no more than a hint: exporters write `past + 1` for `past + sequence`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations, product

from opgraph.errors import ModelError
from opgraph.ir.dims import Dim, Expr, MayBeZero, evaluate, substitute, symbol, symbol_name
from opgraph.ir.graph import Graph, Guard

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
    """If a node only fits with some dynamic sizes fixed, the error names them.

    The length of a cache may be 0. That shows only in the graph, which is then imported again.
    """
    empty = {name for name, size in dynamic.items() if size == 0}
    graph = _import(attempt, static, dynamic, empty)
    if not empty.issuperset(caches := _cache_lengths(graph)):
        empty |= caches
        graph = _import(attempt, static, dynamic, empty)
    allowing = (Guard(symbol(name), ">=", name) for name in sorted(empty))
    return replace(graph, guards=(*graph.guards, *allowing))


def _cache_lengths(graph: Graph) -> set[str]:
    """The dynamic sizes along which something new is appended to an input of floats."""
    shown = {value.name for value in graph.inputs if value.is_float}
    found = set()
    for node in graph.nodes:
        if node.inputs and node.inputs[0].name in shown:
            if node.op.view:
                shown.update(value.name for value in node.outputs)
            elif node.op.name == "Concat" and len(node.inputs) == 2:
                old, new = (value.shape[node.attrs["axis"]] for value in node.inputs)
                maker = graph.producers.get(node.inputs[1].name)
                if old != new and not (maker and maker.op.name == "FillV2"):
                    found.add(symbol_name(old))
    return {name for name in found if name}


def _import(
    attempt: Attempt, given: Mapping[str, int], dynamic: Mapping[str, int], empty: set[str]
) -> Graph:
    static: dict[str, Dim] = {**given}
    static |= {name: symbol(MayBeZero(name)) for name in empty}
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
        for relation in _relations(unfit.dims, known, sample) if unfit.position > beyond else ():
            related = {name: substitute(dim, relation) for name, dim in known.items()}
            try:
                return _relating(attempt, related | relation, sample, unfit.position)
            except UnfitNode as again:
                if again.position > unfit.position:
                    raise
        raise


def _relations(
    dims: Sequence[Dim], known: Mapping[str, Dim], sample: Mapping[str, int]
) -> Iterator[dict[str, Dim]]:
    """Each named size among `dims`, as another of them that it equals in the sample."""
    symbolic = dict.fromkeys(dim for dim in dims if isinstance(dim, Expr))
    for other, dim in permutations(symbolic, 2):
        name = symbol_name(dim)
        independent = name and substitute(other, {name: sample[name]}) == other
        if name and independent and evaluate(other, sample) == sample[name]:
            yield {name: other}
    formulas = [name for name, size in known.items() if size in dims and re.search("[-+*]", name)]
    for name, other in product(formulas, symbolic):
        if evaluate(other, sample) == known[name]:
            yield {name: other}
