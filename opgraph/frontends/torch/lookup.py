"""Finds the converter of an ATen operator."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._ops import OpOverload

from opgraph.families import families
from opgraph.frontends import ADDED_CONVERTERS
from opgraph.frontends.torch.calls import complex_numbers, markers, scalars
from opgraph.frontends.torch.capture.writes import writes
from opgraph.frontends.torch.converters.call import Converters
from opgraph.frontends.torch.sizes import ARITHMETIC

CONVERTERS: Converters = {
    op: f
    for family in families("opgraph.frontends.torch.converters")
    for op, f in getattr(family, "CONVERTERS", {}).items()
}

CONVERTERS |= scalars.CONVERTERS

_DECOMPOSED_WRONGLY = (
    "_euclidean_dist",
    "index_fill",
    "multilabel_margin_loss_forward",
    "sinc",
    "special_log_ndtr",
    "special_ndtr",
    "special_xlog1py",
    "take",
    "xlogy",
)
"""Their decompositions have other results or gradients at zeros, at ties or in the tails."""

_KEPT_WHOLE = frozenset(
    {*complex_numbers.CONVERTERS, "masked_scatter", "masked_select", *_DECOMPOSED_WRONGLY}
)
"""Operators without a converter that are not decomposed, but left to `calls/` as they are."""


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


def is_supported(target: Any) -> bool:
    """Whether the importer takes the operator as it is. PyTorch decomposes the others if it can."""
    if not isinstance(target, OpOverload):
        return target is operator.getitem or target in ARITHMETIC or target in scalars.CONDITIONS
    if target in markers.MARKERS or target in scalars.ASSERTIONS:
        return True
    is_kept = str(target).split(".")[1] in _KEPT_WHOLE and not writes(target)
    return bool(is_kept or converter(target) or added_converter(target))


def is_effect(node: fx.Node) -> bool:
    """Whether the node matters although nothing reads it."""
    return node.target in (markers.HOOK, markers.BACKWARD) or scalars.is_assertion(node)
