"""Assigns the nodes of a step to the chunks of a pipeline."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from opgraph.ir.graph import Graph, Node, Phase, Section

_SECTIONS = {
    Phase.FORWARD: Section.FORWARD,
    Phase.RECOMPUTE: Section.BACKWARD,
    Phase.BACKWARD: Section.BACKWARD,
    Phase.UPDATE: Section.FINISH,
}


def main_nodes(graph: Graph) -> set[Node]:
    """The forward and backward nodes that need both the data and a weight.

    Each of them runs on one stage. Any other node runs on every stage that needs its result: masks
    and rotary tables are remade there, and a weight is updated wherever it is held.
    """
    of_data = graph.depending_on(value.name for value in graph.inputs)
    of_weights = graph.depending_on(name for name, w in graph.weights.items() if w.value.is_float)
    makers = (graph.producers[name] for name in of_data & of_weights)
    return {node for node in makers if _section(node).is_repeated}


def _section(node: Node) -> Section:
    return node.origin.section or _SECTIONS[node.origin.phase]


def chunk_numbers(graph: Graph, cuts: Collection[str]) -> dict[Node, int]:
    """Each node's chunk, if a new chunk begins at each of the forward nodes named in `cuts`.

    A backward node follows its forward node, unless its operands come later than that. Of the nodes
    that may run on several stages, this gives the first chunk that needs them.
    """
    main, starts = main_nodes(graph), set(cuts)
    chunks: dict[Node, int] = {}
    of_forward: dict[str, int] = {}
    current = 0
    for node in graph.nodes:
        makers = [m for v in node.inputs if (m := graph.producers.get(v.name)) in chunks and m]
        if _section(node) == Section.FORWARD:
            current += node.name in starts
            of_forward[node.name] = current
        if node in main and _section(node) == Section.FORWARD:
            chunks[node] = current
        elif node in main:
            latest = [chunks[m] for m in makers if _section(m) == Section.BACKWARD]
            chunks[node] = min([of_forward.get(node.origin.forward, current), *latest])
        elif makers:
            chunks[node] = min(chunks[maker] for maker in makers)
    for node in reversed(graph.nodes):
        if node not in chunks:
            readers = (reader for value in node.outputs for reader in graph.consumers[value.name])
            chunks[node] = min((chunks[reader] for reader in readers), default=0)
    return chunks


def in_chunks(graph: Graph, cuts: Collection[str]) -> Graph:
    """The graph with a section and a chunk on every node. Without cuts it stays as it is."""
    if not cuts:
        return graph
    chunks = chunk_numbers(graph, cuts)
    nodes = (
        replace(node, origin=replace(node.origin, section=_section(node), chunk=chunks[node]))
        for node in graph.nodes
    )
    return by_section(replace(graph, nodes=tuple(nodes)))


def by_section(graph: Graph) -> Graph:
    """The graph with the nodes of each section side by side, and otherwise in their order."""
    nodes = tuple(sorted(graph.nodes, key=lambda node: node.origin.when[0]))
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)
