"""Node attributes: numbers, strings, sizes, boxes, and tuples of these."""

from collections.abc import Mapping
from typing import Any

from opgraph.ir.box import Box
from opgraph.ir.dims import Expr, substitute


def bind_attrs(attrs: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with these symbols replaced by their values."""

    def bind(value: Any) -> Any:
        if isinstance(value, Expr):
            return substitute(value, sizes)
        if isinstance(value, Box):
            return value.at(sizes)
        return tuple(map(bind, value)) if isinstance(value, tuple) else value

    return {name: bind(value) for name, value in attrs.items()}
