"""Dynamic sizes: arithmetic on them in an exported program, and what export assumed of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from opgraph.errors import ModelError
from opgraph.frontends.torch.converters.call import AtenCall
from opgraph.ir.dims import Dim, Expr, maximum, minimum, never_negative, product
from opgraph.ir.graph import Guard
from opgraph.ir.tensor import Tensor

_ON_SIZES: dict[Any, Callable[..., Dim]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv)},
    operator.mod: lambda a, b: a - a // b * b,
    operator.pow: lambda base, exponent: product([base] * exponent),
    torch.sym_sum: lambda *terms: sum(terms[0] if len(terms) == 1 else terms),
}
_ON_FLOATS: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.neg: "Neg",
    operator.truediv: "Div",
    operator.pow: "Pow",
    torch.sym_sqrt: "Sqrt",
    torch._sym_sqrt: "Sqrt",  # type: ignore[attr-defined]
}
ARITHMETIC = frozenset(
    {*_ON_SIZES, *_ON_FLOATS, torch.sym_float, torch.sym_min, torch.sym_max}
    | {math.floor, math.ceil, math.trunc, torch.sym_int}
)
"""The Python functions that a program may call on sizes."""


def compute(call: AtenCall, *operands: Any) -> Any:
    """The result of one of `ARITHMETIC`. A float that depends on a dynamic size is a tensor."""
    function: Any = call.node.target
    if all(isinstance(each, int | float) for each in operands):
        return function(*operands)
    if isinstance(call.node.meta["val"], torch.SymFloat | float):
        tensors = [call.tensor(each, "float64") for each in operands]
        if function is torch.sym_float:
            return tensors[0]
        if function in _ON_FLOATS:
            return call.builder.apply(_ON_FLOATS[function], *tensors)
    elif not any(isinstance(each, Tensor) for each in operands):
        if function in (torch.sym_min, torch.sym_max):
            ordered = operands if call.builder.at_most(*operands) else operands[::-1]
            return ordered[function is torch.sym_max]
        return _ON_SIZES[function](*operands)
    raise ModelError("it rounds a fraction of a dynamic size. Use //, or keep that size static.")


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "Max": lambda *sizes: reduce(maximum, sizes),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), _ON_SIZES[operator.mod]),
    **dict.fromkeys(("Pow", "PowByNatural"), _ON_SIZES[operator.pow]),
}


def as_dim(expression: Any, symbols: Mapping[Any, Dim]) -> Dim:
    """One of PyTorch's symbolic integers, with its symbols replaced by ours."""
    if expression in symbols:
        return symbols[expression]
    if expression.is_Integer:
        return int(expression)
    if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
        raise ModelError(
            f"the model depends on a dynamic size in a way that cannot be expressed: {expression}. "
            "Keep that size static."
        )
    return function(*(as_dim(each, symbols) for each in expression.args))


def guards(program: ExportedProgram, symbols: Mapping[Any, Dim]) -> tuple[Guard, ...]:
    """The conditions on dynamic sizes under which the program is the model.

    Export also assumes that no dynamic size is 1, to choose strides. A graph has no strides, so
    those conditions are left out, and a last batch of one row works.
    """
    environment = _shape_environment(program)
    samples = environment.backed_var_to_val if environment else {}
    found = (
        guard
        for condition in conditions(program)
        if condition.free_symbols <= symbols.keys()
        for guard in _as_guards(condition, symbols, samples)
    )
    return tuple(dict.fromkeys(found))


def conditions(program: ExportedProgram) -> list[Any]:
    """What export assumed of the sizes, as expressions of PyTorch's symbols."""
    found = []
    for size, bounds in program.range_constraints.items():
        if bounds.lower > 2:
            found.append(size >= bounds.lower)
        if isinstance(bounds.upper, sympy.Integer):
            found.append(size <= bounds.upper)
    if environment := _shape_environment(program):
        noted = [*environment.guards, *environment.deferred_runtime_asserts.get(None, ())]
        found += [environment.replace(each.expr) for each in noted]
    return found


def _shape_environment(program: ExportedProgram) -> Any:
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta["val"], "shape", ()):
            if isinstance(size, torch.SymInt):
                return size.node.shape_env
    return None


def _as_guards(
    condition: Any, symbols: Mapping[Any, Dim], samples: Mapping[Any, Any]
) -> Iterator[Guard]:
    if isinstance(condition, sympy.And | sympy.Or):
        holding = [part for part in condition.args if part.xreplace(samples) == sympy.true]
        for part in holding[: 1 if isinstance(condition, sympy.Or) else None]:
            yield from _as_guards(part, symbols, samples)
    elif condition.is_Relational and not (condition.rel_op == "!=" and 1 in condition.args):
        gap = as_dim(condition.lhs, symbols) - as_dim(condition.rhs, symbols)
        yield from guard_for(gap, condition.rel_op, "the model was traced on that assumption")


def guard_for(gap: Dim, relation: str, reason: str) -> Iterator[Guard]:
    """The guard that `gap` has this relation to 0. Nothing if that always holds."""
    at_least = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
    size, relation = (at_least[relation], ">=") if relation in at_least else (gap, relation)
    if isinstance(size, Expr) and not (relation == ">=" and never_negative(size)):
        yield Guard(size, relation, "forward", reason)
