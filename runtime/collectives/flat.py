"""Turns a collective node into the calls that one rank makes, on arrays that are fixed ahead.

Every collective is an exchange of boxes: a rank sends each member what that member wants of its
box, in pieces that fit the link. Sends and receives alternate piece by piece, so that no rank
waits for a peer that is waiting for it. Reductions take the members in rank order, so that
replicas agree bit for bit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from opgraph.ir.box import Box, chunk, coordinates, group_of
from opgraph.ir.graph import Node
from opgraph.ops.rule import UFUNCS
from runtime.blocks import blocks
from runtime.collectives.hierarchical import Hierarchical, by_host
from runtime.collectives.terms import reduce_terms
from runtime.transport.link import Call, Link

_SMALL_BYTES = 32 << 10
"""Up to here, an AllReduce is quicker in one round in which everyone sends everything."""


class Endpoint(NamedTuple):
    """One rank's view of its group: its own number, and a link to each peer."""

    rank: int
    links: Mapping[int, Link]
    hosts: Sequence[str] = ()
    """The host of each rank; empty if there is only one."""

    def within(self, ranks: range) -> Endpoint:
        """This endpoint in a group of only these ranks, which are numbered from 0 there."""
        links = {ranks.index(rank): link for rank, link in self.links.items() if rank in ranks}
        hosts = [self.hosts[rank] for rank in ranks] if self.hosts else ()
        return Endpoint(ranks.index(self.rank), links, hosts)


@dataclass
class CollectiveCalls:
    calls: list[Call] = field(default_factory=list)
    received: int = 0
    """Bytes that the calls take from other ranks."""
    opening: int = 0
    """How many of the first calls are sends that wait for nothing in this collective."""
    allocated: int = 0
    """Bytes of the buffers that the calls keep for partial sums."""


class _Group:
    """The members of one collective, seen from one of them."""

    def __init__(self, endpoint: Endpoint, members: Sequence[int]) -> None:
        self.me = members.index(endpoint.rank)
        self.links = {i: endpoint.links[rank] for i, rank in enumerate(members) if i != self.me}
        self.size = len(members)
        self.schedule = CollectiveCalls()

    def pieces(self, array: np.ndarray) -> list[np.ndarray]:
        """Both ends of a link cut a message alike, since they know its shape."""
        limit = min(link.capacity for link in self.links.values()) // array.itemsize
        return [array[index] for index in blocks(array.shape, limit)] if array.size else []

    def sends(self, parts: Sequence[np.ndarray]) -> list[list[Call]]:
        return [
            [partial(link.send, piece) for piece in self.pieces(parts[member])]
            for member, link in self.links.items()
        ]

    def takes(self, parts: Sequence[np.ndarray]) -> list[list[Call]]:
        self.schedule.received += sum(parts[member].nbytes for member in self.links)
        return [
            [partial(link.receive_into, piece) for piece in self.pieces(parts[member])]
            for member, link in self.links.items()
        ]

    def reductions(self, ufunc: np.ufunc, own: np.ndarray, out: np.ndarray) -> list[Call]:
        """A call for each piece, which takes the terms in the members' order."""
        self.schedule.received += out.nbytes * len(self.links)
        return [
            partial(reduce_terms, ufunc, [self.links.get(m, x) for m in range(self.size)], y)
            for x, y in zip(self.pieces(own), self.pieces(out), strict=True)
        ]

    def interleave(self, *sequences: list[Call]) -> None:
        """Add the first call of each sequence, then the second of each, and so on."""
        self.schedule.calls += [call for turn in zip_longest(*sequences) for call in turn if call]

    def run(self) -> None:
        for call in self.schedule.calls:
            call()


def _all_reduce(group: _Group, ufunc: np.ufunc, x: np.ndarray, out: np.ndarray) -> None:
    flat, out = x.reshape(-1, copy=False), out.reshape(-1, copy=False)
    if group.size == 2 or x.nbytes <= _SMALL_BYTES:
        group.interleave(*group.sends([flat] * group.size), group.reductions(ufunc, flat, out))
        return
    shares = [chunk(x.size, group.size, member) for member in range(group.size)]
    parts, results = ([a[start : start + n] for start, n in shares] for a in (flat, out))
    mine = results[group.me]
    group.interleave(*group.sends(parts), group.reductions(ufunc, parts[group.me], mine))
    group.interleave(*group.sends([mine] * group.size), *group.takes(results))


