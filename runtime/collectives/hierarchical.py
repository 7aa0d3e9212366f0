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
from opgraph.ir.dtypes import BFLOAT16
from runtime.blocks import blocks
from runtime.collectives.widened_sum import reduce_widened
from runtime.transport.link import Call, Link

Summand = int | np.ndarray
"""The rank that sends it, or the array if it is here."""

_SMALL_BYTES = 256 << 10
"""Up to here, one crossing with more bytes is quicker than two with fewer."""


def by_host(members: Sequence[int], hosts: Sequence[str]) -> list[list[int]] | None:
    """The members on each host, or None if the group has just one level."""
    if not hosts:
        return None
    teams = [list(team) for _, team in groupby(members, key=hosts.__getitem__)]
    return teams if 1 < len(teams) < len(members) else None


def _absorb(ufunc: np.ufunc | None, source: Link | np.ndarray, out: np.ndarray) -> None:
    term = source if isinstance(source, np.ndarray) else source.receive(out)
    if ufunc:
        ufunc(out, term, out=out)
    else:
        out[...] = term
    if not isinstance(source, np.ndarray):
        source.release()


class Hierarchical:
    """Gathers the calls that one rank makes for one collective."""

    def __init__(
        self, rank: int, links: Mapping[int, Link], teams: list[list[int]], ufunc: np.ufunc | None
    ) -> None:
        self.calls: list[Call] = []
        self.received = 0
        self._rank, self._links, self._teams, self._ufunc = rank, links, teams, ufunc
        self._team = {member: team for team in teams for member in team}
        self._seat = {member: seat for team in teams for seat, member in enumerate(team)}

    def all_reduce(self, x: np.ndarray, out: np.ndarray) -> None:
        flat = x if x.flags.c_contiguous else np.empty(x.shape, x.dtype)
        if flat is not x:
            self.calls.append(partial(np.copyto, flat, x))
        flat, out = flat.reshape(-1), out.reshape(-1, copy=False)
        once = len(self._teams) == 2 or x.nbytes <= _SMALL_BYTES
        if once:  # every host finishes every share itself
            count = min(map(len, self._teams))
            shares = {member: seat for member, seat in self._seat.items() if seat < count}
        else:
            count = len(self._seat)
            shares = {member: share for share, member in enumerate(self._seat)}
        ranges = [chunk(x.size, count, share) for share in range(count)]
        terms, sums = ([a[start : start + n] for start, n in ranges] for a in (flat, out))
        results = {member: sums[share] for member, share in shares.items()}
        self._reduce(shares, terms, results.get(self._rank))
        wanted = {
            (source, target): source
            for source in shares
            for target in (self._team[source] if once else self._seat)
            if source != target
        }
        self._spread(wanted, lambda target: results[self._rank], results.__getitem__)

    def exchange(
        self, x: np.ndarray, out: np.ndarray, have: Sequence[Box], want: Sequence[Box]
    ) -> None:
        """The boxes are in the members' order."""
        held, wanted = (dict(zip(self._seat, boxes, strict=True)) for boxes in (have, want))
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
        me, home = self._rank, self._team[self._rank]
        seats = {share: self._seat[member] for member, share in shares.items()}

        def relay(team: list[int], share: int) -> int:
            return team[seats[share] % len(team)]

        partials = {s: np.empty_like(terms[s], order="C") for s in seats if relay(home, s) == me}
        self._phase(
            [(relay(home, share), terms[share]) for share in seats if share not in partials],
            [(p, [terms[s] if m == me else m for m in home]) for s, p in partials.items()],
        )
        sends = [(m, partials[s]) for m, s in shares.items() if s in partials and m != me]
        if out is None:
            return self._phase(sends, [])
        share = shares[me]
        sources = [partials[share] if team is home else relay(team, share) for team in self._teams]
        return self._phase(sends, [(out, sources)])

    def _spread(
        self,
        parts: Mapping[tuple[int, int], Hashable],
        outgoing: Callable[[int], np.ndarray],
        incoming: Callable[[int], np.ndarray],
    ) -> None:
        """Copy from each source to each target. Equal `parts` of one source are the same data."""
        me = self._rank
        takers = defaultdict(list)
        for (source, target), part in parts.items():
            takers[source, self._team[target][0], part].append(target)
        sends: tuple[list, list] = [], []  # between hosts, then within them
        fills: tuple[list, list] = [], []
        for (source, *_), targets in takers.items():
            relay = source
            if targets[0] not in self._team[source]:
                relay = targets[self._seat[source] % len(targets)]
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
                if self._ufunc and out.dtype == BFLOAT16:
                    turn.append(partial(reduce_widened, self._ufunc, sources, out[index]))
                else:
                    turn += [
                        partial(_absorb, self._ufunc if position else None, source, out[index])
                        for position, source in enumerate(sources)
                    ]
                taken.update(peers)
        self.calls += [call for number in sorted(rounds) for call in rounds[number]]

    def _pieces(self, array: np.ndarray, peers: Sequence[int]) -> list[tuple]:
        capacity = min((self._links[peer].capacity for peer in peers), default=array.nbytes)
        return blocks(array.shape, capacity // array.itemsize) if array.size else []
