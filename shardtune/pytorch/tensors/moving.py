"""Moves tensors from any placement to any other, by exchanging the overlaps of the ranks' boxes.

A plan's own collectives serve the inside of a step. This serves its edges, where the placements
are not layouts on one mesh: each rank's own rows, a tensor that one stage holds, a whole tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from opgraph.ir.region import Region
from runtime.torch_backend.groups import all_to_all
from runtime.torch_backend.tensors import to_device
from shardtune.pytorch.placement import Placement

_MESSAGE_BYTES = 64 << 20
"""Tensors share one exchange until their whole sizes add up to this, which bounds the buffers."""
_ALIGNMENT = 16
"""Bytes. A piece in a buffer must start at a multiple of its element's size."""


class Move(NamedTuple):
    part: torch.Tensor
    have: Placement
    want: Placement


class _Route(NamedTuple):
    """One rank's share of a move. Regions are relative to the part that it has or wants."""

    is_local: bool
    """No rank needs anything from another."""
    kept: Region | None
    """Where the wanted part lies, if this rank has all of it."""
    sends: tuple[tuple[int, Region], ...]
    receives: tuple[tuple[int, Region], ...]


@lru_cache(maxsize=4096)
def _route(have: Placement, want: Placement, rank: int) -> _Route:
    held, wanted = (
        [Region.of(box) if box else None for box in each.boxes] for each in (have, want)
    )
    own = held[rank]
    kept, sends, receives, is_local = None, [], [], True
    for target, (has, needs) in enumerate(zip(held, wanted, strict=True)):
        if not needs or not needs.size:
            continue
        if has and has.overlap(needs).size == needs.size:
            kept = needs.within(has) if target == rank else kept
            continue
        is_local = False
        if own and have.is_first_holder(rank):
            overlap = own.overlap(needs)
            if overlap.size:
                sends.append((target, overlap.within(own)))
        if target == rank:
            overlaps = ((source, Region.of(box).overlap(needs)) for source, box in have.pieces)
            receives = [(source, each.within(needs)) for source, each in overlaps if each.size]
    return _Route(is_local, kept, tuple(sends), tuple(receives))


def _index(region: Region, device: torch.device) -> Any:
    return tuple(
        each
        if isinstance(each, slice) or each is ...
        else to_device(torch.tensor(each, device="cpu"), device)
        for each in region.index
    )


def move(moves: Mapping[str, Move], rank: int) -> dict[str, torch.Tensor]:
    """This rank's wanted part of each tensor. It may be a view of the part that it had.

    Every rank calls this with the same names and placements. Elements that no rank had are zero.
    """
    results, exchanged = {}, []
    for name, (part, have, want) in moves.items():
        if have == want:
            results[name] = part
            continue
        route = _route(have, want, rank)
        if route.kept:
            results[name] = part[_index(route.kept, part.device)]
        else:
            results[name] = part.new_zeros(want.local_shape(rank))
        if not route.is_local:
            exchanged.append(name)
    for names in _in_messages(exchanged, moves):
        _exchange({name: moves[name] for name in names}, results, rank)
    return results


def gathered(part: torch.Tensor, placement: Placement, rank: int) -> torch.Tensor:
    """The whole tensor, on every rank. It is `part` itself if every rank holds it all."""
    if placement.is_replicated:
        return part
    whole = Placement.whole(placement.shape, len(placement.boxes))
    return move({"": Move(part, placement, whole)}, rank)[""]


def _in_messages(names: list[str], moves: Mapping[str, Move]) -> Iterator[list[str]]:
    message: list[str] = []
    size = 0
    for name in names:
        message.append(name)
        size += prod(moves[name].have.shape) * moves[name].part.element_size()
        if size >= _MESSAGE_BYTES or name == names[-1]:
            yield message
            message, size = [], 0


def _exchange(moves: Mapping[str, Move], results: Mapping[str, torch.Tensor], rank: int) -> None:
    routes = {name: _route(have, want, rank) for name, (_, have, want) in moves.items()}
    ranks = len(next(iter(moves.values())).have.boxes)
    sends = [(to, moves[name].part, at) for name, r in routes.items() for to, at in r.sends]
    receives = [(of, results[name], at) for name, r in routes.items() for of, at in r.receives]
    device = next(iter(moves.values())).part.device
    outgoing, send_sizes, outboxes = _buffer(sends, ranks, device)
    incoming, receive_sizes, inboxes = _buffer(receives, ranks, device)
    for (_, part, region), outbox in zip(sends, outboxes, strict=True):
        outbox.copy_(part[_index(region, device)])
    all_to_all(incoming, outgoing, receive_sizes, send_sizes)
    for (_, result, region), inbox in zip(receives, inboxes, strict=True):
        result[_index(region, device)] = inbox


def _buffer(
    pieces: list[tuple[int, torch.Tensor, Region]], ranks: int, device: torch.device
) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
    """Bytes for the pieces in the order of their peers, each peer's count, and their views."""
    lengths = [region.size * tensor.element_size() for _, tensor, region in pieces]
    sizes, starts, end = [0] * ranks, {}, 0
    for number in sorted(range(len(pieces)), key=lambda each: pieces[each][0]):
        padded = -(-lengths[number] // _ALIGNMENT) * _ALIGNMENT
        starts[number], end = end, end + padded
        sizes[pieces[number][0]] += padded
    buffer = torch.empty(end, dtype=torch.uint8, device=device)
    views = [
        buffer.narrow(0, starts[number], lengths[number]).view(tensor.dtype).view(region.shape)
        for number, (_, tensor, region) in enumerate(pieces)
    ]
    return buffer, sizes, views
