"""Forms of the operators that read or add at positions given by an index tensor.

A shard may hold only a range of the indexed axis. It then reads zeros at the positions that it
lacks, and adds nothing there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from opgraph.ops.resampling import local_taps
from runtime.torch_backend.forms.site import Form, Operand, Site, for_adding
from runtime.torch_backend.sizes import read_sizes

_OUT_OF_RANGE = "index {} is out of range for an axis of size {high}."
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def _positions(site: Site, index: Operand, size: int) -> Operand:
    """Indices in `range(size)`. Negative ones count from the end."""
    site.check(index, -size, size, _OUT_OF_RANGE)
    return index.long() % size


def _local(
    site: Site, index: Operand, count: int, size: int, offset: int
) -> tuple[Operand, Operand | None]:
    """Positions in a shard of `count` elements from `offset` on, and a mask of those that it lacks
    (None if it holds the whole axis)."""
    positions = _positions(site, index, size)
    if count == size:
        return positions, None
    local = positions - offset
    held = local.clamp(0, count - 1)
    return held, held != local


def _along(mask: Operand, axis: int, rank: int) -> Operand:
    return mask.reshape(-1, *[1] * (rank - axis - 1))


def _gather(site: Site, x: Operand, index: Operand, axis: int, size: int, offset: int) -> Operand:
    if not x.shape[axis]:
        return x.new_zeros(site.shape)
    local, lacking = _local(site, index, x.shape[axis], size, offset)
    picked = x.index_select(axis, local.reshape(-1))
    if lacking is not None:
        picked.masked_fill_(_along(lacking, axis, len(x.shape)), 0)
    return picked.reshape(site.shape)


def _scatter_add(
    site: Site, x: Operand, index: Operand, shape: Sequence[int], axis: int, size: int, offset: int
) -> Operand:
    local, lacking = _local(site, index, shape[axis], size, offset)
    rows = x.reshape(*shape[:axis], index.shape.numel(), *shape[axis + 1 :])
    if lacking is not None:
        rows = rows.masked_fill(_along(lacking, axis, len(shape)), 0)
    rows = for_adding(site, rows)
    return rows.new_zeros(shape).index_add_(axis, local.reshape(-1), rows).to(site.dtype)


def _gather_elements(
    site: Site, x: Operand, index: Operand, axis: int, size: int, offset: int
) -> Operand:
    if not x.shape[axis]:
        return x.new_zeros(site.shape)
    local, lacking = _local(site, index, x.shape[axis], size, offset)
    picked = x.gather(axis, local)
    return picked if lacking is None else picked.masked_fill_(lacking, 0)


def _scatter_elements_add(
    site: Site, x: Operand, index: Operand, shape: Sequence[int], axis: int, size: int, offset: int
) -> Operand:
    local, lacking = _local(site, index, shape[axis], size, offset)
    terms = for_adding(site, x if lacking is None else x.masked_fill(lacking, 0))
    return terms.new_zeros(shape).scatter_add_(axis, local, terms).to(site.dtype)


def _scatter_into(
    site: Site, x: Operand, index: Operand, updates: Operand, axis: int, reduction: str, **held: int
) -> Operand:
    """The updates that belong to other shards go to a spare row, which is then cut off."""
    count = x.shape[axis]
    local, lacking = _local(site, index, count, **held)
    if lacking is not None:
        x = torch.cat([x, x.narrow(axis, 0, 1)], axis)
        local = local.masked_fill(lacking, count)
    if reduction == "none":
        written = x.scatter(axis, local, updates)
    else:
        x, updates = for_adding(site, x), for_adding(site, updates)
        written = x.scatter_reduce(axis, local, updates, _REDUCTIONS[reduction]).to(site.dtype)
    return written if lacking is None else written.narrow(axis, 0, count).contiguous()


def _resample(site: Site, x: Operand, axis: int, **attrs: Any) -> Operand:
    if not x.shape[axis]:
        return x.new_zeros(site.shape)
    terms, taps = [], local_taps(int(x.shape[axis]), **read_sizes(attrs))
    for positions, weights in zip(*(each.T for each in taps), strict=True):
        term = x.index_select(axis, torch.tensor(positions.copy(), device=site.device))
        if (weights != 1).any():
            factors = torch.tensor(weights.copy(), device=site.device).to(site.dtype)
            term = term.mul_(_along(factors, axis, len(x.shape)))
        terms.append(term)
    return reduce(torch.add, terms)


def _columns(site: Site, shape: Sequence[int], index: Operand, batch_dims: int) -> list[Any]:
    """An index tensor for each leading axis of a tensor of this shape."""
    *lead, depth = index.shape
    columns = [
        site.arange(lead[axis]).reshape(-1, *[1] * (len(lead) - axis - 1))
        for axis in range(batch_dims)
    ]
    for number, size in enumerate(shape[batch_dims : batch_dims + depth]):
        columns.append(_positions(site, index.select(-1, number), size))
    return columns


def _gather_nd(site: Site, x: Operand, index: Operand, batch_dims: int) -> Operand:
    return torch.ops.aten.index.Tensor(x, _columns(site, x.shape, index, batch_dims))


def _scatter_nd_add(
    site: Site, x: Operand, index: Operand, shape: Sequence[int], batch_dims: int
) -> Operand:
    columns = _columns(site, shape, index, batch_dims)
    terms = for_adding(site, x)
    return terms.new_zeros(shape).index_put_(columns, terms, accumulate=True).to(site.dtype)


def _checked_index(site: Site, index: Operand, size: int) -> Operand:
    site.check(index, 0, size, _OUT_OF_RANGE)
    return index


FORMS: dict[str, Form] = {
    "CheckedIndex": _checked_index,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Resample": _resample,
    "ScatterAdd": _scatter_add,
    "ScatterElementsAdd": _scatter_elements_add,
    "ScatterInto": _scatter_into,
    "ScatterNDAdd": _scatter_nd_add,
}
