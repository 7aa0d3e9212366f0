"""Describes everything in Python on which a module's `forward` could depend.

A graph holds for as long as the description stays the same. Tensors are described by identity,
shape and dtype. Their values are never read.
"""

from __future__ import annotations

import dis
import logging
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from itertools import count, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

_DEPTH = 8
"""How many containers, objects or functions deep the description goes from each module."""
_ITEMS = 4096
"""How many items of one container, or bytes of one array, are described."""

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_IMMUTABLE = tuple, frozenset, type, MethodType, partial
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
HOOKS = (*FORWARD_HOOKS, *BACKWARD_HOOKS)
"""A module's tables of hooks. PyTorch's global ones have `_global` before these names."""
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_LIBRARIES = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), "<frozen")
_OPAQUE = frozenset({"torch", "opgraph", "shardtune", "random", "threading", "_thread", "_io"})
"""Objects of these packages, such as an optimizer, are described by their identity alone."""


def snapshot(module: nn.Module, skip: Collection[str] = ()) -> dict[str, object]:
    """The module's Python state by path, such as `layers.0.dropout.p` or `config.sliding_window`.

    It covers each submodule's class, mode, attributes and hooks, PyTorch's global module hooks, the
    attributes of the user's classes, and the globals and closure cells that the user's functions
    name. Two snapshots are equal if nothing changed between them. `skip` names attributes of the
    root to leave out, which may be tables of hooks such as `_forward_hooks`.
    """
    return State(module, skip).entries


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """The paths at which two snapshots differ."""
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def defining_files(module: nn.Module) -> list[ModuleType]:
    """The Python modules that define the classes of the module and its submodules."""
    names = {kind.__module__ for each in module.modules() for kind in type(each).__mro__}
    return [sys.modules[name] for name in names if name in sys.modules]


def is_users(code: CodeType) -> bool:
    """Whether the code is the user's own, and not that of Python or of an installed package."""
    return not code.co_filename.startswith(_LIBRARIES) and "site-packages" not in code.co_filename


