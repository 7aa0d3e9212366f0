"""Opens the remaining composites, and joins each run of blockwise nodes into one fused kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from opgraph.build.composites import has_body
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ops.elementwise import widens
from opgraph.ops.fused import FUSED
from passes.graph.expand import expand_composites


def fuse_kernels(graph: Graph) -> Graph:
    graph = expand_composites(graph, has_body)
    casts = _inlined_casts(graph)
    runs = [_with_casts(run, casts) for run in _runs(graph, casts)]
    readers = Counter(value.name for run in runs for node in run for value in node.inputs)
    readers.update(value.name for value in graph.results)
    nodes = tuple(_fuse(run, readers, casts) if len(run) > 1 else run[0] for run in runs)
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


def _is_fusable(node: Node) -> bool:
    apart = node.origin.basic or node.origin.once
    return node.op.blockwise and not apart and node.outputs[0].rank > 0


def _inlined_casts(graph: Graph) -> dict[str, Node]:
    """The widening casts, by their results, that each kernel which reads one repeats for itself.
    The float32 copy of a bfloat16 tensor is then never stored."""
    results = {value.name for value in graph.results}

    def reads_in_blocks(reader: Node, value: Value) -> bool:
        result = reader.outputs[0]
        same_rows = result.rank == value.rank and result.shape[:-1] == value.shape[:-1]
        return _is_fusable(reader) and same_rows and reader.reduced in ((), (value.rank - 1,))

    return {
        value.name: node
        for node in filter(widens, graph.nodes)
        for value in node.outputs
        if value.name not in results
        and all(reads_in_blocks(reader, value) for reader in graph.consumers[value.name])
    }


def _with_casts(run: list[Node], casts: Mapping[str, Node]) -> list[Node]:
    def with_own(node: Node) -> list[Node]:
        return [*(casts[value.name] for value in node.inputs if value.name in casts), node]

    return list(dict.fromkeys(each for node in run for each in with_own(node)))


def _rows(node: Node) -> Hashable:
    """Equal for nodes that can be cut into the same blocks."""
    shape = node.outputs[0].shape
    reduced = node.reduced or (len(shape) - 1,)
    return (shape[:-1], reduced) if len(shape) > 1 else shape


def _belongs(node: Node, run: list[Node], shares_values: bool) -> bool:
    """Parts of one composite need share no value yet: Adam's two moments meet only at its end."""
    last = run[-1]
    if node.origin.when != last.origin.when:
        return False
    if node.outputs[0].rank != last.outputs[0].rank or node.origin.phase != last.origin.phase:
        return False
    if node.origin.composite and node.origin.instance == last.origin.instance:
        return shares_values or _rows(node) == _rows(last)
    return shares_values and _rows(node) == _rows(last) and _rows(last) == _rows(run[0])


def _runs(graph: Graph, casts: Mapping[str, Node]) -> Iterator[list[Node]]:
    """The nodes in an order in which they can run, grouped. A node that does not need the open
    run, and is free or small, goes ahead of it instead of ending it."""
    run: list[Node] = []
    made: set[str] = set()
    touched: set[str] = set()
    for node in graph.nodes:
        if node.outputs[0].name in casts:
            continue
        read = (casts[v.name].inputs[0] if v.name in casts else v for v in node.inputs)
        inputs, fusable = {value.name for value in read if value.rank}, _is_fusable(node)
        if not (run and fusable and _belongs(node, run, bool(inputs & touched))):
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


def _fuse(run: list[Node], readers: Counter[str], casts: Mapping[str, Node]) -> Node:
    """Whatever the run reads from outside, constants too, becomes an input of the kernel."""
    made = {value.name: value for node in run for value in node.outputs}
    read = Counter(value for node in run for value in node.inputs)
    inputs: tuple[Value, ...] = tuple(value for value in read if value.name not in made)
    outputs = {
        name: value
        for name, value in made.items()
        if readers[name] > read[value] and name not in casts
    }
    parts = dict.fromkeys(node.origin.composite or node.op.name for node in run)
    attrs = {"kernel": "_".join(parts), "body": Graph(inputs, {}, tuple(run), outputs)}
    first = next(node for node in run if node.outputs[0].name not in casts)
    origin = replace(first.origin, composite="", instance="")
    return Node(first.name, FUSED, inputs, tuple(outputs.values()), attrs, origin)
