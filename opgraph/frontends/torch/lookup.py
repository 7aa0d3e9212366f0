"""Finds the converter of an ATen operator, and names the operators that have none."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx
from torch._ops import OpOverload

from opgraph.errors import ModelError
from opgraph.frontends import ADDED_CONVERTERS
from opgraph.frontends.torch.converters import (
    elementwise_ops,
    index_ops,
    loss_ops,
    norm_ops,
    product_ops,
    random_ops,
    reduction_ops,
    shape_ops,
    window_ops,
)
from opgraph.frontends.torch.converters.call import Converters
from opgraph.frontends.torch.sizes import ARITHMETIC
from opgraph.names import some_of

_FAMILIES = (
    elementwise_ops,
    index_ops,
    loss_ops,
    norm_ops,
    product_ops,
    random_ops,
    reduction_ops,
    shape_ops,
    window_ops,
)
CONVERTERS: Converters = {op: f for family in _FAMILIES for op, f in family.CONVERTERS.items()}

_DATA_DEPENDENT = ("_local_scalar_dense", "_unique", "item", "masked_select", "nonzero", "unique")


def added_converter(target: Any) -> Callable[..., Any] | None:
    """A user's own, for one overload (`aten.foo.default`) or for all of them (`aten.foo`)."""
    name = str(target)
    return ADDED_CONVERTERS.get(name) or ADDED_CONVERTERS.get(name.rpartition(".")[0])


def converter(target: Any) -> Callable[..., Any] | None:
    """An operator that writes to an operand has none: export rewrites it to one that does not."""
    if not isinstance(target, OpOverload) or writes(target):
        return None
    name = str(target).removeprefix("aten.")
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def writes(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_supported(target: Any) -> bool:
    if isinstance(target, OpOverload):
        return bool(converter(target) or added_converter(target))
    return target is operator.getitem or target in ARITHMETIC


def check_supported(nodes: Iterable[fx.Node], scope_of: Callable[[fx.Node], str]) -> None:
    """Refuse a program that cannot be imported, naming every unsupported operator at once."""
    missing: dict[str, dict[str, None]] = {}
    for node in nodes:
        if node.op == "call_function" and not is_supported(node.target):
            name = getattr(node.target, "__name__", "") if not _is_operator(node) else node.target
            missing.setdefault(str(name), {})[scope_of(node) or "forward"] = None
    if not missing:
        return
    lines = [
        f"  {op}: in {some_of(list(scopes))}"
        + " (it gives a size or a number that depends on the data, which a plan cannot hold)"
        * op.removeprefix("aten.").startswith(_DATA_DEPENDENT)
        for op, scopes in sorted(missing.items())
    ]
    raise ModelError(
        "the model uses operators that are not supported:\n" + "\n".join(lines) + "\n"
        f'Write the model without them, or add each with shardtune.add_converter("{min(missing)}", '
        "convert), as docs/pytorch.md shows."
    )


def _is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload)
