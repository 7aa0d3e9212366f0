"""A call of a module's `forward`: its tensors become the inputs of a graph, all else is fixed.

    tensors, form = flatten_call(module, args, kwargs)   # {"pair.x": ..., "pair.y": ...}
    arguments = Arguments(inputs, form)                  # `inputs` has a Value for each tensor
    args, kwargs = form.call(tensors)                    # the same call, or one with other tensors

Importing this file does not import torch.
"""

from __future__ import annotations

import inspect
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from opgraph.errors import InputError
from opgraph.ir.dims import Dim, symbol
from opgraph.ir.graph import Value
from opgraph.serialize import Json, decode, encode

BATCH, SEQUENCE, TARGET_SEQUENCE = "batch", "sequence", "target_sequence"

_DEPTH = 16
"""How deeply the containers of a call may be nested."""


@dataclass(frozen=True, eq=False)
class Form:
    """All of a call but its tensors. Calls of equal forms differ in their tensors alone.

    Each part of a call has a path: the argument's name, followed by keys, indices or field names,
    as in `pair.x` or `images.0`. A form is hashable, and holds no tensor.
    """

    positional: tuple[str, ...] = ()
    """The names of the arguments that were given by position, in order."""
    keywords: tuple[str, ...] = ()
    containers: Mapping[str, tuple[type, tuple[Any, ...]]] = field(default_factory=dict)
    """The class and the keys of each container that has a tensor somewhere in it, by path."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """What has no tensor in it, such as `use_cache=False`, by path."""

    def __post_init__(self) -> None:
        _ = self._key  # now, since the caller may change a list or an object later

    def call(self, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments of such a call with these tensors."""

        def build(path: str) -> Any:
            if path in self.containers:
                kind, keys = self.containers[path]
                return _assemble(kind, {key: build(f"{path}.{key}") for key in keys})
            return self.constants[path] if path in self.constants else tensors[path]

        return tuple(map(build, self.positional)), {name: build(name) for name in self.keywords}

    @cached_property
    def _key(self) -> Hashable:
        constants = frozenset((path, _comparable(path, x)) for path, x in self.constants.items())
        return self.positional, frozenset(self.keywords), tuple(self.containers.items()), constants

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def flatten_call(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], Form]:
    """The tensors and arrays of `module(*args, **kwargs)` by path, and the form of the call.

    Mappings, lists, tuples, named tuples and dataclasses are looked into. Positional arguments
    are named after the signature of `module.forward`: `x`, or `args.0` for `*args`. The tensors are
    the caller's own, not copies. One that is passed twice appears under both its paths.
    """
    return _flatten(dict(zip(_positional_names(module, len(args)), args, strict=True)), kwargs)


