"""Chooses where to cut the forward order into the chunks of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf, prod

import numpy as np

from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ops.micro_batches import is_repeated
from opgraph.ops.record import nbytes
from opgraph.structure.chunks import chunk_numbers, main_nodes
from opgraph.structure.layers import layer_paths
from strategy.space.space import Space
from strategy.space.usage import lifetimes

_MOST_PLACES = 500
"""In a longer graph, only the place that the fewest bytes cross in each stretch is considered."""
_RECOMPUTING = 1 / 3
"""The extra time of a chunk that recomputes all of its forward pass."""
_OVER_LIMIT = 1e3
"""The factor on a chunk's time for each multiple of the limit that nothing can save."""


@dataclass(frozen=True)
class Pieces:
    """A graph as a row of pieces, between which it may be cut. Bytes are those of one device."""

    seconds: np.ndarray
    """For one micro-batch, forward and backward."""
    state: np.ndarray
    """Bytes of weights, gradients and optimizer state, if they are sharded fully."""
    saved: np.ndarray
    """Bytes that each micro-batch keeps for the backward pass."""
    crossing: np.ndarray
    """Seconds to send what crosses the start of each piece, and the end of the last."""

    def costs(self, in_flight: float, limit: float) -> np.ndarray:
        """Entry (i, j) is the time of a chunk made of the pieces from i up to j."""

        def spans(each: np.ndarray) -> np.ndarray:
            total = np.concatenate([[0], np.cumsum(each)])
            return total[None, :] - total[:, None]

        seconds, state, saved = (
            spans(self.seconds),
            spans(self.state),
            in_flight * spans(self.saved),
        )
        recomputed = np.clip((state + saved - limit) / np.maximum(saved, 1), 0, 1)
        seconds *= 1 + _RECOMPUTING * recomputed + _OVER_LIMIT * np.maximum(state / limit - 1, 0)
        seconds += self.crossing[:, None] + self.crossing[None, :]
        return np.where(np.triu(np.ones(seconds.shape, bool), 1), seconds, inf)


def best_cuts(pieces: Pieces, in_flight: Sequence[float], limit: float = inf) -> list[int]:
    """The first piece of every chunk but the first, by dynamic programming.

    The slowest chunk is as fast as it can be. Among such cuts, the total time is least.
    """
    tables = {count: pieces.costs(count, limit) for count in set(in_flight)}
    start = np.where(np.arange(len(pieces.crossing)) == 0, 0, inf)
    slowest = start
    for count in in_flight:
        slowest = np.maximum(slowest[:, None], tables[count]).min(axis=0)
    total, firsts = start, []
    for count in in_flight:
        options = total[:, None] + np.where(tables[count] <= slowest[-1], tables[count], inf)
        total = options.min(axis=0)
        firsts.append(options.argmin(axis=0))
    ends = [len(total) - 1]
    for first in reversed(firsts[1:]):
        ends.append(int(first[ends[-1]]))
    return ends[:0:-1]


def cut_places(graph: Graph) -> list[Node]:
    """The forward nodes at which a chunk may begin: those of the main path that compute."""
    main = main_nodes(graph)
    return [
        node
        for node in graph.nodes
        if node in main
        and node.origin.phase == Phase.FORWARD
        and (node.origin.section == Section.WHOLE or is_repeated(node))
        and not node.op.view
    ]


def layer_starts(graph: Graph) -> list[Node]:
    """For each of the model's numbered layers, in order, the node at which a chunk would begin."""
    places = cut_places(graph)
    paths = layer_paths({node.origin.scope for node in graph.nodes})
    firsts: dict[str, Node] = {}
    for node in places:
        firsts.setdefault(paths[node.origin.scope].layer, node)
    return [node for layer, node in firsts.items() if layer]


def even_shares(layers: int, chunks: int) -> list[int]:
    """The layers of each chunk. The first and the last also have the embedding and the head, so
    they are the last to get one that is left over."""
    share, left = divmod(layers, chunks)
    lucky = [*range(1, chunks - 1), 0][:left]
    return [share + (chunk in lucky) for chunk in range(chunks)]


def choose_cuts(
    space: Space, picks: Sequence[int], in_flight: Sequence[float], limit: float
) -> tuple[str, ...]:
    """The nodes at which chunks begin, for a plan of the whole graph on one stage's mesh.

    `in_flight` has, for each chunk, how many micro-batches it keeps, and `limit` is a chunk's.
    """
    places = cut_places(space.graph)
    pieces = _pieces(space, picks, places)
    stretch = -(-len(places) // max(_MOST_PLACES, 2 * len(in_flight)))
    bounds = [*range(1, len(places), stretch), len(places)]
    kept = [0, *(low + int(pieces.crossing[low:high].argmin()) for low, high in pairwise(bounds))]
    sums = (np.add.reduceat(each, kept) for each in (pieces.seconds, pieces.state, pieces.saved))
    merged = Pieces(*sums, pieces.crossing[[*kept, -1]])  # type: ignore[call-arg]
    return tuple(places[kept[piece]].name for piece in best_cuts(merged, in_flight, limit))


def choose_layer_cuts(
    space: Space, picks: Sequence[int], in_flight: Sequence[float], limit: float
) -> tuple[int, ...]:
    """The same for a folded graph, which is cut only between layers. Gives their numbers."""
    starts = layer_starts(space.graph)
    pieces = _pieces(space, picks, starts)
    copies = np.array([node.origin.copies for node in starts])
    each = (pieces.seconds / copies, pieces.state, pieces.saved)
    crossing = np.append(np.repeat(pieces.crossing[:-1], copies), 0)
    whole = Pieces(*(np.repeat(part, copies) for part in each), crossing)  # type: ignore[call-arg]
    return tuple(best_cuts(whole, in_flight, limit))


def _pieces(space: Space, picks: Sequence[int], places: Sequence[Node]) -> Pieces:
    graph, main = space.graph, main_nodes(space.graph)
    piece = chunk_numbers(graph, [node.name for node in places[1:]])
    seconds, state, saved, crossing = np.zeros((4, len(places) + 1))
    for node, each in zip(graph.nodes, space.node_seconds(picks), strict=True):
        seconds[piece[node]] += each
    for name, weight in graph.weights.items():
        size = nbytes(graph.at_rest(name)) / prod(space.mesh)
        for number in {piece[reader] for reader in graph.consumers[name][:1]}:
            state[number] += size * (1 + weight.trainable)
    backward = next(
        (t for t, n in enumerate(graph.nodes) if n.origin.phase == Phase.BACKWARD and n in main),
        inf,
    )
    lives = lifetimes(graph)
    for name, (variable, port) in space.made.items():
        if (maker := graph.producers[name]) in main and maker.origin.phase != Phase.UPDATE:
            elements = prod(port.layouts[picks[variable]].largest_shape(graph.sizes))
            size = elements * graph.values[name].dtype.itemsize
            if name in lives and lives[name][0] < backward < lives[name][1]:
                saved[piece[maker]] += size
            ends = [piece[maker], *(piece[each] for each in graph.consumers[name] if each in main)]
            crossing[min(ends) + 1 : max(ends) + 1] += size
    link = space.cost.stage_link(space.mesh)
    wire = np.where(crossing > 0, link.latency + crossing / link.bandwidth, 0)
    return Pieces(seconds[:-1], state[:-1], saved[:-1], wire)
