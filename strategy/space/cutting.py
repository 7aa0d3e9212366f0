"""A step as a sequence of blocks, between which a pipeline may be cut."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import ceil, inf

import numpy as np

from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ops.micro_batches import is_repeated
from opgraph.structure.chunks import chunk_numbers, main_nodes
from opgraph.structure.layers import layer_paths
from opgraph.structure.repeats import Repeats

_MOST_BLOCKS = 512
"""Finer cuts than these could not balance 256 stages of two chunks any better."""
_POWER = 8
"""The sum of this power of the chunks' times is least when the slowest is about as fast as it can
be. Unlike the maximum, it also keeps the others even."""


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


class Blocks:
    """The blocks of a shortened step are its layers, what comes before them, and what comes after.

    In any other step, each operator at which a chunk may begin starts a block of its own.
    """

    def __init__(self, step: Graph, repeats: Repeats | None = None) -> None:
        self._step, places = step, cut_places(step)
        if repeats:
            layers = [repeats.layer_of(node.origin.scope) for node in places]
        else:
            paths = layer_paths({node.origin.scope for node in step.nodes})
            layers = [paths[node.origin.scope].layer for node in places]
        firsts = {layer: at for at, layer in reversed(list(enumerate(layers))) if layer}
        end = max((at + 1 for at, layer in enumerate(layers) if layer), default=len(places))
        stride = max(1, len(places) if repeats else ceil(len(places) / _MOST_BLOCKS))
        kept = sorted({*range(0, len(places), stride), *firsts.values(), end} - {len(places)})
        self.starts = [places[at] for at in kept]
        """The first node of each of the graph's blocks."""
        numbers = {layer: kept.index(at) for layer, at in firsts.items()}
        self.head = sum(at < end for at in kept) or 1
        """The first of the graph's blocks that come after the layers."""
        self.sequence = list(range(max(1, len(kept))))
        """For each block of the whole model, that of the graph which stands for it."""
        self.layers = sorted(numbers.values())
        """The place in the sequence at which each layer begins."""
        if repeats:
            before, stack = self.layers[0], [numbers[each] for each in repeats.layers.values()]
            self.sequence = [*range(before), *stack, *range(self.head, len(kept))]
            self.layers = list(range(before, before + len(stack)))

    @cached_property
    def of_nodes(self) -> dict[str, int]:
        """Each node's block, by its name."""
        numbers = chunk_numbers(self._step, [node.name for node in self.starts[1:]])
        return {node.name: number for node, number in numbers.items()}

    def even_cuts(self, chunks: int) -> tuple[int, ...]:
        """Cuts that give every chunk about as many layers, as frameworks do."""
        ends = np.cumsum(even_shares(len(self.layers), chunks)[:-1], dtype=int)
        return tuple(self.layers[end] for end in ends)


def even_shares(layers: int, chunks: int) -> list[int]:
    """The layers of each chunk. The first and the last also have the embedding and the head, so
    they are the last to get one that is left over."""
    share, left = divmod(layers, chunks)
    lucky = {*[*range(1, chunks - 1), 0][:left]}
    return [share + (chunk in lucky) for chunk in range(chunks)]


def balanced_cuts(
    seconds: Sequence[float], crossing: Sequence[float], slowdowns: Sequence[float]
) -> tuple[int, ...]:
    """The first block of every chunk but the first, by dynamic programming.

    A block takes `seconds`, times the slowdown of its chunk. A cut before it adds its `crossing`
    to the chunks on both sides.
    """
    count, chunks = len(seconds), len(slowdowns)
    total, edges = np.cumsum([0, *seconds]), np.array([0, *crossing[1:], 0])
    ends = np.arange(count + 1)
    # Among many blocks, no chunk needs more than a few times its share of them.
    longest = count if count <= _MOST_BLOCKS else min(count, 4 * ceil(count / chunks))
    begins = ends[:, None] - np.arange(1, longest + 1)
    work, transfers = total[:, None] - total[begins], edges[:, None] + edges[begins]
    scale = (total[-1] / chunks + edges.max()) or 1
    costs = {
        each: np.where(begins < 0, inf, ((work * each + transfers) / scale) ** _POWER)
        for each in set(slowdowns)
    }
    least, choices = np.where(ends == 0, 0, inf), []
    for slowdown in slowdowns:
        options = least[begins] + costs[slowdown]
        choices.append(begins[ends, options.argmin(axis=1)])
        least = options.min(axis=1)
    cuts = [count]
    for choice in reversed(choices[1:]):
        cuts.append(int(choice[cuts[-1]]))
    return tuple(cuts[:0:-1])
