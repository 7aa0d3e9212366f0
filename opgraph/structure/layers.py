"""Finds a model's repeated layers from the names of its modules."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
"""A part of a dotted name that is a number."""
_NUMBER = re.compile(r"\d+")


class LayerPath(NamedTuple):
    """A module's path, taken apart at the number of its layer."""

    layer: str
    """Such as `gpt2.h.3`. It is empty for a module outside the repeated layers."""
    role: str
    """Such as `gpt2.h.#.attn`, which is equal for this module of every layer."""


def layer_paths(scopes: Iterable[str]) -> dict[str, LayerPath]:
    """A layer is numbered by a path's first part that is a number, as in `gpt2.h.3`. Failing that,
    it is the first part that has siblings which differ only by a number, as `block3` has."""
    paths = {scope: scope.split(".") for scope in scopes}
    siblings = defaultdict(set)
    for parts in paths.values():
        for index, part in enumerate(parts):
            siblings[*parts[:index], _NUMBER.sub("#", part)].add(part)

    def taken_apart(scope: str, parts: list[str]) -> LayerPath:
        numbers = [index for index, part in enumerate(parts) if part.isdigit()] or [
            index
            for index, part in enumerate(parts)
            if len(siblings[*parts[:index], _NUMBER.sub("#", part)]) > 1
        ]
        if not numbers:
            return LayerPath("", scope)
        at = numbers[0]
        role = [*parts[:at], _NUMBER.sub("#", parts[at]), *parts[at + 1 :]]
        return LayerPath(".".join(parts[: at + 1]), ".".join(role))

    return {scope: taken_apart(scope, parts) for scope, parts in paths.items()}
