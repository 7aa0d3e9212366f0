"""Hashes of plugins' code, by which a run notices that a plugin has changed since its search.

A stored plan holds what a plugin's converters and gradients built, and was checked with its
kernels and passes. After a change, the plan would mix the old code with the new.
"""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

ADDED_CODE: dict[tuple[str, str], object] = {}
"""What each call of `add_operator`, `add_converter` and `add_pass` was given, by kind and name."""

Hashes = dict[str, dict[str, str]]
"""By the version of Python, whose bytecode is hashed, and then by the plugin's kind and name."""


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _used_by(function: FunctionType) -> list[object]:
    """Its defaults, and the values that it reads from its closure and from its own file."""
    used: list[object] = [function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    for value in map(function.__globals__.get, _names_in(function.__code__)):
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
            used.append(value)
    return used


def _content(value: object, seen: set[int]) -> object:
    """What decides how `value` behaves. Objects that can change as they are used are left out."""
    if isinstance(value, str | bytes | int | float | complex):
        return value
    if isinstance(value, tuple):
        return [_content(each, seen) for each in value]
    if isinstance(value, partial):
        return _content((value.func, value.args, tuple(value.keywords.items())), seen)
    if isinstance(value, CodeType):
        return _content((value.co_code, value.co_names, value.co_consts), seen)
    if isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        return _content((value.__code__, *_used_by(value)), seen)
    return getattr(value, "__name__", None) if callable(value) else None


def plugin_hashes(operators: Collection[str] | None = None) -> Hashes:
    """Of all added converters and passes, and of these operators or else of all."""
    hashes = {
        f"the {kind} '{name}'": hashlib.sha256(repr(_content(code, set())).encode()).hexdigest()
        for (kind, name), code in ADDED_CODE.items()
        if kind != "operator" or operators is None or name in operators
    }
    return {platform.python_version(): hashes} if hashes else {}


def changed_plugins(stored: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Those of the plugins that are loaded now whose code differs from the stored hashes."""
    return [
        f"the code of {name} changed"
        for version, hashes in plugin_hashes().items()
        for name, digest in hashes.items()
        if stored.get(version, {}).get(name, digest) != digest
    ]
