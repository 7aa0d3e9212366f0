"""Numbers that a model takes from a tensor with `item()`, and what it asserts of them.

Such a number stays a tensor of rank 0. An assertion becomes a Check node, so a step fails on a
batch on which the module itself would.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from opgraph.errors import ModelError
from opgraph.frontends.torch.calls.markers import depends_on_data
from opgraph.frontends.torch.calls.selections import Selections
from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.dims import Expr
from opgraph.ir.tensor import Tensor

_aten = torch.ops.aten
ASSERTIONS = frozenset(
    {_aten._assert_scalar.default, _aten._assert_async.msg, _aten._assert_async.default}
)

_COMPARISONS: dict[object, str] = {
    **dict.fromkeys((operator.eq, operator.ne), "Equal"),
    operator.ge: "GreaterOrEqual",
    operator.gt: "Greater",
    operator.le: "LessOrEqual",
    operator.lt: "Less",
}
_LOGIC = {operator.and_: "And", operator.or_: "Or", operator.not_: "Not", torch.sym_not: "Not"}
_INTEGERS = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.neg: "Neg",
    operator.mod: "Mod",
    torch.sym_min: "Min",
    torch.sym_max: "Max",
}
CONDITIONS = frozenset({*_COMPARISONS, *_LOGIC, torch.sym_ite})
"""The Python functions that a program calls to state a condition."""

TAKE_NUMBERS_AS_TENSORS = frozenset(
    {"add", "div", "eq", "full", "ge", "gt", "le", "lt", "mul", "ne", "scalar_tensor", "sub"}
)
"""The operators whose converters take such a number. Other calls with one are left to PyTorch."""


def is_assertion(node: fx.Node) -> bool:
    """Whether the node asserts something of the data. Conditions on sizes alone are guards."""
    if node.target not in ASSERTIONS or not isinstance(node.args[0], fx.Node):
        return False
    condition = node.args[0].meta.get("val")
    return isinstance(condition, torch.Tensor) or reads_data(node)


def reads_data(node: fx.Node) -> bool:
    """Whether one of the node's operands is a number that was taken from a tensor's values.

    Export may have replaced the number's symbol by what the model asserts it to be.
    """
    numbers = (n for n in node.all_input_nodes if not isinstance(n.meta.get("val"), torch.Tensor))
    return any(
        n.target in _ITEMS
        or (n.target is _aten.sym_size.int and "unbacked_bindings" in n.all_input_nodes[0].meta)
        or (
            n.op == "call_function"
            and _is_number(n)
            and (depends_on_data(n.meta["val"]) or reads_data(n))
        )
        for n in numbers
    )


def _is_number(node: fx.Node) -> bool:
    kinds = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(node.meta.get("val"), kinds)


def compute_on_data(call: AtenCall, selections: Selections, *operands: Any) -> Any:
    """A condition, or integer arithmetic on a number that is a tensor."""
    function: Any = call.node.target
    if not any(isinstance(each, Tensor | Expr) for each in operands):
        return function(*operands)
    if function in (operator.ge, operator.le) and not any(isinstance(x, Tensor) for x in operands):
        gap = operands[0] - operands[1]
        if selections.is_never_negative(gap if function is operator.ge else -gap):
            return True
    if function in _LOGIC:
        return call.builder.apply(_LOGIC[function], *(call.tensor(x, bool) for x in operands))
    floats = any(x.value.is_float if isinstance(x, Tensor) else type(x) is float for x in operands)
    tensors = [
        call.tensor(
            selections.as_tensor(x) if isinstance(x, Expr) else x, "float64" if floats else "int64"
        )
        for x in operands
    ]
    if function is torch.sym_ite:
        return tensors[0].cast(bool).apply("Where", *tensors[1:])
    if function is operator.floordiv and not floats:
        return (tensors[0] - tensors[0].apply("Mod", tensors[1])) / tensors[1]
    name = _COMPARISONS.get(function) or _INTEGERS.get(function)
    if name is None:
        raise ModelError("it computes with the result of item(). Keep that number a tensor.")
    result = call.builder.apply(name, *tensors)
    return result.apply("Not") if function is operator.ne else result


def _item(call: AtenCall, x: Tensor) -> Tensor:
    return call.builder.detached(x).reshape(())


def _count(x: Tensor) -> Tensor:
    return x.cast("int64").sum().reshape(())


_ITEMS = (_aten.item.default, _aten._local_scalar_dense.default)
CONVERTERS: Converters = {
    **dict.fromkeys(("_local_scalar_dense", "item"), _item),
    "_is_all_true": lambda call, x: _count(x.apply("Not")).apply("Equal", 0),
    "_is_any_true": lambda call, x: _count(x).apply("Greater", 0),
}
