"""Forms of the products of experts, and of the sorted form in which they run.

Each is one call of a plain function, which takes the number of rows from the tensors themselves.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from runtime.torch_backend.forms.site import Form, Operand, Site, in_step

_ALIGNMENT = 16
"""Bytes. PyTorch's grouped product needs every row to start at a multiple of this."""


def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    chosen, order = ids.reshape(-1).long().clamp(0, experts - 1).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    starts = torch.searchsorted(chosen, torch.arange(experts + 1, device=ids.device))
    return order, places, starts.diff()[None]


@torch.compiler.disable
def read_counts(counts: Tensor) -> Tensor:
    return counts.to("cpu", copy=True)


@torch.compiler.disable
def arrivals(counts: Tensor, read: Tensor, first: int, experts: int) -> tuple[Tensor, Tensor]:
    own, rows = counts[:, first : first + experts], int(read[:, first : first + experts].sum())
    arriving, numbers = own.flatten(), torch.arange(rows, device=counts.device)
    ends = own.T.flatten().cumsum(0).view(own.T.shape).T.flatten()
    shifts = ends - arriving.cumsum(0)
    places = numbers + shifts.repeat_interleave(arriving, output_size=rows)
    return torch.empty_like(places).scatter_(0, places, numbers), places


def _is_aligned(x: Tensor) -> bool:
    lengths = *x.shape[-2:][x.dim() == 2 :], x.storage_offset()
    is_taken = x.numel() > 0 and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return is_taken and all(n * x.element_size() % _ALIGNMENT == 0 for n in lengths)


def _ends(counts: Tensor, first: int, experts: int) -> Tensor:
    return counts[:, first : first + experts].sum(0).cumsum(0, dtype=torch.int32)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]


@torch.compiler.disable
def grouped_matmul(rows: Tensor, w: Tensor, counts: Tensor, transposed: bool, first: int) -> Tensor:
    rows, w, ends = rows.contiguous(), w.contiguous(), _ends(counts, first, len(w))
    matrices = w.mT if transposed else w
    if _is_aligned(rows) and _is_aligned(w):
        return torch._grouped_mm(rows, matrices, ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, group in zip(matrices, _groups(ends), strict=True):
        torch.mm(rows[group], matrix, out=out[group])
    return out


@torch.compiler.disable
def grouped_gradient(a: Tensor, b: Tensor, counts: Tensor, experts: int, first: int) -> Tensor:
    a, b, ends = a.contiguous(), b.contiguous(), _ends(counts, first, experts)
    if experts and _is_aligned(a) and _is_aligned(b):
        return torch._grouped_mm(a.T, b, ends)
    out = a.new_empty(experts, a.shape[1], b.shape[1])
    for matrix, group in zip(out, _groups(ends), strict=True):
        torch.mm(a[group].T, b[group], out=matrix)
    return out


def _route(site: Site, ids: Operand, experts: int) -> tuple[Operand, ...]:
    site.check(ids, 0, experts, "a token chose expert {}, but there are {high} experts.")
    found = in_step(route, ids, experts)
    return found[0], found[1], found[2]


def _arrivals(
    site: Site, counts: Operand, read: Operand, first: int, experts: int, rows: int
) -> tuple[Operand, ...]:
    found = in_step(arrivals, counts, read, first, experts)
    return found[0], found[1]


def _sort_rows(site: Site, x: Operand, order: Operand, slots: int) -> Operand:
    return torch.index_select(x, 0, order if slots == 1 else order // slots)


def _unsort_rows(site: Site, rows: Operand, places: Operand, slots: int) -> Operand:
    if slots == 1:
        return torch.index_select(rows, 0, places)
    return torch.nn.functional.embedding_bag(places.view(-1, slots), rows, mode="sum")


def _dispatch(site: Site, x: Operand, w: Operand, ids: Operand, transposed: bool) -> Operand:
    order, places, counts = _route(site, ids, w.shape[0])
    rows = _sort_rows(site, x, order, ids.shape[1])
    return _unsort_rows(site, in_step(grouped_matmul, rows, w, counts, transposed, 0), places, 1)


def _combine(site: Site, h: Operand, w: Operand, ids: Operand, transposed: bool) -> Operand:
    order, places, counts = _route(site, ids, w.shape[0])
    rows = in_step(grouped_matmul, _sort_rows(site, h, order, 1), w, counts, transposed, 0)
    return _unsort_rows(site, rows, places, ids.shape[1])


def _expert_gradient(
    site: Site, x: Operand, h: Operand, ids: Operand, transposed: bool, experts: int
) -> Operand:
    order, _, counts = _route(site, ids, experts)
    rows = _sort_rows(site, x, order, ids.shape[1]), _sort_rows(site, h, order, 1)
    return in_step(grouped_gradient, *(rows[::-1] if transposed else rows), counts, experts, 0)


FORMS: dict[str, Form] = {
    "Arrivals": _arrivals,
    "Combine": _combine,
    "Dispatch": _dispatch,
    "ExpertGradient": _expert_gradient,
    "GroupedGradient": lambda site, a, b, counts, experts, first, filled: in_step(
        grouped_gradient, a, b, counts, experts, first
    ),
    "GroupedMatMul": lambda site, rows, w, counts, transposed, first, filled: in_step(
        grouped_matmul, rows, w, counts, transposed, first
    ),
    "ReadCounts": lambda site, counts: in_step(read_counts, counts),
    "Route": _route,
    "SortRows": _sort_rows,
    "UnsortRows": _unsort_rows,
}
