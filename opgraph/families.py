"""Finds the files of a folder of operators, converters or forms, so that none has to be listed."""

from collections.abc import Collection
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


def families(package: str, without: Collection[str] = ()) -> list[ModuleType]:
    names = (each.name for each in iter_modules(import_module(package).__path__))
    return [import_module(f"{package}.{name}") for name in names if name not in without]
