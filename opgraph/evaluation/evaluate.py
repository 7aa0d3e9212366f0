"""Runs a whole graph in this process, as plainly as possible. Plans are checked against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opgraph.build.composites import body_of, has_body
from opgraph.build.rewrite import as_tuple
from opgraph.deadline import check_deadline
from opgraph.errors import InputError
from opgraph.evaluation.inputs import bind_sizes
from opgraph.evaluation.widening import WidenedKernel
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.sources import Allocate, whole_of

Arrays = Mapping[str, np.ndarray]


class Results(NamedTuple):
    outputs: Arrays
    updates: Arrays
    gradients: Arrays


Keep = Callable[[str, str, np.ndarray], object]
"""Takes a result: its kind, which is a field of `Results`, its name, and its value. The array may
be overwritten afterwards."""


def evaluate(graph: Graph, inputs: Arrays) -> Results:
    # Masked attention rows overflow and give NaNs that the model itself removes.
    with np.errstate(all="ignore"):
        return _results(graph, inputs, bind_sizes(graph.inputs, inputs), np.empty)


def evaluate_streaming(graph: Graph, inputs: Arrays, keep: Keep, allocate: Allocate) -> None:
    """Hand each result to `keep` as soon as it exists, and hold no value longer than it is needed.

    `allocate` gives the memory of the values. A weight is read anew for each node that uses it.
    """
    with np.errstate(all="ignore"):
        _run(graph, inputs, bind_sizes(graph.inputs, inputs), keep, allocate)


def result_names(graph: Graph, kinds: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """For each value that is a result of one of these kinds, the kinds and names that it has."""
    names: dict[str, list[tuple[str, str]]] = {}
    for kind in kinds:
        for name, value in getattr(graph, kind).items():
            names.setdefault(value.name, []).append((kind, name))
    return names


def _results(graph: Graph, inputs: Arrays, sizes: Mapping[str, int], allocate: Allocate) -> Results:
    found: dict[tuple[str, str], np.ndarray] = {}
    _run(graph, inputs, sizes, lambda kind, name, x: found.update({(kind, name): x}), allocate)
    return Results(
        *({name: found[kind, name] for name in getattr(graph, kind)} for kind in Results._fields)
    )


def _run(
    graph: Graph, inputs: Arrays, sizes: Mapping[str, int], keep: Keep, allocate: Allocate
) -> None:
    arrays = {v.name: np.asarray(inputs[v.name], v.dtype) for v in graph.inputs}
    readers = Counter(v.name for node in graph.nodes for v in node.inputs)
    wanted = result_names(graph, Results._fields)

    def read(value: Value) -> np.ndarray:
        if weight := graph.weights.get(value.name):
            return whole_of(weight.source, concrete(value.shape, {}), value.dtype, allocate)
        return arrays[value.name]

    def hand_over(values: Sequence[Value]) -> None:
        for value in values:
            for kind, name in wanted.get(value.name, ()):
                keep(kind, name, read(value))

    hand_over(graph.arguments)
    for node in graph.nodes:
        check_deadline()
        names = [value.name for value in node.outputs]
        try:
            results = run_node(node, list(map(read, node.inputs)), sizes, allocate)
        except InputError as error:
            raise InputError(f"{node.op.name} '{node.name}': {error}") from error
        arrays.update(zip(names, results, strict=True))
        del results
        hand_over(node.outputs)
        for value in node.inputs:
            readers[value.name] -= 1
        for value in (*node.inputs, *node.outputs):
            if not readers[value.name]:
                arrays.pop(value.name, None)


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
    node: Node,
    inputs: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    allocate: Allocate = np.empty,
) -> list[np.ndarray]:
    if has_body(node):
        body = body_of(node)
        named = {value.name: array for value, array in zip(body.inputs, inputs, strict=True)}
        return list(_results(body, named, sizes, allocate).outputs.values())
    attrs = bind_attrs(node.attrs, sizes)
    shapes = [concrete(value.shape, sizes) for value in node.outputs]
    if node.op.view:
        views = as_tuple(node.op.view(*inputs, **attrs))
        return [view.reshape(shape) for view, shape in zip(views, shapes, strict=True)]
    assert node.op.kernel, f"only the runtime can run {node.op.name}"
    out = [allocate(shape, value.dtype) for shape, value in zip(shapes, node.outputs, strict=True)]
    for call in kernel_call(node, inputs, out, attrs):
        call()
    return out
