"""Finds the way through graphs that hold other graphs, as If, Loop and Scan nodes do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and then those inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for inner in subgraphs(node):
            yield from all_nodes(inner.node)
        yield node


def names_read(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and whatever its subgraphs read, which may be any value around it."""
    read: set[str] = set()
    for each in all_nodes([node]):
        read.update(each.input, (info.name for inner in subgraphs(each) for info in inner.output))
    return read - {""}


def flattened(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """All nodes in one list, to see which values reach which. It cannot be run.

    Identity nodes stand for the ways into a subgraph and out of it.
    """

    def links(sources: Iterable[str], targets: Iterable[str]) -> Iterator[onnx.NodeProto]:
        for source, target in zip(sources, targets, strict=False):
            yield helper.make_node("Identity", [source], [target])

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if not (inner := subgraphs(node)):
            nodes.append(node)
        for each in inner:
            results = [info.name for info in each.output][node.op_type == "Loop" :]
            nodes += links(node.input, (info.name for info in each.input))
            nodes += [*flattened(each), *links(results, node.output)]
            # What one iteration hands to the next may reach any result.
            for output in node.output if each.input else ():
                nodes += links(results, [output] * len(results))
    return nodes
