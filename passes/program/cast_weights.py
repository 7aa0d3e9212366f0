"""Keeps each frozen weight in the dtype that its model has, and casts it where a node reads it.

A bfloat16 weight in a float32 step is gathered in bfloat16, and then widened for one node at a
time. A float32 weight in a bfloat16 step is rounded first, so that it travels in 16 bits too.
Either way the copy dies with its reader, and the backward pass makes another.
"""

from __future__ import annotations

from dataclasses import replace

from opgraph.build.rewrite import Rewriter
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Graph, Node, Origin, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.collectives import COLLECTIVES
from opgraph.ops.elementwise import CAST
from opgraph.ops.indexing import GATHER
from opgraph.ops.record import Precision


def cast_weights(graph: Graph) -> Graph:
    at_rest = {name: graph.at_rest(name) for name in graph.weights}
    uncast = {name: value for name, value in at_rest.items() if value != graph.values[name]}
    if not uncast:
        return graph
    weights = {name: replace(w, value=at_rest[name]) for name, w in graph.weights.items()}
    b = Rewriter(replace(graph, weights=weights))

    def cast(value: Value, origin: Origin) -> Value:
        if value.name not in uncast:
            return value
        with b.naming(f"{value.name}/Cast", replace(origin, composite="", instance="")):
            return b.apply(CAST, Tensor(b, uncast[value.name]), **_cast_to(graph, value)).value

    for node in graph.nodes:
        source = uncast.get(node.inputs[0].name) if node.inputs else None
        if source is None or not _may_run_before_cast(node, source):
            b.keep(replace(node, inputs=tuple(cast(value, node.origin) for value in node.inputs)))
        elif node.op is GATHER:  # The rows that it picks are an activation, which is cast at once.
            with b.naming(f"{node.name}/rows", node.origin):
                rows = b.apply(GATHER, *b.tensors([source, node.inputs[1]]), **node.attrs).value
            b.keep(replace(node, op=CAST, inputs=(rows,), attrs=_cast_to(graph, node.outputs[0])))
        else:
            outputs = tuple(replace(value, dtype=source.dtype) for value in node.outputs)
            b.keep(replace(node, inputs=(source, *node.inputs[1:]), outputs=outputs))
            uncast |= {value.name: value for value in outputs}
    last = graph.nodes[-1].origin if graph.nodes else Origin()
    results = {
        kind: {name: cast(value, last) for name, value in getattr(graph, kind).items()}
        for kind in ("outputs", "updates", "gradients")
    }
    return b.result(**results)


def _cast_to(graph: Graph, value: Value) -> dict[str, object]:
    """The attributes of the Cast that makes `value`."""
    if value.dtype == BFLOAT16 and _may_be_mask(graph, value):
        return {"dtype": value.dtype.name, "saturate": True}
    return {"dtype": value.dtype.name}


def _moves(node: Node) -> bool:
    return node.op in COLLECTIVES or bool(node.op.view and not node.op.broadcasts)


def _may_run_before_cast(node: Node, source: Value) -> bool:
    """Views and lookups take any dtype. A collective carries whichever is the smaller."""
    if node.op in COLLECTIVES:
        return source.dtype.itemsize <= node.inputs[0].dtype.itemsize
    return _moves(node) or node.op is GATHER


def _may_be_mask(graph: Graph, value: Value) -> bool:
    """A mask holds float32's lowest value, which must stay finite. No product reads one."""
    return any(
        any(_may_be_mask(graph, result) for result in reader.outputs)
        if _moves(reader)
        else reader.op.precision is not Precision.LOW
        for reader in graph.consumers[value.name]
    )
