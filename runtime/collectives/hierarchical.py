"""Collectives of groups that have several members on a host and span several hosts.

Terms are reduced within a host before they cross, and what several devices of a host want crosses
once and is passed on. A host's devices take turns at being the relay, so they share that work.
Sums go in rank order within a host and then in host order, so replicas agree bit for bit.
bfloat16 terms are added in float32, and rounded once within a host and once across hosts.

Each phase uses one kind of link, and links of a kind have one capacity. So the two ends of a link
cut a message alike, and the pieces of a reduction's terms line up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from opgraph.ir.box import Box, chunk
from runtime.blocks import blocks
from runtime.collectives.terms import reduce_terms
from runtime.transport.link import Call, Link

Summand = int | np.ndarray
"""The rank that sends it, or the array if it is here."""

_SMALL_BYTES = 256 << 10
"""Up to here, one crossing with more bytes is quicker than two with fewer."""


def by_host(members: Sequence[int], hosts: Sequence[str]) -> list[list[int]] | None:
    """The members on each host, or None if the group has just one level."""
    if not hosts:
        return None
    host_groups = [list(group) for _, group in groupby(members, key=hosts.__getitem__)]
    return host_groups if 1 < len(host_groups) < len(members) else None


class Hierarchical:
    """Builds the calls that one rank makes for one collective.

    `host_groups` lists the members on each host, and a member's *local rank* is its index in its
    list. A *share* is the part of the data whose reduction one member completes.
    """

    def __init__(
        self,
        rank: int,
        links: Mapping[int, Link],
        host_groups: list[list[int]],
        ufunc: np.ufunc | None,
    ) -> None:
        self.calls: list[Call] = []
        self.received = self.allocated = 0
        self._rank, self._links, self._host_groups, self._ufunc = rank, links, host_groups, ufunc
        self._host_group = {member: group for group in host_groups for member in group}
        self._local_rank = {
            member: local for group in host_groups for local, member in enumerate(group)
        }

    def all_reduce(self, x: np.ndarray, out: np.ndarray) -> None:
        flat, out = x.reshape(-1, copy=False), out.reshape(-1, copy=False)
        once = len(self._host_groups) == 2 or x.nbytes <= _SMALL_BYTES
        if once:  # every host finishes every share itself
            count = min(map(len, self._host_groups))
            shares = {member: local for member, local in self._local_rank.items() if local < count}
        else:
            count = len(self._local_rank)
            shares = {member: share for share, member in enumerate(self._local_rank)}
        ranges = [chunk(x.size, count, share) for share in range(count)]
        terms, sums = ([a[start : start + n] for start, n in ranges] for a in (flat, out))
        results = {member: sums[share] for member, share in shares.items()}
        self._reduce(shares, terms, results.get(self._rank))
        wanted = {
            (source, target): source
            for source in shares
            for target in (self._host_group[source] if once else self._local_rank)
            if source != target
        }
        self._spread(wanted, lambda target: results[self._rank], results.__getitem__)

    def exchange(
        self, x: np.ndarray, out: np.ndarray, have: Sequence[Box], want: Sequence[Box]
    ) -> None:
        """The boxes are in the members' order."""
        held, wanted = (dict(zip(self._local_rank, boxes, strict=True)) for boxes in (have, want))
        mine, goal = held[self._rank], wanted[self._rank]

        def outgoing(target: int) -> np.ndarray:
            return mine.overlap(wanted[target]).select(x, mine)

        def incoming(source: int) -> np.ndarray:
            return goal.overlap(held[source]).select(out, goal)

        if self._ufunc:
            shares = {member: share for share, member in enumerate(wanted)}
            self._reduce(shares, list(map(outgoing, wanted)), goal.select(out, goal))
        else:
            parts = {(s, t): held[s].overlap(wanted[t]) for s in held for t in wanted}
            self._spread(parts, outgoing, incoming)

    def _reduce(
        self, shares: Mapping[int, int], terms: Sequence[np.ndarray], out: np.ndarray | None
    ) -> None:
        """Each rank in `shares` gets the reduction of that one of every member's `terms`."""
        me, home = self._rank, self._host_group[self._rank]
        local_ranks = {share: self._local_rank[member] for member, share in shares.items()}

        def relay(group: list[int], share: int) -> int:
            return group[local_ranks[share] % len(group)]

        partials = {
            s: np.empty_like(terms[s], order="C") for s in local_ranks if relay(home, s) == me
        }
        self.allocated += sum(array.nbytes for array in partials.values())
        self._phase(
            [(relay(home, share), terms[share]) for share in local_ranks if share not in partials],
            [(p, [terms[s] if m == me else m for m in home]) for s, p in partials.items()],
        )
        sends = [(m, partials[s]) for m, s in shares.items() if s in partials and m != me]
        if out is None:
            return self._phase(sends, [])
        share = shares[me]
        sources = [
            partials[share] if group is home else relay(group, share) for group in self._host_groups
        ]
        return self._phase(sends, [(out, sources)])

    def _spread(
        self,
        parts: Mapping[tuple[int, int], Hashable],
        outgoing: Callable[[int], np.ndarray],
        incoming: Callable[[int], np.ndarray],
    ) -> None:
        """Copy from each source to each target. Equal `parts` of one source are the same data."""
        me = self._rank
        receivers = defaultdict(list)
        for (source, target), part in parts.items():
            receivers[source, self._host_group[target][0], part].append(target)
        sends: tuple[list, list] = [], []  # between hosts, then within them
        fills: tuple[list, list] = [], []
        for (source, *_), targets in receivers.items():
            relay = source
            if targets[0] not in self._host_group[source]:
                relay = targets[self._local_rank[source] % len(targets)]
                if me == source:
                    sends[0].append((relay, outgoing(relay)))
                if me == relay:
                    fills[0].append((incoming(source), [source]))
            for target in targets:
                if me == source == target:
                    fills[1].append((incoming(me), [outgoing(me)]))
                elif me == relay != target:
                    sends[1].append(
                        (target, outgoing(target) if me == source else incoming(source))
                    )
                elif me == target != relay:
                    fills[1].append((incoming(source), [relay]))
        for phase in zip(sends, fills, strict=True):
            self._phase(*phase)

    def _phase(
        self,
        sends: Sequence[tuple[int, np.ndarray]],
        fills: Sequence[tuple[np.ndarray, Sequence[Summand]]],
    ) -> None:
        """In round k a rank sends each link's k-th piece and then takes each link's k-th piece,
        so no rank waits for a peer that is waiting for it."""
        rounds: dict[int, list[Call]] = defaultdict(list)
        sent, taken = Counter[int](), Counter[int]()
        for peer, array in sends:
            for index in self._pieces(array, [peer]):
                rounds[sent[peer]].append(partial(self._links[peer].send, array[index]))
                sent[peer] += 1
        for out, terms in fills:
            peers = [term for term in terms if isinstance(term, int)]
            self.received += out.nbytes * len(peers)
            for index in self._pieces(out, peers):
                turn = rounds[max((taken[peer] for peer in peers), default=0)]
                sources = [self._links[t] if isinstance(t, int) else t[index] for t in terms]
                turn.append(partial(reduce_terms, self._ufunc, sources, out[index]))
                taken.update(peers)
        self.calls += [call for number in sorted(rounds) for call in rounds[number]]

    def _pieces(self, array: np.ndarray, peers: Sequence[int]) -> list[tuple]:
        capacity = min((self._links[peer].capacity for peer in peers), default=array.nbytes)
        return blocks(array.shape, capacity // array.itemsize) if array.size else []