def _exchange(
    group: _Group,
    ufunc: np.ufunc | None,
    x: np.ndarray,
    out: np.ndarray,
    have: Sequence[Box],
    want: Sequence[Box],
) -> None:
    me = group.me
    outgoing = [have[me].overlap(box).select(x, have[me]) for box in want]
    sends = group.sends(outgoing)
    group.schedule.opening = sum(map(bool, sends))
    if ufunc:
        mine = want[me].select(out, want[me])
        group.interleave(*sends, group.reductions(ufunc, outgoing[me], mine))
        return
    incoming = [want[me].overlap(box).select(out, want[me]) for box in have]
    # Copied piece by piece too, while the piece that was just sent is still in cache.
    pairs = zip(group.pieces(incoming[me]), group.pieces(outgoing[me]), strict=True)
    own: list[Call] = [partial(np.copyto, target, source) for target, source in pairs]
    group.interleave(*sends, own, *group.takes(incoming))


def schedule(
    node: Node,
    x: np.ndarray,
    out: np.ndarray,
    endpoint: Endpoint,
    mesh: Sequence[int],
    sizes: Mapping[str, int],
) -> CollectiveCalls:
    """The calls that fill `out` from every member's `x`, which for AllReduce is contiguous."""
    members = group_of(mesh, node.attrs["axes"], endpoint.rank)
    group = _Group(endpoint, members)
    ufunc = UFUNCS.get(node.attrs.get("reduction", ""))
    host_groups = by_host(members, endpoint.hosts)
    levels = (
        Hierarchical(endpoint.rank, endpoint.links, host_groups, ufunc) if host_groups else None
    )
    if node.op.name == "AllReduce":
        assert ufunc
        if levels:
            levels.all_reduce(x, out)
        else:
            _all_reduce(group, ufunc, x, out)
    else:
        bindings = [{**sizes, **coordinates(mesh, member)} for member in members]
        have, want = ([node.attrs[key].at(each) for each in bindings] for key in ("have", "want"))
        if levels:
            levels.exchange(x, out, have, want)
        else:
            _exchange(group, ufunc, x, out, have, want)
    if levels:
        return CollectiveCalls(levels.calls, levels.received, allocated=levels.allocated)
    return group.schedule


def all_to_all(
    endpoint: Endpoint,
    members: Sequence[int],
    x: np.ndarray,
    out: np.ndarray,
    sent: Sequence[int],
    received: Sequence[int],
) -> None:
    """Send each member so many rows of `x`, and take so many from it into `out`, at once."""
    group = _Group(endpoint, members)
    outgoing, incoming = np.split(x, np.cumsum(sent))[:-1], np.split(out, np.cumsum(received))[:-1]
    incoming[group.me][...] = outgoing[group.me]
    group.interleave(*group.sends(outgoing), *group.takes(incoming))
    group.run()


def all_reduce(
    endpoint: Endpoint, members: Sequence[int], reduction: str, x: np.ndarray, out: np.ndarray
) -> None:
    """Like `all_to_all`, this runs at once, for arrays that are known only during the step."""
    group = _Group(endpoint, members)
    _all_reduce(group, UFUNCS[reduction], x, out)
    group.run()


def exchange(
    endpoint: Endpoint,
    members: Sequence[int],
    reduction: str,
    x: np.ndarray,
    out: np.ndarray,
    have: Sequence[Box],
    want: Sequence[Box],
) -> None:
    """The same for any other collective, given the boxes of all members."""
    group = _Group(endpoint, members)
    _exchange(group, UFUNCS.get(reduction), x, out, have, want)
    group.run()


def combined(
    endpoint: Endpoint, members: Sequence[int], own: np.ndarray, reduction: str
) -> np.ndarray:
    if len(members) == 1:
        return own
    all_reduce(endpoint, members, reduction, own, out := np.empty_like(own))
    return out


def barrier(endpoint: Endpoint, devices: int) -> list[Call]:
    """Calls that return once each of the first `devices` ranks has begun them.

    This is a dissemination barrier: in round k a rank signals the one 2**k further on. So it opens
    only a logarithmic number of connections.
    """
    calls: list[Call] = []
    signal, rank, links = np.zeros(1, np.int8), endpoint.rank, endpoint.links
    for distance in (1 << k for k in range((devices - 1).bit_length())):
        calls.append(partial(links[(rank + distance) % devices].send, signal))
        calls.append(partial(links[(rank - distance) % devices].receive_into, signal))
    return calls
