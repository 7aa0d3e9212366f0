"""The safetensors format: 8 bytes of length, a JSON header, and the tensors' bytes end to end.

The `safetensors` library neither writes a file piece by piece nor says where a tensor lies in one.
Devices need both, so this module handles the header itself.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from opgraph.errors import RunError
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.sources import Shape, Source
from shardtune.common.files import Chunk, bytes_in
from shardtune.storage.location import Location

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype("complex64"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000


class Entry(NamedTuple):
    """One tensor of a file."""

    source: Source
    shape: Shape
    dtype: np.dtype


def read_entries(file: Location) -> dict[str, Entry]:
    try:
        if (size := file.size()) is None:
            raise ValueError("it is missing")
        length = int.from_bytes(file.read(0, 8), "little")
        if not 2 <= length <= min(size - 8, _LONGEST_HEADER):
            raise ValueError("it is cut short, or is another kind of file")
        header = json.loads(file.read(8, length))
        header.pop(_METADATA, None)
        return {name: _entry(file, 8 + length, size, **each) for name, each in header.items()}
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RunError(f"cannot read '{file}' as a safetensors file: {error}.") from error


def _entry(
    file: Location, start: int, size: int, dtype: str, shape: list[int], data_offsets: list[int]
) -> Entry:
    if dtype not in _DTYPES:
        raise ValueError(f"the type {dtype} is not supported")
    first, end = data_offsets
    are_counts = all(type(number) is int and number >= 0 for number in (first, end, *shape))
    if not are_counts or end - first != prod(shape) * _DTYPES[dtype].itemsize:
        raise ValueError("its header is damaged")
    if start + end > size:
        raise ValueError("it is cut short")
    return Entry(file.source(start + first, _DTYPES[dtype]), tuple(shape), _DTYPES[dtype])


def encoded(
    types: Mapping[str, tuple[np.dtype, Shape]], blocks_of: Callable[[str], Iterable[np.ndarray]]
) -> Iterator[Chunk]:
    """A file's bytes. `blocks_of` gives the values of a tensor in row-major order."""
    for name, (dtype, _) in types.items():
        if dtype not in _CODES:
            raise RunError(f"'{name}' cannot be saved: its type, {dtype}, is not supported.")
    names = sorted(types, key=lambda name: -types[name][0].itemsize)  # so that all are aligned
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = types[name]
        start, end = end, end + prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from (bytes_in(np.asarray(block, types[name][0])) for block in blocks_of(name))
