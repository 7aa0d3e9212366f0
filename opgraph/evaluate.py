"""Runs a whole graph in this process, as plainly as possible. Plans are checked against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opgraph.build.composites import body_of, has_body
from opgraph.build.rewrite import as_tuple
from opgraph.errors import InputError
from opgraph.inputs import bind_sizes
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import BFLOAT16, stored_as
from opgraph.ir.graph import Graph, Node
from opgraph.widening import WidenedKernel

Arrays = Mapping[str, np.ndarray]


class Results(NamedTuple):
    outputs: Arrays
    updates: Arrays
    probes: Arrays


def evaluate(graph: Graph, inputs: Arrays) -> Results:
    # Masked attention rows overflow and give NaNs that the model itself removes.
    with np.errstate(all="ignore"):
        return _run(graph, inputs, bind_sizes(graph.inputs, inputs))


def _run(graph: Graph, inputs: Arrays, sizes: Mapping[str, int]) -> Results:
    arrays = {v.name: np.asarray(inputs[v.name], v.dtype) for v in graph.inputs}
    readers = Counter(v.name for node in graph.nodes for v in node.inputs)
    readers.update(value.name for value in graph.results)

    def read(name: str) -> np.ndarray:
        if name not in arrays:
            weight = graph.weights[name]
            arrays[name] = stored_as(weight.load(), weight.value.dtype)
        readers[name] -= 1
        return arrays[name] if readers[name] else arrays.pop(name)

    for node in graph.nodes:
        try:
            results = run_node(node, [read(value.name) for value in node.inputs], sizes)
        except InputError as error:
            raise InputError(f"{node.op.name} '{node.name}': {error}") from error
        arrays.update(zip((value.name for value in node.outputs), results, strict=True))
    groups = (graph.outputs, graph.updates, graph.probes)
    return Results(*({name: read(v.name) for name, v in group.items()} for group in groups))


def kernel_call(
    node: Node, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], attrs: Mapping
) -> list[Callable[[], object]]:
    """The call of a node's kernel that fills `outputs`; none if they are empty."""
    assert node.op.kernel, f"{node.op.name} has no kernel"
    if not any(array.size for array in outputs):
        return []
    if not node.op.copies and any(array.dtype == BFLOAT16 for array in (*inputs, *outputs)):
        return [WidenedKernel(node, inputs, outputs, attrs)]
    out = outputs[0] if len(outputs) == 1 else outputs
    return [partial(node.op.kernel, *inputs, out=out, **attrs)]


def run_node(
    node: Node, inputs: Sequence[np.ndarray], sizes: Mapping[str, int]
) -> list[np.ndarray]:
    if has_body(node):
        body = body_of(node)
        named = {value.name: array for value, array in zip(body.inputs, inputs, strict=True)}
        return list(_run(body, named, sizes).outputs.values())
    attrs = bind_attrs(node.attrs, sizes)
    shapes = [concrete(value.shape, sizes) for value in node.outputs]
    if node.op.view:
        views = as_tuple(node.op.view(*inputs, **attrs))
        return [view.reshape(shape) for view, shape in zip(views, shapes, strict=True)]
    assert node.op.kernel, f"only the runtime can run {node.op.name}"
    out = [np.empty(shape, value.dtype) for shape, value in zip(shapes, node.outputs, strict=True)]
    for call in kernel_call(node, inputs, out, attrs):
        call()
    return out
