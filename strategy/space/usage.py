"""The memory that each choice of a space holds, and when, for the solver to keep within a limit.

The solver needs a sum over its variables, so this leaves out short-lived copies and what fusion
saves. A plan's own prediction comes from its job instead: see `strategy/cost/memory.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ops.micro_batches import is_repeated
from opgraph.training.recompute import recomputed_name, with_recomputation

if TYPE_CHECKING:
    from strategy.plan import Rewrites
    from strategy.space.space import Space
    from strategy.space.variables import Port

Span = tuple[int, int]
"""A half-open range of positions in the order of the nodes."""


class Usage(NamedTuple):
    """For each variable, its bytes under each choice, and when it holds them."""

    sizes: Sequence[np.ndarray]
    spans: Sequence[Span]
    window: int = 0
    """The length of each stage's range of times."""

    def over_time(self, picks: Sequence[int]) -> np.ndarray:
        changes = np.zeros(max(end for _, end in self.spans) + 1, np.int64)
        for sizes, (start, end), pick in zip(self.sizes, self.spans, picks, strict=True):
            changes[start] += sizes[pick]
            changes[end] -= sizes[pick]
        return changes.cumsum()


def _takes_over(graph: Graph, node: Node) -> bool:
    """Whether a view's result counts in place of its operand. The operand may be gathered on the
    way, so it is the view's layout that says how much stays in memory."""
    if not node.op.view or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    (operand,), (result,) = node.inputs, node.outputs
    is_alone = operand.name in graph.producers and len(graph.consumers[operand.name]) == 1
    return is_alone and operand.size == result.size


def lifetimes(graph: Graph) -> dict[str, Span]:
    """The span of each value that takes memory of its own. Views keep their operands alive."""
    kept = (
        *graph.outputs.values(),
        *graph.gradients.values(),
    )  # A job updates after its last gradient.
    last = dict.fromkeys((value.name for value in kept), len(graph.nodes))
    in_place = {value.name for value in graph.updates.values()}
    loop = [time for time, node in enumerate(graph.nodes) if node.origin.section.is_repeated]
    spans = dict.fromkeys((value.name for value in graph.arguments), (0, len(graph.nodes) + 1))
    for time, node in reversed(list(enumerate(graph.nodes))):
        ends = [last.setdefault(value.name, time) for value in node.outputs]
        shows_operand = node.op.view and not _takes_over(graph, node)
        for value in node.inputs:
            last[value.name] = max(last.get(value.name, 0), *(ends if shows_operand else [time]))
        for value, end in zip(node.outputs, ends, strict=True):
            if not shows_operand and value.name not in in_place:
                spans[value.name] = time, end + 1
                if loop and not is_repeated(node) and time <= loop[-1] and end >= loop[0]:
                    spans[value.name] = min(time, loop[0]), max(end, loop[-1]) + 1
    return spans


def chunk_of(graph: Graph, name: str) -> int:
    """The chunk that makes a value or, for a weight or an input, the first that reads it."""
    node = graph.producers.get(name) or next(iter(graph.consumers[name]), None)
    return node.origin.chunk if node else 0


def outlives_layer(graph: Graph, name: str, span: Span) -> bool:
    """Whether a value is still held when the next layers make theirs."""
    first, last = (graph.nodes[min(time, len(graph.nodes) - 1)] for time in (span[0], span[1] - 1))
    is_saved = first.origin.phase == Phase.FORWARD != last.origin.phase
    return name in graph.weights or is_saved or first.origin.section != last.origin.section


def usage(space: Space, rewrites: Rewrites) -> Usage:
    """A value that is recomputed counts while its copy lives, since the peak comes then.

    The stages of a pipeline have their times one after another, so that one limit serves them all.
    What a stage saves for the backward pass counts once for each micro-batch in flight. If a
    pipeline has no cuts yet, the first stage stands for all, with an equal share of the model.
    """
    graph, recomputed = space.in_chunks(rewrites), space.recomputed(rewrites)
    whole = with_recomputation(graph, recomputed)
    lives, window, in_flight = lifetimes(whole), len(whole.nodes) + 1, rewrites.in_flight
    share = 1 if rewrites.cuts else 1 / rewrites.stages
    elements: dict[Port, np.ndarray] = {}

    def span(name: str) -> Span | None:
        return lives.get(recomputed_name(name) if name in recomputed.values else name)

    def size(name: str, port: Port) -> np.ndarray:
        if port not in elements:
            elements[port] = np.array([prod(x.largest_shape(graph.sizes)) for x in port.layouts])
        return elements[port] * graph.at_rest(name).dtype.itemsize

    sizes = [np.zeros(count, np.int64) for count in space.choice_counts]
    spans: list[Span] = [(0, 1)] * len(sizes)
    counted: set[int] = set()
    for name in graph.values:
        if life := span(name):
            variable, port = space.held.get(name) or space.made[name]
            stage = chunk_of(graph, name) % rewrites.stages
            first, last = (whole.nodes[min(time, window - 2)] for time in (life[0], life[1] - 1))
            is_saved = is_repeated(first) and first.origin.section != last.origin.section
            copies = in_flight[stage] if is_saved and name in graph.producers else 1
            is_kept = name not in recomputed.values and outlives_layer(whole, name, life)
            if is_kept:
                copies *= space.repeats.count_of_value(graph, name) * share
            sizes[variable] = sizes[variable] + (size(name, port) * copies).astype(np.int64)
            life = stage * window + life[0], stage * window + life[1]
            if variable in counted:  # another result of the same node
                life = min(life[0], spans[variable][0]), max(life[1], spans[variable][1])
            spans[variable] = life
            counted.add(variable)
    return Usage(sizes, spans, window)