class Same:
    """Equal only for the very same object. It keeps that alive, so its `id` is not used again."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


class State:
    """One walk over the Python state of a module, or over what another object can reach."""

    def __init__(self, module: object, skip: Collection[str] = ()) -> None:
        self.entries: dict[str, object] = {}
        self.holders: list[Any] = []
        """The containers, objects, classes and closure cells that the walk went through."""
        self.generators: list[Any] = []
        self.globals: list[tuple[dict[str, Any], str]] = []
        """Each global that is named, with its namespace."""
        self.tensors: dict[str, torch.Tensor] = {}
        """Those that are neither parameters nor buffers, or are also kept somewhere else."""
        self._seen: dict[int, tuple[str, object]] = {}
        self._classes: set[type] = set()
        with torch._C.DisableTorchFunction():
            if not isinstance(module, nn.Module):
                self._value("", module, _DEPTH)
                return
            modules = list(module.named_modules())
            self._seen |= {id(owner): (path, owner) for path, owner in modules}
            for path, owner in modules:
                self._module(path, owner, skip if owner is module else (), _DEPTH)
            for name in HOOKS:
                if hooks := getattr(nn.modules.module, f"_global{name}"):
                    self._value(f"global{name}", hooks, _DEPTH)

    def _module(self, path: str, module: nn.Module, skip: Collection[str], depth: int) -> None:
        entries, attributes, prefix = self.entries, vars(module), path and f"{path}."
        self.holders.append(module)
        entries[f"{prefix}__class__"] = (type(module), *module._modules.items())
        if type(module) not in self._classes:
            self._class(type(module))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            entries[prefix + name] = None if tensor is None else _tensor(tensor)
        for name in HOOKS:
            if attributes[name] and name not in skip:
                self._value(prefix + name, attributes[name], depth)
        for name in [name for name in attributes if name not in _BOOKKEEPING]:
            value = attributes[name]
            if name in skip:
                continue
            if type(value) in _SCALARS:
                entries[prefix + name] = (type(value), value)
            elif isinstance(value, torch.Tensor):
                entries[prefix + name] = _tensor(value)
                self.tensors[prefix + name] = value
            else:
                self._value(prefix + name, value, depth)

    def _class(self, kind: type, called: Iterable[str] = ("forward", "__call__")) -> None:
        """The data of the user's classes, and the methods that those `called` may lead to."""
        self._classes.add(kind)
        bases = [base for base in kind.__mro__[:-1] if base is not nn.Module]
        own = [base for base in bases if _is_users_class(base)]
        for base in own:
            self.holders.append(base)
            for name, value in vars(base).items():
                is_method = callable(value) or hasattr(value, "__get__")
                if not is_method and not name.startswith(("__", "_abc_")):
                    self._value(f"{base.__name__}.{name}", value, _DEPTH)
        waiting = list(called)
        reached = set(waiting)
        for name in waiting:
            for base in bases:
                method = vars(base).get(name)
                method = getattr(method, "fget", None) or getattr(method, "__func__", method)
                if hasattr(type(method), "cache_clear"):
                    self._value(f"{base.__name__}.{name}", method, _DEPTH)
                if not isinstance(method, FunctionType):
                    continue
                if is_users(method.__code__) or base in own:
                    self._value(f"{base.__name__}.{name}", method, _DEPTH)
                else:
                    self.entries[f"{base.__name__}.{name}"] = method
                while own and isinstance(method, FunctionType):
                    further = [each for each in _names(method.__code__)[1] if each not in reached]
                    reached.update(further)
                    waiting += further
                    method = getattr(method, "__wrapped__", None)

    def _value(self, path: str, value: Any, depth: int) -> None:
        kind, entries = type(value), self.entries
        if kind in _SCALARS or isinstance(value, Enum | np.number | np.bool_ | torch.device):
            entries[path] = (kind, value)
        elif isinstance(value, torch.Tensor):
            # A graph holds the values of a tensor that is no module's own, so count its writes.
            is_counted = not isinstance(value, nn.Parameter) and not value.is_inference()
            entries[path] = (*_tensor(value), value._version if is_counted else 0)
            self.tensors[path] = value
        elif isinstance(value, np.ndarray):
            content = value.tobytes() if value.nbytes <= _ITEMS else Same(value)
            entries[path] = (value.dtype, value.shape, content)
            if value.nbytes <= _ITEMS:
                self.holders.append(value)
        elif id(value) in self._seen and kind is not tuple:
            entries[path] = ("the same as", self._seen[id(value)][0])
        elif depth == 0:
            entries[path] = kind
        else:
            self._seen[id(value)] = path, value
            self._composite(path, value, depth - 1)

    def _composite(self, path: str, value: Any, depth: int) -> None:
        parts: Iterable[tuple[str, Any]] = ()
        description: object = type(value)
        if isinstance(value, nn.Module):
            for name, owner in value.named_modules(prefix=path):
                self._module(name, owner, (), depth)
        elif isinstance(value, dict):
            description = (type(value), len(value))
            parts = [(f"{path}[{_label(key)}]", x) for key, x in islice(value.items(), _ITEMS)]
        elif isinstance(value, list | tuple | deque):
            description = (type(value), len(value))
            parts = [(f"{path}[{index}]", x) for index, x in enumerate(islice(value, _ITEMS))]
        elif isinstance(value, set | frozenset):
            description = frozenset(x if type(x) in _SCALARS else Same(x) for x in value)
        elif isinstance(value, FunctionType):
            description, parts = value.__code__, self._named_by(path, value)
        elif isinstance(value, MethodType):
            parts = [(f"{path}.__func__", value.__func__), (f"{path}.__self__", value.__self__)]
        elif isinstance(value, partial):
            parts = [(f"{path}.{n}", getattr(value, n)) for n in ("func", "args", "keywords")]
        elif isinstance(value, type):
            description = Same(value)
            if value not in self._classes and _is_users_class(value):
                self._class(value, ("forward", "backward", "__call__"))
        elif isinstance(value, count):
            description = repr(value)
        elif _is_opaque(value):
            description = Same(value)
        else:
            parts = [(f"{path}.{name}", x) for name, x in attributes_of(value).items()]
            kind: type = type(value)
            if kind not in self._classes and _is_users_class(kind):
                self._class(kind, ("__call__",))
        self.entries[path] = description
        if not isinstance(value, _IMMUTABLE) and not _is_opaque(value):
            self.holders.append(value)
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        for name, part in parts:
            self._value(name, part, depth)

    def _named_by(self, path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """What the user's function reads from outside. Of a library's, only what it wraps."""
        code = function.__code__
        if function.__module__ and function.__module__.partition(".")[0] in _OPAQUE - {"torch"}:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                content = cell.cell_contents
            except ValueError:  # the variable is not assigned yet
                continue
            if is_users(code) or callable(content):
                self.holders.append(cell)
                yield f"{path}: {name}", content
        if not is_users(code):
            return
        if function.__defaults__:
            yield f"{path}.__defaults__", function.__defaults__
        named_globals, named_attributes = _names(code)
        for name in named_globals:
            self.globals.append((function.__globals__, name))
            value = function.__globals__.get(name)
            if not isinstance(value, ModuleType):
                yield f"{function.__module__}: {name}", value
            elif not (vars(value).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES):
                for attribute in (each for each in named_attributes if each in vars(value)):
                    self.globals.append((vars(value), attribute))
                    yield f"{value.__name__}: {attribute}", vars(value)[attribute]


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own attributes, whether they are in slots or not."""
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    filled = {n: getattr(value, n) for n in slots if not n.startswith("__") and hasattr(value, n)}
    return filled | getattr(value, "__dict__", {})


def _tensor(tensor: torch.Tensor) -> tuple[object, ...]:
    if type(tensor) in (nn.UninitializedParameter, nn.UninitializedBuffer):
        return (Same(tensor),)
    shape = tensor.shape
    if tensor._has_symbolic_sizes_strides:  # comparing symbolic sizes would constrain them
        return Same(tensor), str(shape), tensor.dtype, tensor.requires_grad
    return Same(tensor), shape, tensor.dtype, tensor.requires_grad


def _label(key: object) -> str:
    """The text of a tensor or a module would be slow to make, and would not tell it from others."""
    if isinstance(key, torch.Tensor | nn.Module):
        return f"<{type(key).__name__} at {id(key):#x}>"
    return repr(key)


def _is_opaque(value: object) -> bool:
    kind = type(value)
    if isinstance(value, dict | list | set | deque):
        return False
    if isinstance(value, (ModuleType, logging.Logger, *_GENERATORS)):
        return True
    if not (hasattr(value, "__dict__") or hasattr(kind, "__slots__")):
        return True
    is_hook = callable(value) and kind.__module__.startswith("torch.nn")
    return kind.__module__.partition(".")[0] in _OPAQUE and not is_hook


@lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__.partition(".")[0] in _OPAQUE | sys.stdlib_module_names:
        return False
    return file is None or not (file.startswith(_LIBRARIES) or "site-packages" in file)


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that this code and the functions within it name."""
    named_globals, attributes = [], []
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            named_globals.append(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")):
            attributes.append(instruction.argval)
        elif isinstance(instruction.argval, CodeType):
            inner = _names(instruction.argval)
            named_globals += inner[0]
            attributes += inner[1]
    return tuple(dict.fromkeys(named_globals)), tuple(dict.fromkeys(attributes))
