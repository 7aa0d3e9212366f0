"""Shrinks a graph by what its forbidden entries imply. No allowed solution is lost."""

from functools import cache

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.cost_graph import CostGraph, Table
from strategy.solver.substitution import Substitution, substitute


def presolve(graph: CostGraph, clock: Clock) -> Substitution | None:
    """Drop impossible choices and merge tied variables. None proves that all is forbidden.

    It raises `Expired` if the clock runs out.
    """
    whole: Substitution | None = None
    current = graph
    while True:
        domains = _possible_choices(current, clock)
        if domains is None:
            return None
        picks, leaders = _follow_leaders(current, domains, clock)
        if whole and sum(map(len, domains)) == current.offsets[-1] and _all_lead(leaders):
            return whole
        step = substitute(current, picks, leaders, clock)
        whole = whole.then(step) if whole else step
        current = whole.inner


def _all_lead(leaders: list[int]) -> bool:
    return leaders == list(range(len(leaders)))


def _possible_choices(graph: CostGraph, clock: Clock) -> list[np.ndarray] | None:
    """Arc consistency: keep a choice only if every neighbour has one that it may be paired with."""

    @cache
    def allowed(table: Table) -> np.ndarray | None:
        finite = np.isfinite(table.values)
        return None if finite.all() else finite

    # Masks are bytes so that they can be cache keys.
    @cache
    def narrow(table: Table, rows: bytes, columns: bytes) -> bytes:
        finite = allowed(table)
        if finite is None:
            return columns
        return (finite[np.frombuffer(rows, bool)].any(0) & np.frombuffer(columns, bool)).tobytes()

    masks = [np.isfinite(cost).tobytes() for cost in graph.costs]
    pending = set(range(len(masks)))
    for a in clock.watching(iter(lambda: pending.pop() if pending else -1, -1)):
        if not any(masks[a]):
            return None
        for b, table in graph.links[a].items():
            mask = narrow(table, masks[a], masks[b])
            if mask != masks[b]:
                masks[b] = mask
                pending.add(b)
    indices = {mask: np.flatnonzero(np.frombuffer(mask, bool)) for mask in set(masks)}
    return [indices[mask] for mask in masks]


def _follow_leaders(
    graph: CostGraph, domains: list[np.ndarray], clock: Clock
) -> tuple[list[np.ndarray], list[int]]:
    """Where each choice of one variable allows a single choice of another, the second follows.

    Compilers write "shard as your operand does" in this way, for most of their operators.
    """
    by_id = {id(domain): domain for domain in domains}

    @cache
    def implied(table: Table, rows: int, columns: int) -> np.ndarray | None:
        finite = np.isfinite(table.values[:, by_id[columns]])
        if (finite[by_id[rows]].sum(1) > 1).any():
            return None
        return by_id[columns][finite.argmax(1)]

    picks = list(domains)
    leaders = [-1] * len(domains)
    # A follower has no more choices than its leader, so the largest variables lead.
    for leader in clock.watching(sorted(range(len(domains)), key=lambda v: -len(domains[v]))):
        if leaders[leader] >= 0:
            continue
        leaders[leader] = leader
        group = [leader]
        for a in group:
            for b, table in graph.links[a].items():
                if leaders[b] < 0 and len(domains[b]) > 1:
                    choice_of_b = implied(table, id(domains[a]), id(domains[b]))
                    if choice_of_b is not None:
                        picks[b], leaders[b] = choice_of_b[picks[a]], leader
                        group.append(b)
    return picks, leaders
