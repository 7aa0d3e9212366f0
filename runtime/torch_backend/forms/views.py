"""Forms of the operators that make, rearrange, join and cut tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from opgraph.ir.box import Box
from opgraph.ir.dims import concrete
from runtime.torch_backend.forms.site import Form, Operand, Site
from runtime.torch_backend.tensors import from_numpy, select, take, to_device


def _constant(site: Site, values: Sequence[Any], shape: Sequence[int], dtype: str) -> Operand:
    return to_device(from_numpy(np.array(values, dtype).reshape(shape)), site.device)


def _range(site: Site, start: Any, step: Any, first: int, **attrs: Any) -> Operand:
    values = start + np.arange(first, first + site.shape[0]) * step
    return _constant(site, values, site.shape, attrs["dtype"])


def _ascending(axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    """The index of the same elements with a positive step, which is all that PyTorch takes."""
    first = start if step > 0 else start + (count - 1) * step
    return (*[slice(None)] * axis, slice(first, first + (count - 1) * abs(step) + 1, abs(step)))


def _slice(site: Site, x: Operand, axis: int, start: int, count: int, step: int) -> Operand:
    part = x[_ascending(axis, start, count, step)]
    return part if step > 0 else part.flip(axis)


def _unslice(site: Site, x: Operand, axis: int, start: int, size: int, step: int) -> Operand:
    whole = x.new_zeros(site.shape)
    if count := x.shape[axis]:
        whole[_ascending(axis, start, count, step)].copy_(x if step > 0 else x.flip(axis))
    return whole


def pack(parts: Sequence[Operand], shapes: Sequence[Sequence[int]]) -> Operand:
    """The parts end to end in new memory, each copied once even if it is strided."""
    sizes = [prod(shape) for shape in shapes]
    flat = parts[0].new_empty(sum(sizes))
    start = 0
    for part, shape, size in zip(parts, shapes, sizes, strict=True):
        if size:
            flat.narrow(0, start, size).view(tuple(shape)).copy_(part)
        start += size
    return flat


def unpack(flat: Operand, shapes: Sequence[Sequence[int]]) -> list[Operand]:
    pieces = flat.split_with_sizes([prod(shape) for shape in shapes])
    return [pieces[index].reshape(tuple(shape)) for index, shape in enumerate(shapes)]


def join(parts: Sequence[Operand], whole: Box, pieces: Sequence[Box]) -> Operand:
    """The box `whole` in new memory, from its pieces in their factored shapes."""
    joined = parts[0].new_empty(concrete(whole.shape, {}))
    for part, piece in zip(parts, pieces, strict=True):
        if 0 not in piece.extents:
            select(joined, piece, whole).copy_(part)
    return joined


def _split(site: Site, x: Operand, axis: int, sizes: Sequence[int]) -> list[Operand]:
    parts = x.split_with_sizes(list(sizes), axis)
    return [parts[index] for index in range(len(sizes))]


FORMS: dict[str, Form] = {
    "Concat": lambda site, *parts, axis: torch.cat(parts, axis),
    "Constant": _constant,
    "Expand": lambda site, x, shape: x.expand(shape),
    "FillV2": lambda site, value, shape: value.expand(shape),
    "JoinRanks": lambda site, *parts, whole, pieces: join(parts, whole, pieces),
    "LocalSlice": lambda site, x, have, want: take(x, want, have),
    "MicroBatch": lambda site, x, axis, start, count: x.narrow(axis, start, count),
    "Pack": lambda site, *parts: pack(parts, [part.shape for part in parts]),
    "Range": _range,
    "Reshape": lambda site, x, shape: x.reshape(site.shape),
    "Slice": _slice,
    "Split": _split,
    "SplitByRank": lambda site, x, whole, pieces: [select(x, piece, whole) for piece in pieces],
    "Transpose": lambda site, x, perm: x.permute(perm),
    "Unpack": lambda site, x, shapes: unpack(x, shapes),
    "Unslice": _unslice,
}
