"""The memory that each choice of a space holds, and when, for the solver to keep within a limit.

It leaves out short-lived copies and what fusion saves. A plan's own prediction is made on its
final program instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from opgraph.ir.graph import Graph

if TYPE_CHECKING:
    from strategy.space.space import Port, Space


def _last_uses(graph: Graph) -> dict[str, int]:
    """When each value is last read, itself or through a view."""
    last = dict.fromkeys((value.name for value in graph.outputs.values()), len(graph.nodes))
    for time, node in reversed(list(enumerate(graph.nodes))):
        ends = [last.setdefault(value.name, time) for value in node.outputs]
        for value in node.inputs:
            last[value.name] = max(last.get(value.name, 0), *(ends if node.op.view else [time]))
    return last


def usage(space: Space) -> tuple[list[np.ndarray], list[tuple[int, int]]]:
    """Each variable's bytes per choice, and the half-open span of nodes in which it holds them."""
    graph, last = space.graph, _last_uses(space.graph)
    elements: dict[Port, np.ndarray] = {}

    def size(name: str, port: Port) -> np.ndarray:
        if port not in elements:
            elements[port] = np.array([prod(x.largest_shape(graph.sizes)) for x in port.layouts])
        dtype = graph.values[name].dtype
        width = dtype.itemsize if graph.is_optimizer_state(name) else space.cost.itemsize(dtype)
        return np.ceil(elements[port] * width).astype(np.int64)

    usages = [np.zeros(len(choices), np.int64) for choices in space.choices]
    spans = [(time, time + 1) for time in range(len(graph.nodes))]
    in_place = {value.name for value in graph.updates.values()}
    born = {}
    for time, node in enumerate(graph.nodes):
        for value in node.outputs:
            if node.op.view or value.name in in_place:
                continue
            born[value.name] = time
            if value.name not in space.held:
                usages[time] = usages[time] + size(value.name, space.made[value.name].port)
                spans[time] = time, max(spans[time][1], last[value.name] + 1)
    for name, end in space.held.items():
        is_argument = name not in graph.producers
        usages.append(size(name, end.port) * (is_argument or name in born))
        spans.append((born[name], last[name] + 1) if name in born else (0, len(graph.nodes) + 1))
    return usages, spans


def in_use(
    usages: Sequence[np.ndarray], spans: Sequence[tuple[int, int]], picks: Sequence[int]
) -> np.ndarray:
    """The bytes held at each node, under these choices."""
    changes = np.zeros(max(end for _, end in spans) + 1, np.int64)
    for sizes, (start, end), pick in zip(usages, spans, picks, strict=True):
        changes[start] += sizes[pick]
        changes[end] -= sizes[pick]
    return changes.cumsum()
