"""What a graph needs of its dynamic sizes, which type rules can only check on numbers.

A guard may also be about a *flag*: an input that is one boolean or integer, and chose a branch.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.dims import Expr, evaluate, never_negative, polynomial, symbol
from opgraph.ir.graph import Graph, Guard

_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def flag_name(input_name: str) -> str:
    """The symbol for a flag's value."""
    return f"the value of '{input_name}'"


def flag_values(inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {
        flag_name(name): int(array.item())
        for name, array in inputs.items()
        if array.shape in ((), (1,)) and array.dtype.kind in "biu"
    }


def may_be_zero(guards: Iterable[Guard], name: str) -> bool:
    """A dynamic size is at least 1, unless a guard asks only that it be at least 0."""
    return any((guard.size, guard.relation) == (symbol(name), ">=") for guard in guards)


def guarded(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """The graph with guards for what its nodes need, checked at these sample sizes."""
    guards = {(guard.size, guard.relation): guard for guard in graph.guards}
    for node in graph.nodes:
        for guard in node.op.guards(graph, node) if node.op.guards else ():
            if isinstance(guard.size, Expr) and not never_negative(guard.size):
                guards.setdefault((guard.size, guard.relation), guard)
    check_guards(guards.values(), sizes)
    return replace(graph, guards=tuple(guards.values()))


def check_guards(guards: Iterable[Guard], sizes: Mapping[str, int]) -> None:
    for guard in guards:
        if not _RELATIONS[guard.relation](evaluate(guard.size, sizes), 0):
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            why = f": {guard.reason}" if guard.reason else ""
            raise InputError(
                f"node '{guard.node}' needs {_condition(guard)}, "
                f"which does not hold at {given}{why}."
            )


def _condition(guard: Guard) -> str:
    """Such as `512 >= sequence`: each term on the side where it is positive."""
    assert isinstance(guard.size, Expr)
    left = polynomial(term for term in guard.size.terms if term[1] > 0)
    return f"{left} {guard.relation} {left - guard.size}"
