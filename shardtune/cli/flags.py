"""Makes a command's flags from a list of options.

A flag that is not on the command line is passed on as None, so that it counts as not given.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, get_origin

import click

from shardtune.options.listing import Function, options_of


def _assignments(
    context: click.Context, parameter: click.Parameter, given: Sequence[str]
) -> dict[str, str] | None:
    assigned: dict[str, str] = {}
    for text in given:
        name, _, value = map(str.strip, text.rpartition("="))
        if not name or not value:
            raise click.BadParameter(f"'{text}' is not {parameter.metavar}.")
        # A name that is given again takes the later place too, since the order of pins matters.
        assigned.pop(name, None)
        assigned[name] = value
    return assigned or None


def _unless_empty(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
    return given or None


def flag(kind: type, name: str, **overrides: Any) -> Callable[[Function], Function]:
    """The flag of one option. `overrides` are arguments of `click.option`."""
    option = options_of(kind)[name]
    arguments: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if option.kind is bool:
        arguments |= {"is_flag": True, "callback": _unless_empty}
    elif get_origin(option.kind) is Mapping:
        arguments |= {"multiple": True, "callback": _assignments}
    elif get_origin(option.kind) is tuple:
        arguments |= {"multiple": True, "callback": _unless_empty}
    else:
        if option.choices:
            arguments["type"] = click.Choice(option.choices)
        elif option.kind in (int, float) and not option.metavar:
            arguments["type"] = option.kind
        if option.default is not None and "help" not in overrides:
            arguments["help"] += f"  [default: {option.default}]"
    return click.option(option.flag, option.keyword, **arguments | overrides)


def flags(
    kind: type, *only: str, first: Sequence[str] = (), without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """The flags of the options that are named in `only`, or else of all in the list."""
    names = [name for name in dict.fromkeys([*first, *options_of(kind)]) if name not in without]

    def add(command: Function) -> Function:
        for name in reversed(only or names):
            command = flag(kind, name)(command)
        return command

    return add
