"""Opens the remaining composites, and joins each run of blockwise nodes into one fused kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from opgraph.build.composites import has_body
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ops.fused import FUSED
from passes.graph.expand import expand_composites


def fuse_kernels(graph: Graph) -> Graph:
    graph = expand_composites(graph, has_body)
    readers = Counter(value.name for node in graph.nodes for value in node.inputs)
    readers.update(value.name for value in graph.results)
    nodes = tuple(_fuse(run, readers) if len(run) > 1 else run[0] for run in _runs(graph))
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=nodes)


def _rows(node: Node) -> Hashable:
    """Equal for nodes that can be cut into the same blocks."""
    shape = node.outputs[0].shape
    reduced = node.reduced or (len(shape) - 1,)
    return (shape[:-1], reduced) if len(shape) > 1 else shape


def _belongs(node: Node, run: list[Node]) -> bool:
    last = run[-1]
    if node.outputs[0].rank != last.outputs[0].rank or node.origin.phase != last.origin.phase:
        return False
    if node.origin.composite and node.origin.instance == last.origin.instance:
        return True
    return _rows(node) == _rows(last) and _rows(last) == _rows(run[0])


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """The nodes in an order in which they can run, grouped. A node that does not need the open
    run, and is free or small, goes ahead of it instead of ending it."""
    run: list[Node] = []
    made: set[str] = set()
    touched: set[str] = set()
    for node in graph.nodes:
        inputs = {value.name for value in node.inputs if value.rank}
        apart = node.origin.basic or node.origin.once
        fusable = node.op.blockwise and not apart and node.outputs[0].rank > 0
        if not (run and fusable and inputs & touched and _belongs(node, run)):
            minor = node.op.view or (run and node.outputs[0].rank < run[0].outputs[0].rank)
            if run and minor and not inputs & made and (node.op.view or node.op.blockwise):
                yield [node]
                continue
            if run:
                yield run
            run, made, touched = [], set(), set()
            if not fusable:
                yield [node]
                continue
        run.append(node)
        made |= {value.name for value in node.outputs}
        touched |= inputs | made
    if run:
        yield run


def _fuse(run: list[Node], readers: Counter[str]) -> Node:
    """Whatever the run reads from outside, constants too, becomes an input of the kernel."""
    made = {value.name: value for node in run for value in node.outputs}
    read = Counter(value for node in run for value in node.inputs)
    inputs: tuple[Value, ...] = tuple(value for value in read if value.name not in made)
    outputs = {name: value for name, value in made.items() if readers[name] > read[value]}
    parts = dict.fromkeys(node.origin.composite or node.op.name for node in run)
    attrs = {"kernel": "_".join(parts), "body": Graph(inputs, {}, tuple(run), outputs)}
    origin = replace(run[0].origin, composite="", instance="")
    return Node(run[0].name, FUSED, inputs, tuple(outputs.values()), attrs, origin)
