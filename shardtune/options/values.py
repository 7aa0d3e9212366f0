"""The types of options' values, which pydantic checks.

A check that fails raises a ValueError whose text follows the option's name in a sentence.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

from opgraph.errors import OptionError
from shardtune.common.quantities import parse_bytes


def must_be(expected: str) -> WrapValidator:
    """Replaces pydantic's complaint about a value with what the value must be."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"must be {expected}, not {value!r}") from None

    return WrapValidator(validate)


def at_most(limit: int) -> AfterValidator:
    def validate(value: int) -> int:
        if value > limit:
            raise ValueError(f"is {value}, but the limit is {limit}")
        return value

    return AfterValidator(validate)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("is not a number")
    return value


def _listed(value: Any) -> Any:
    """A lone string or path is one item."""
    return [value] if isinstance(value, str | os.PathLike) else value


def _bytes(value: Any) -> int:
    try:
        size = parse_bytes(str(value))
    except ValueError as error:
        raise ValueError(f"is {value!r}: {error}. Write it like 2GiB") from None
    if size < 1:
        raise ValueError(f"must be at least one byte, not {value!r}")
    return size


def _path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):  # The value is not shown, as it may hold a secret.
        raise ValueError(f"must be a path, not of type {type(value).__name__}")
    return value


def _by_name(value: Any) -> Any:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"must be a dict by name, not {value!r}")
    return value


_NUMBER = BeforeValidator(_refuse_bool)
BY_NAME, LISTED = BeforeValidator(_by_name), BeforeValidator(_listed)

Switch = Annotated[bool, must_be("True or False")]
"""Text such as "false", "no" and "0" is off, and text that is neither on nor off is refused."""
Count = Annotated[int, Field(ge=1), _NUMBER, must_be("a whole number from 1")]
Index = Annotated[int, Field(ge=0), _NUMBER, must_be("a whole number from 0")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER, must_be("a number above 0")]
FromZero = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER, must_be("a number from 0")]
FromOne = Annotated[float, Field(ge=1, allow_inf_nan=False), _NUMBER, must_be("a number from 1")]
Bytes = Annotated[int, PlainValidator(_bytes)]
Location = Annotated[str | os.PathLike[str], PlainValidator(_path)]
Text = Annotated[str, must_be("text")]
Texts = Annotated[tuple[str, ...], LISTED, must_be("text, or a list of texts")]
Names = Annotated[Texts, AfterValidator(lambda names: tuple(sorted(set(names))))]
"""The values of a repeatable option whose order does not matter."""
NamesOrNone = Annotated[Names, AfterValidator(lambda names: () if names == ("none",) else names)]
"""A command line has no other way to give an empty list."""


def not_among(value: Any, valid: list[str]) -> str:
    close = difflib.get_close_matches(str(value), valid, 1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return f"cannot be {value!r}. It takes {', '.join(valid)}.{hint}"


def complaint(error: ValidationError) -> str:
    """What is wrong with the first bad value, to follow its name."""
    first = error.errors()[0]
    if first["type"] == "literal_error":
        return not_among(first["input"], re.findall("'(.*?)'", first["ctx"]["expected"]))
    if first["type"] == "value_error":
        return f"{first['ctx']['error']}."
    return f"is not valid: {first['msg']}."


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def checked(name: str, kind: Any, value: Any) -> Any:
    """One argument of a public function, as a value of the type `kind`."""
    try:
        return adapter(kind).validate_python(value)
    except ValidationError as error:
        raise OptionError(f"{name} {complaint(error)}") from None


def whole(name: str, value: Any, least: int = 1) -> int:
    """`least` is 0 or 1."""
    return checked(name, (Index, Count)[least], value)


def switch(name: str, value: Any) -> bool:
    return value is not None and checked(name, Switch, value)
