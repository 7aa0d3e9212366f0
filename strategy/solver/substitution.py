"""Makes a smaller graph by restricting variables to some choices and tying them together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from strategy.solver.clock import Clock
from strategy.solver.cost_graph import CostGraph, Links, Table


@dataclass(frozen=True)
class Substitution:
    """The choices of `inner` decide those of `outer`, at the same total cost.

    When inner variable `owners[v]` takes choice i, outer variable v takes `picks[v][i]`. Inner
    variable 0 has one choice and no edges: it owns all that is fixed, and carries its cost.
    """

    outer: CostGraph
    inner: CostGraph
    owners: list[int]
    picks: Sequence[np.ndarray]

    def expand(self, choices: np.ndarray) -> np.ndarray:
        """The outer choices that inner `choices` stand for."""
        inner = choices.tolist()
        return np.array([p[inner[o]] for p, o in zip(self.picks, self.owners, strict=True)], int)

    def contract(self, choices: np.ndarray) -> np.ndarray | None:
        """The inverse of `expand`, or None if no inner choices stand for these."""
        inner = np.zeros(len(self.inner.costs), int)
        for pick, owner, choice in zip(self.picks, self.owners, choices.tolist(), strict=True):
            if owner:
                inner[owner] = (pick == choice).argmax()
        return inner if np.array_equal(self.expand(inner), choices) else None

    def narrow(self, per_label: np.ndarray) -> np.ndarray:
        """Values on outer labels, summed onto the inner labels that take them."""
        outer, inner = self.labels
        return np.bincount(inner, per_label[outer], self.inner.offsets[-1])

    @cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Two parallel arrays: an outer label, and an inner label that takes it."""
        counts = np.array([len(pick) for pick in self.picks])
        rank = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        outer = np.repeat(self.outer.offsets[:-1], counts) + np.concatenate(self.picks)
        return outer, np.repeat(self.inner.offsets[self.owners], counts) + rank

    def then(self, step: "Substitution") -> "Substitution":
        """This substitution followed by `step`, which shrinks `inner` further."""
        picks = [pick[step.picks[o]] for pick, o in zip(self.picks, self.owners, strict=True)]
        return Substitution(self.outer, step.inner, [step.owners[o] for o in self.owners], picks)


def substitute(
    graph: CostGraph,
    picks: Sequence[np.ndarray],
    leaders: Sequence[int] | None = None,
    clock: Clock | None = None,
) -> Substitution:
    """Restrict each variable to its `picks`. Those with one leader go through them in step."""
    numbers: dict[int, int] = {}
    owners = [
        numbers.setdefault(leader, len(numbers) + 1) if len(pick) > 1 else 0
        for leader, pick in zip(leaders or range(len(picks)), picks, strict=True)
    ]
    # Equal picks get one key, so that the repeats of a layer share their new tables too.
    firsts: dict[bytes, int] = {}
    keys = [firsts.setdefault(pick.tobytes(), v) for v, pick in enumerate(picks)]

    @cache
    def along(table: Table, a: int, b: int) -> np.ndarray:
        return table.values[picks[a], picks[b]]

    @cache
    def across(table: Table, a: int, b: int) -> Table:
        return Table(table.values.take(picks[a], 0).take(picks[b], 1))

    terms: dict[int, list[np.ndarray]] = defaultdict(list)
    for owner, cost, pick in zip(owners, graph.costs, picks, strict=True):
        terms[owner].append(cost[pick])
    links: Links = [{} for _ in range(len(numbers) + 1)]
    plus = cache(Table.plus)
    for a, b, table in (clock or Clock(None)).watching(graph.edges()):
        x, y = owners[a], owners[b]
        if x == y or not x or not y:
            terms[x or y].append(along(table, keys[a], keys[b]))
            continue
        table = across(table, keys[a], keys[b])
        if y in links[x]:
            table = plus(links[x][y], table)
        links[x][y], links[y][x] = table, table.flipped
    costs = [np.concatenate([[0.0], *terms[0]]).sum(keepdims=True)]
    costs += [sum(terms[v][1:], terms[v][0]) for v in numbers.values()]
    return Substitution(graph, CostGraph(costs, links), owners, picks)


def among(solutions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each variable, the choices that these solutions make."""
    rows = [tuple(row) for row in np.column_stack(solutions).tolist()]
    picks = {row: np.array(sorted(set(row))) for row in set(rows)}
    return [picks[row] for row in rows]
