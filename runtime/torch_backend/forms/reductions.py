"""Forms of the operators that reduce, scan or sort along axes."""

from __future__ import annotations

from collections.abc import Callable

import torch

from runtime.torch_backend.forms.site import Form, Operand, Site, for_adding

Axes = tuple[int, ...]


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest value."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


def _sum(site: Site, x: Operand, axes: Axes) -> Operand:
    return x.sum(axes, keepdim=True, dtype=site.dtype) if axes else x


def _mean(site: Site, x: Operand, axes: Axes, count: int) -> Operand:
    """`count` is that of the whole tensor, so that the shards' results add up to the mean."""
    total = x.sum(axes, keepdim=True, dtype=site.dtype) if axes else x.clone()
    return total.div_(count, rounding_mode=None if site.dtype.is_floating_point else "trunc")


def _product(site: Site, x: Operand, axes: Axes) -> Operand:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=site.dtype)
    return x


def _extremum(function: Callable[..., Operand], of_nothing: int) -> Form:
    def form(site: Site, x: Operand, axes: Axes) -> Operand:
        if not x.shape.numel():
            return x.new_full(site.shape, extremes(site.dtype)[of_nothing])
        return function(x, axes, keepdim=True) if axes else x

    return form


def _cum_sum(site: Site, x: Operand, axis: int, exclusive: bool, reverse: bool) -> Operand:
    terms = for_adding(site, x.flip(axis) if reverse else x)
    sums = terms.cumsum(axis, dtype=None if site.dtype.is_floating_point else site.dtype)
    sums = sums.to(site.dtype)
    if exclusive:
        sums = sums.roll(1, axis)
        sums.narrow(axis, 0, 1).zero_()
    return sums.flip(axis) if reverse else sums


def _position(function: Callable[..., Operand]) -> Form:
    def form(site: Site, x: Operand, axis: int, last: bool) -> Operand:
        ordered = x.to(torch.uint8) if x.dtype == torch.bool else x
        found = function(ordered.flip(axis) if last else ordered, axis, keepdim=True)
        return x.shape[axis] - 1 - found if last else found

    return form


def _top_k(site: Site, x: Operand, k: int, axis: int, largest: bool) -> list[Operand]:
    """By a stable sort, since `torch.topk` does not promise which of equal values it takes."""
    ordered = torch.sort(x, stable=True, dim=axis, descending=largest)
    return [ordered[item].narrow(axis, 0, k).contiguous() for item in range(2)]


FORMS: dict[str, Form] = {
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "CumSum": _cum_sum,
    "ReduceMax": _extremum(torch.amax, of_nothing=0),
    "ReduceMean": _mean,
    "ReduceMin": _extremum(torch.amin, of_nothing=1),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "TopK": _top_k,
}
