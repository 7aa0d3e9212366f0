"""Tree-reweighted message passing (TRW-S): a lower bound, and a guide to the good choices."""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from strategy.solver.cost_graph import CostGraph, Table

# The table entries in one batch: enough to hide numpy's overhead, few enough to stay in cache.
BATCH = 40_000
COLOURS = 32
MAX_MOMENTUM = 0.85


@dataclass(frozen=True)
class _Batch:
    """Edges whose senders have one colour and one size, with their tables side by side."""

    edges: list[tuple[int, int]]
    labels: np.ndarray  # [choice, edge]: the sender's label
    replies: np.ndarray  # [choice, edge]: the slot of the message that goes the other way
    shares: np.ndarray  # [edge]: the part of its belief that the sender passes on
    widths: np.ndarray  # [edge]: the receiver's size
    slots: slice  # where the messages go


class Messages:
    """The messages on graphs of one shape. They are kept as a warm start for similar costs.

    A label's belief is its cost plus the messages it receives. Variables send in the order of a
    colouring, so that all of one colour can do so at once. Costs must be finite.
    """

    def __init__(self, graph: CostGraph) -> None:
        colours = _colour(graph)
        sizes, offsets = graph.sizes, graph.offsets
        later = np.array(
            [sum(colours[u] > colours[v] for u in near) for v, near in enumerate(graph.links)]
        )
        earlier = np.array([len(near) for near in graph.links]) - later
        shares = 1 / np.maximum(1, np.maximum(later, earlier))
        self._retained = 1 - shares * earlier

        groups = _group_edges(graph, colours)
        self._slot: dict[tuple[int, int], int] = {}
        total = 0
        for edges in groups:
            for a, b in edges:
                self._slot[a, b] = total
                total += sizes[b]
        self._values = np.zeros(total)
        self._receivers = np.zeros(total, int)
        self._batches = []
        for edges in groups:
            senders, receivers = np.array(edges).T
            choices = np.arange(sizes[senders[0]])[:, None]
            widths = offsets[receivers + 1] - offsets[receivers]
            first, count = self._slot[edges[0]], widths.sum()
            starts = offsets[receivers] - (widths.cumsum() - widths)
            batch = _Batch(
                edges=edges,
                labels=offsets[senders] + choices,
                replies=np.array([self._slot[b, a] for a, b in edges]) + choices,
                shares=shares[senders],
                widths=widths,
                slots=slice(first, first + count),
            )
            self._batches.append(batch)
            self._receivers[batch.slots] = starts.repeat(widths) + np.arange(count)
        self._stacks: dict[tuple[Table, ...], np.ndarray] = {}
        self.load(graph)

    def load(self, graph: CostGraph) -> None:
        """Take the costs of `graph` from now on."""
        self._graph = graph
        self._costs = np.concatenate(graph.costs)
        self._previous = self._values.copy()
        self._streak = 0
        self._bound = -math.inf
        # Repeated layers give many batches the same tables, and prices change few of them.
        keys = [tuple(graph.links[a][b] for a, b in batch.edges) for batch in self._batches]
        self._stacks = {
            key: self._stacks[key] if key in self._stacks else _side_by_side(key)
            for key in set(keys)
        }
        self._tables = [self._stacks[key] for key in keys]

    def sweep(self) -> float:
        """Send every message once, and return a lower bound on the least cost."""
        # Plain sweeps raise the bound slowly. With momentum a third as many are needed. The
        # momentum is reset whenever it overshoots.
        momentum = min(MAX_MOMENTUM, max(0, self._streak - 1) / (self._streak + 2))
        values = self._values + momentum * (self._values - self._previous)
        self._previous, self._values = self._values, values
        beliefs = self._beliefs()
        for batch, table in zip(self._batches, self._tables, strict=True):
            offers = beliefs[batch.labels] * batch.shares - values[batch.replies]
            sums = offers.repeat(batch.widths, axis=1)
            sums += table
            messages = sums.min(0)
            np.add.at(beliefs, self._receivers[batch.slots], messages - values[batch.slots])
            values[batch.slots] = messages
        # Each edge, with the share that its last sender gave it, now has a least cost of zero.
        least = np.minimum.reduceat(beliefs, self._graph.offsets[:-1])
        bound = float((least * self._retained).sum())
        self._streak = self._streak + 1 if bound >= self._bound else 0
        self._bound = bound
        return bound

    def _beliefs(self) -> np.ndarray:
        return self._costs + np.bincount(self._receivers, self._values, len(self._costs))

    def decode(self, rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
        """Good choices, and for each variable the scores by which its choice was made.

        Variables decide one at a time, those with the most decided neighbours first. Deciding by
        beliefs alone would mix up solutions that tie, as mirror images of a sharding do.
        """
        graph = self._graph
        scores = graph.split(self._beliefs())
        choices = [-1] * len(scores)
        decided = [0] * len(scores)
        luck = rng.random(len(scores)).tolist()
        heap = sorted((0, luck[v] / (1 + len(near)), v) for v, near in enumerate(graph.links))
        while heap:
            v = heapq.heappop(heap)[2]
            if choices[v] >= 0:
                continue
            choices[v] = choice = int(scores[v].argmin())
            for u, table in graph.links[v].items():
                if choices[u] < 0:
                    slot = self._slot[v, u]
                    scores[u] += table.values[choice] - self._values[slot : slot + len(scores[u])]
                    decided[u] += 1
                    heapq.heappush(heap, (-decided[u], luck[u], u))
        return np.array(choices), scores


def _side_by_side(tables: tuple[Table, ...]) -> np.ndarray:
    return np.ascontiguousarray(np.hstack([table.values for table in tables]))


def _colour(graph: CostGraph) -> list[int]:
    """Colours that rise with depth and wrap around, so that messages travel far in one sweep."""
    depths: list[int] = []
    colours: list[int] = []
    for v, near in enumerate(graph.links):
        depths.append(1 + max((depths[u] for u in near if u < v), default=-1))
        taken = {colours[u] for u in near if u < v}
        colour = depths[v] % COLOURS
        while colour in taken:
            colour += 1
        colours.append(colour)
    return colours


def _group_edges(graph: CostGraph, colours: list[int]) -> list[list[tuple[int, int]]]:
    """Directed edges in the order of sending: up through the colours, then down again."""
    kinds: dict[tuple[bool, int, int], dict[Table, list[tuple[int, int]]]] = defaultdict(dict)
    for a, near in enumerate(graph.links):
        for b, table in near.items():
            down = colours[b] < colours[a]
            kind = down, -colours[a] if down else colours[a], graph.sizes[a]
            kinds[kind].setdefault(table, []).append((a, b))
    groups: list[list[tuple[int, int]]] = []
    for kind in sorted(kinds):
        entries = BATCH
        for table, edges in kinds[kind].items():
            # A batch with a single table is likely to recur, and is then stored only once.
            if entries >= BATCH // 8:
                entries = BATCH
            for edge in edges:
                if entries >= BATCH:
                    groups.append([])
                    entries = 0
                groups[-1].append(edge)
                entries += table.values.size
    return groups
