"""Lists of options. A list is a dataclass whose fields have a type, a default and a help text.

Pydantic checks a call's keywords against the list, and `cli/flags.py` makes flags from it.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import ValidationError

from opgraph.errors import OptionError
from shardtune.options.values import adapter, complaint

Options = TypeVar("Options")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    metavar: str | None = None
    """How `--help` shows the value."""
    flag: str = ""
    keyword: str = ""
    """By default, the flag and the keyword follow from the field's name."""
    hint: Any = None
    """The field's type, without its checks."""

    @property
    def kind(self) -> Any:
        """The type of a value that is not None."""
        if get_origin(self.hint) in (Union, UnionType):
            return next(each for each in get_args(self.hint) if each is not NoneType)
        return self.hint

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


def option(
    default: Any, help: str, metavar: str | None = None, flag: str = "", keyword: str = ""
) -> Any:
    """A field of a list of options."""
    described = Option(default, help, metavar, flag, keyword)
    return field(default_factory=lambda: default, metadata={"option": described})


@cache
def options_of(kind: type) -> dict[str, Option]:
    """The options of a list, by their fields' names."""
    hints, found = get_type_hints(kind), {}
    for each in fields(kind):
        described = each.metadata["option"]
        flag = described.flag or f"--{each.name.replace('_', '-')}"
        keyword = described.keyword or each.name
        found[each.name] = replace(described, flag=flag, keyword=keyword, hint=hints[each.name])
    return found


def given_values(kind: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's keywords by their fields' names. One that is None counts as not given."""
    names = {each.keyword: name for name, each in options_of(kind).items()}
    unknown = [keyword for keyword in keywords if keyword not in names]
    if unknown:
        close = get_close_matches(unknown[0], names, 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"The options are {', '.join(names)}."
        raise OptionError(f"'{unknown[0]}' is not an option. {hint}")
    return {names[keyword]: value for keyword, value in keywords.items() if value is not None}


def read_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """Check each of the given values, and give the other options their defaults."""
    listing: type = kind
    try:
        return adapter(listing).validate_python(given)
    except ValidationError as error:
        name, *within = map(str, error.errors()[0]["loc"])
        flag = options_of(listing)[name].flag
        raise OptionError(" ".join([flag, *within, complaint(error)])) from None


def taking(kind: type) -> Callable[[Function], Function]:
    """Makes `help` show the options that a function takes through `**keywords`."""

    def document(function: Function) -> Function:
        signature, options = inspect.signature(function), options_of(kind).values()
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(each.keyword, inspect.Parameter.KEYWORD_ONLY, default=each.default)
            for each in options
            if each.keyword not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        entries = "\n".join(map(_entry, options))
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{entries}"
        return function

    return document


def _entry(described: Option) -> str:
    text = f"{described.keyword}: {described.help}"
    if described.choices:
        text += f" One of {', '.join(described.choices)}."
    return textwrap.fill(text, 88, subsequent_indent="    ")
