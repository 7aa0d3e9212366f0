"""Stores Python data as JSON, so that it comes back equal and nothing is unpickled.

JSON alone would turn tuples into lists and integer keys into strings. So whatever it cannot hold
becomes an object that names its type: `(1, 2)` is stored as `{"$type": "tuple", "value": [1, 2]}`.
"""

from __future__ import annotations

import base64
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph.errors import OptionError
from shardtune.common.files import bytes_in

_TYPE = "$type"
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DEEPEST = 100


def encode(value: Any, where: str, depth: int = 0) -> Any:
    """The value as JSON data. `where` is its name in the error for what cannot be stored."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{where}[{key!r}]", depth + 1)

    if depth > _DEEPEST:
        raise OptionError(f"{where.partition('[')[0]} contains itself, so it cannot be saved.")
    if type(value) is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind in "biufcU":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return _tagged(kind, [value.dtype.str, value.shape, _text(bytes_in(np.asarray(value)))])
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, bytes):
        return _tagged("bytes", _text(value))
    elif isinstance(value, list):
        return [inner(item, place) for place, item in enumerate(value)]
    elif _is_plain_tensor(value):
        from runtime.torch_backend.tensors import as_bytes

        data = as_bytes(value.detach().cpu().resolve_conj().contiguous()).numpy().data
        return _tagged("tensor", [str(value.dtype), list(value.shape), _text(data)])
    elif type(value) is dict and _TYPE not in value and all(type(key) is str for key in value):
        return {key: inner(item, key) for key, item in value.items()}
    for kind, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return _tagged(kind, [[inner(key, key), inner(x, key)] for key, x in value.items()])
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return _tagged(kind, [inner(item, place) for place, item in enumerate(value)])
    raise OptionError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold, so nothing was "
        "saved. Give numbers, strings, bytes, arrays and whole tensors, in lists, tuples, sets "
        "and dicts."
    )


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: decode(item) for key, item in data.items()}
    kind, value = data[_TYPE], decode(data["value"])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    return _READERS[kind](value)


def _is_plain_tensor(value: Any) -> bool:
    """Whoever has a tensor has imported torch. A subclass may hold only a part of its values."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TYPE: kind, "value": value}


def _text(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()


def _array(value: list[Any]) -> np.ndarray:
    dtype, shape, text = value
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def _tensor(value: list[Any]) -> Any:
    import torch

    from runtime.torch_backend.tensors import as_bytes

    dtype, shape, text = value
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
    as_bytes(tensor).numpy()[...] = np.frombuffer(base64.b64decode(text), np.uint8)
    return tensor


_READERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "bytes": base64.b64decode,
    "array": _array,
    "scalar": lambda value: _array(value)[()],
    "tensor": _tensor,
}
