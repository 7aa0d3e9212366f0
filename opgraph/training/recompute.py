"""Recomputation: the backward pass makes some forward values again, instead of keeping them.

A policy says which nodes of a layer may run twice. Among the ways to get from saved values to
those that the backward pass reads, a minimum cut then picks the one that saves the fewest bytes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Node, Phase, Section, Value
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.structure.layers import layer_paths

_SUFFIX = ".again"
_UNLIMITED = 2**30
"""The capacity of an edge that must not be cut. The flow routine counts in 32 bits."""


@dataclass(frozen=True)
class Recomputation:
    """What is recomputed in one layer, or in several."""

    nodes: frozenset[str] = frozenset()
    """The forward nodes that run again."""
    values: frozenset[str] = frozenset()
    """Their results that the backward pass takes from the second run, so that they are not kept."""
    chunk: int = 0

    @classmethod
    def of_all(cls, layers: Sequence[Recomputation]) -> Recomputation:
        return cls(
            frozenset().union(*(each.nodes for each in layers)),
            frozenset().union(*(each.values for each in layers)),
        )


def recomputed_name(name: str) -> str:
    return name + _SUFFIX


def _is_softmax(node: Node) -> bool:
    return "Softmax" in (node.op.name, node.origin.composite)


def _attention_scores(graph: Graph, layer: Sequence[Node]) -> set[Node]:
    """Each product that leads to a softmax, and what follows it up to the next product."""
    found: set[Node] = set()
    for product in (node for node in layer if node.op.product):
        region, names = [product], {value.name for value in product.outputs}
        for node in layer[layer.index(product) + 1 :]:
            if not node.op.product and any(value.name in names for value in node.inputs):
                region.append(node)
                names.update(value.name for value in node.outputs)
        weighted = any(value.name in graph.weights for value in product.inputs)
        scores = product.outputs[0].size
        if not weighted and any(_is_softmax(n) and n.outputs[0].size == scores for n in region):
            found.update(region)
    return found


_MAY_RECOMPUTE: dict[str, Callable[[Graph, Sequence[Node]], Iterable[Node]]] = {
    "attention": _attention_scores,
    "cheap": lambda graph, layer: (node for node in layer if not node.op.product),
    "layers": lambda graph, layer: layer,
}
POLICIES = tuple(_MAY_RECOMPUTE)
"""From the one that saves least to the one that saves most."""


def recomputable_layers(graph: Graph, policy: str) -> list[Recomputation]:
    """What a policy recomputes in each layer in which it saves something, first layer first."""
    forward = [
        node
        for node in graph.nodes
        if node.origin.phase == Phase.FORWARD
        and node.origin.section in (Section.WHOLE, Section.FORWARD)
        and node.op is not ACCUMULATE
    ]
    paths, modules = layer_paths({node.origin.scope for node in forward}), defaultdict(list)
    for node in forward:
        modules[paths[node.origin.scope].layer, node.origin.chunk].append(node)
    named = [nodes for (layer, _), nodes in modules.items() if layer]
    for layers in (named, _equal_segments(forward)):
        cuts = (_cut(graph, each, set(_MAY_RECOMPUTE[policy](graph, each))) for each in layers)
        if found := [cut for cut in cuts if cut.nodes]:
            return found
    return []


def _equal_segments(forward: Sequence[Node]) -> list[list[Node]]:
    """For a model that names no layers: about the square root of its products in each segment,
    which keeps the least."""
    starts = [node for node in forward if node.op.product]
    firsts = set(starts[:: max(2, isqrt(len(starts)))])
    segments: list[list[Node]] = [[]]
    for previous, node in zip([*forward[:1], *forward], forward, strict=False):
        if node in firsts or node.origin.chunk != previous.origin.chunk:
            segments.append([])
        segments[-1].append(node)
    return segments


def _cut(graph: Graph, layer: Sequence[Node], allowed: set[Node]) -> Recomputation:
    """The cheapest values to save. If that saves nothing, nothing is recomputed."""
    values = {value.name: value for node in layer for value in node.inputs + node.outputs}
    inside, chunk = set(layer), next((node.origin.chunk for node in layer), 0)

    def is_own_backward(node: Node) -> bool:
        return _is_backward(node) and node.origin.chunk == chunk

    # What the next layer reads is kept. Otherwise recomputing that layer would recompute this one.
    makers = {
        value.name: node
        for node in allowed
        for value in node.outputs
        if all(each in inside or is_own_backward(each) for each in graph.consumers[value.name])
    }
    wanted = [name for name in values if any(map(_is_backward, graph.consumers[name]))]
    sizes = {
        name: evaluate(value.size, graph.sizes) * value.dtype.itemsize
        if name in graph.producers and graph.producers[name].origin.section != Section.SETUP
        else 0  # it is there anyway
        for name, value in values.items()
    }
    saved = _minimum_cut(sizes, makers, wanted)
    nodes, remade, waiting = set(), set(), list(wanted)
    while waiting:
        if (name := waiting.pop()) not in saved and name not in remade:
            remade.add(name)
            nodes.add(makers[name])
            waiting += (value.name for value in makers[name].inputs)
    gain = sum(sizes[name] for name in wanted) - sum(sizes[name] for name in saved)
    if gain <= 0 or all(node.op.view for node in nodes):
        return Recomputation()
    return Recomputation(frozenset(node.name for node in nodes), frozenset(remade), chunk)


def _is_backward(node: Node) -> bool:
    return node.origin.phase == Phase.BACKWARD and node.origin.section != Section.FINISH


def _minimum_cut(
    sizes: Mapping[str, int], makers: Mapping[str, Node], wanted: Sequence[str]
) -> set[str]:
    """The values of least total size from which `makers` can compute the `wanted` ones.

    Each value is an edge whose capacity is its size. The flow runs from the wanted values back to
    those that cannot be recomputed, so that of equal cuts the one that recomputes least is found.
    """
    from scipy.sparse import csgraph, csr_array

    source, sink = 0, 1
    entry = {name: 2 + 2 * number for number, name in enumerate(sizes)}
    unit = sum(sizes.values()) // (_UNLIMITED // 2) + 1
    edges = {(source, entry[name]): _UNLIMITED for name in wanted}
    for name, at in entry.items():
        edges[at, at + 1] = -(-sizes[name] // unit)
        targets = [entry[value.name] for value in makers[name].inputs] if name in makers else [sink]
        edges |= {(at + 1, target): _UNLIMITED for target in targets}
    count, ends = 2 + 2 * len(entry), np.array(list(edges), np.int32).reshape(-1, 2).T
    capacities = csr_array((np.array(list(edges.values()), np.int32), ends), (count, count))
    residual = capacities - csgraph.maximum_flow(capacities, source, sink).flow
    reached = set(csgraph.breadth_first_order(residual > 0, source, return_predecessors=False))
    return {name for name, at in entry.items() if at in reached and at + 1 not in reached}


def with_recomputation(graph: Graph, chosen: Recomputation) -> Graph:
    """The graph with a copy of each chosen node just ahead of its first backward reader."""
    nodes: list[Node] = []
    copied: set[Node] = set()

    def again(value: Value) -> Value:
        return replace(value, name=recomputed_name(value.name))

    def reading_copies(node: Node) -> tuple[Value, ...]:
        return tuple(again(v) if v.name in chosen.values else v for v in node.inputs)

    def missing(node: Node) -> list[Node]:
        makers = (graph.producers[v.name] for v in node.inputs if v.name in chosen.values)
        return [maker for maker in makers if maker not in copied]

    for reader in graph.nodes:
        if _is_backward(reader) and any(value.name in chosen.values for value in reader.inputs):
            waiting = missing(reader)[::-1]
            while waiting:
                if before := missing(waiting[-1]):
                    waiting += reversed(before)
                elif (node := waiting.pop()) not in copied:
                    copied.add(node)
                    origin = replace(
                        node.origin,
                        phase=Phase.RECOMPUTE,
                        forward=node.name,
                        section=reader.origin.section,
                    )
                    name, outputs = recomputed_name(node.name), tuple(map(again, node.outputs))
                    nodes.append(
                        Node(name, node.op, reading_copies(node), outputs, node.attrs, origin)
                    )
            reader = replace(reader, inputs=reading_copies(reader))
        nodes.append(reader)
    return replace(graph, nodes=tuple(nodes)) if copied else graph