def as_call(batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """A batch as a call: a mapping holds keyword arguments, a tuple or list holds positional ones,
    and anything else is the only argument."""
    if isinstance(batch, Mapping):
        return (), batch
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


@dataclass(frozen=True)
class Arguments:
    """How `forward` is called."""

    inputs: tuple[Value, ...] = ()
    """The tensors, named by path. Their shapes name each size that could be dynamic."""
    form: Form | None = None
    """None if `forward` takes just these tensors, each as the keyword argument of its name."""

    @property
    def constants(self) -> Mapping[str, Any]:
        return self.form.constants if self.form else {}

    def call(self, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments, given a tensor for each of `inputs`."""
        form = self.form or Form(keywords=tuple(value.name for value in self.inputs))
        return form.call(tensors)

    def arrays_of(self, batch: Any) -> dict[str, Any]:
        """A batch as arrays. It may repeat the other arguments, but a graph has them built in."""
        args, kwargs = as_call(batch)
        names = self.form.positional if self.form else ()
        if len(args) > len(names):
            raise InputError(
                f"the batch holds {len(args)} positional arguments, but the plan was made for "
                f"{len(names)}. Give the inputs as a dict by name, as the search had them."
            )
        tensors, form = _flatten(dict(zip(names, args, strict=False)), kwargs)
        others = dict(form.constants)
        for name in others.keys() & self.constants.keys():
            value, searched = others.pop(name), self.constants[name]
            if json.dumps(value, default=repr) != json.dumps(searched):
                raise InputError(
                    f"the argument '{name}' is {value!r}, but the plan was made for "
                    f"{searched!r}. Search again to change it."
                )
        return as_arrays(tensors) | others

    def to_json(self) -> Json:
        """Classes are not stored: a sequence is read back as a list, and the rest as dicts."""
        inputs = [[value.name, value.dtype.name, encode(value.shape)] for value in self.inputs]
        data: Json = {"inputs": inputs, "constants": dict(self.constants)}
        if self.form and (self.form.positional or self.form.containers):
            containers = {
                path: [issubclass(kind, list | tuple), [str(key) for key in keys]]
                for path, (kind, keys) in self.form.containers.items()
            }
            data["form"] = [list(self.form.positional), list(self.form.keywords), containers]
        return data

    @classmethod
    def from_json(cls, data: Json) -> Arguments:
        inputs = tuple(
            Value(name, np.dtype(kind), decode(shape)) for name, kind, shape in data["inputs"]
        )
        flat: Any = (), [*(value.name for value in inputs), *data["constants"]], {}
        positional, keywords, stored = data.get("form", flat)
        containers = {
            path: (list if is_sequence else dict, tuple(keys))
            for path, (is_sequence, keys) in stored.items()
        }
        return cls(inputs, Form(tuple(positional), tuple(keywords), containers, data["constants"]))


def _positional_names(module: Any, count: int) -> list[str]:
    if count == 0:
        return []
    names: list[str] = []
    for each in inspect.signature(module.forward).parameters.values():
        if each.kind is each.VAR_POSITIONAL:
            names += [f"{each.name}.{index}" for index in range(count)]
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            names.append(each.name)
    if count > len(names):
        raise InputError(
            f"{type(module).__name__}.forward({', '.join(names)}) cannot take {count} "
            "positional arguments."
        )
    return names[:count]


def _flatten(
    positional: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], Form]:
    tensors: dict[str, Any] = {}
    containers: dict[str, tuple[type, tuple[Any, ...]]] = {}
    constants: dict[str, Any] = {}

    def visit(path: str, value: Any) -> None:
        if path in tensors or path in containers or path in constants:
            raise InputError(f"two of the arguments are named '{path}'. Give it only once.")
        if _is_tensor(value):
            tensors[path] = value
        elif _has_tensor(path, value):
            parts = _parts(value)
            containers[path] = type(value), tuple(parts)
            for key, part in parts.items():
                visit(f"{path}.{key}", part)
        else:
            constants[path] = value.item() if isinstance(value, np.generic) else value

    for name, value in (*positional.items(), *keywords.items()):
        visit(name, value)
    return tensors, Form(tuple(positional), tuple(keywords), containers, constants)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "shape"))


def _has_tensor(path: str, value: Any, depth: int = _DEPTH) -> bool:
    if depth == 0:
        raise InputError(f"the argument '{path}' contains itself, or is nested too deeply.")
    return _is_tensor(value) or any(_has_tensor(path, x, depth - 1) for x in _parts(value).values())


def _parts(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key. Anything else holds nothing."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        declared = {each.name: getattr(value, each.name, None) for each in fields(value)}
        return declared | getattr(value, "__dict__", {})
    return vars(value) if isinstance(value, SimpleNamespace) else {}


def _assemble(kind: Any, parts: dict[Any, Any]) -> Any:
    if issubclass(kind, Mapping):  # a ModelOutput is both a mapping and a dataclass
        if is_dataclass(kind):
            return kind(**parts)  # type: ignore[operator]
        return parts if issubclass(kind, defaultdict) else kind(parts)
    if issubclass(kind, tuple | list):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(parts.values())
    made = kind.__new__(kind)  # `__post_init__` has already done its work on these values
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


def _comparable(path: str, value: Any, depth: int = 4) -> object:
    """A constant as something hashable. Its type is a part of it, since `1 == 1.0 == True`."""
    if _is_tensor(value):
        raise InputError(
            f"the argument '{path}' keeps tensors in an object that is not a dict, a list, a "
            "tuple or a dataclass. Pass them in one of those."
        )
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, set | frozenset):
        return frozenset(value)
    parts = _parts(value)
    if not parts and not isinstance(value, Enum) and not callable(value):
        parts = getattr(value, "__dict__", {})
    if parts and depth:
        return type(value), *((k, _comparable(path, x, depth - 1)) for k, x in parts.items())
    return (type(value), value) if isinstance(value, Hashable) and not parts else type(value)


def as_arrays(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Tensors as arrays, with half precision widened to float32."""
    arrays = {}
    for name, value in tensors.items():
        if isinstance(value, np.ndarray):
            arrays[name] = value
        else:
            tensor = value.detach().cpu()
            is_half = tensor.is_floating_point() and tensor.element_size() < 4
            arrays[name] = (tensor.float() if is_half else tensor).numpy()
    return arrays


def arrays_among(given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The tensors among keyword arguments, as arrays by path."""
    return as_arrays(_flatten({}, given)[0])


def check_constants(constants: Mapping[str, Any]) -> None:
    """They are stored in the run, so they must be plain data."""
    for name, value in constants.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the argument '{name}' is a {type(value).__name__}, but an argument must be a "
                "tensor, an array, a container of those, or plain data such as a number, a string "
                "or None. Wrap the model in a module that supplies this argument itself."
            ) from error


def named_inputs(arrays: Mapping[str, np.ndarray], floats: np.dtype) -> tuple[Value, ...]:
    """Inputs for these arrays, with names for their sizes, and with `floats` as their float dtype.

    The first axis of the first array is `batch`. The second axis of the first matrix of integers
    is `sequence`, or else that of the first array of rank 3, and another length of that kind is
    `target_sequence`. The same sizes at the same axes of other arrays get the same names.
    """
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"input '{name}' has dtype {array.dtype}, which is not numeric.")
    rows = next((array.shape[0] for array in arrays.values() if array.ndim), None)
    batched = [array for array in arrays.values() if array.shape[:1] == (rows,)]
    tokens = [array for array in batched if array.ndim == 2 and array.dtype.kind != "f"]
    lengths = dict.fromkeys(a.shape[1] for a in tokens or [a for a in batched if a.ndim == 3])
    names = dict(zip(lengths, (SEQUENCE, TARGET_SEQUENCE), strict=False))

    def dim(name: str, array: np.ndarray, axis: int) -> Dim:
        size = array.shape[axis]
        if axis == 0 and size == rows:
            return symbol(BATCH)
        in_sequence = axis == 1 and array.ndim <= 3 and array.shape[0] == rows
        in_mask = "mask" in name and axis >= array.ndim - 2
        return symbol(names[size]) if size in names and (in_sequence or in_mask) else size

    return tuple(
        Value(
            name,
            floats if array.dtype.kind == "f" else array.dtype,
            tuple(dim(name, array, axis) for axis in range(array.ndim)),
        )
        for name, array in arrays.items()
    )
