"""Checks of single values. Each takes the option's flag, to name it in an error."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from opgraph.errors import OptionError
from shardtune.common.quantities import parse_bytes


def one_of(option: str, value: Any, valid: Sequence[str]) -> str:
    if value not in valid:
        close = difflib.get_close_matches(str(value), valid, 1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise OptionError(f"{option} cannot be {value!r}. It takes {', '.join(valid)}.{hint}")
    return value


def whole(option: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{option} must be a whole number from {least}, not {value!r}.")
    return int(value)


def positive(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{option} must be a number above 0, not {value!r}.")
    return float(value)


def switch(option: str, value: Any) -> bool:
    return bool(value)


def names(option: str, value: str | Collection[str]) -> tuple[str, ...]:
    """The values of a repeatable option, sorted. A lone string is one name, not its letters."""
    return (value,) if isinstance(value, str) else tuple(sorted(set(value)))


def memory_bytes(option: str, value: str | int) -> int:
    try:
        size = parse_bytes(str(value))
    except ValueError as error:
        raise OptionError(f"{option} is {value!r}: {error}. Write it like 2GiB.") from None
    return whole(f"{option} in bytes", size)
