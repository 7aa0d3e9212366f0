"""Brings a model that onnxruntime would run into the plain form that the converters read.

Its nodes are then in order, its tensors are dense, and no subgraph reuses another's names.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from opgraph.errors import ModelError
from opgraph.frontends.onnx.nesting import all_graphs, names_read, subgraphs

_MOST_DENSE_BYTES = 1 << 30


def tidy(graph: onnx.GraphProto) -> None:
    graphs = list(all_graphs(graph))
    _make_dense(graphs)
    if len(graphs) > 1:
        _rename_inside(graph, {}, Counter(_defined(graph)))
    for each in graphs:
        sort_nodes(each)


def _make_dense(graphs: list[onnx.GraphProto]) -> None:
    constants = [
        attribute
        for graph in graphs
        for node in graph.node
        for attribute in node.attribute
        if node.op_type == "Constant" and attribute.name == "sparse_value"
    ]
    stored = [sparse for graph in graphs for sparse in graph.sparse_initializer]
    size = sum(map(_dense_bytes, [*stored, *(each.sparse_tensor for each in constants)]))
    if size > _MOST_DENSE_BYTES:
        raise ModelError(
            f"its sparse tensors take {size:,} bytes when dense; the limit is "
            f"{_MOST_DENSE_BYTES:,}."
        )
    for graph in graphs:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    return abs(math.prod(sparse.dims)) * _parts(sparse)[0].itemsize


def _parts(sparse: onnx.SparseTensorProto) -> tuple[np.ndarray, np.ndarray]:
    name = sparse.values.name
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ModelError(f"the sparse tensor '{name}' is stored outside the model's file.")
    try:
        return numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the sparse tensor '{name}' is damaged.") from error


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Its indices are flat positions, or a row of coordinates for each value."""
    (values, indices), name = _parts(sparse), sparse.values.name
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise ModelError(f"the indices of the sparse tensor '{name}' do not fit it.") from error
    return numpy_helper.from_array(dense, name)


def _defined(graph: onnx.GraphProto) -> list[str]:
    names = [each.name for each in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    return [name for name in dict.fromkeys(names) if name]


def _rename_inside(graph: onnx.GraphProto, renamed: dict[str, str], taken: Counter[str]) -> None:
    """Give each value of a subgraph a name that nothing else in the file has."""
    for node in graph.node:
        for inner in subgraphs(node):
            names = dict(renamed)
            for name in _defined(inner):
                names[name] = name
                while taken[names[name]]:
                    taken[name] += 1
                    names[name] = f"{name}.{taken[name]}"
                taken[names[name]] += 1
            for each in (*inner.input, *inner.initializer, *inner.output, *inner.value_info):
                each.name = names.get(each.name, each.name)
            for part in inner.node:
                part.input[:] = [names.get(name, name) for name in part.input]
                part.output[:] = [names.get(name, name) for name in part.output]
            _rename_inside(inner, names, taken)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads, moving none without need. A cycle stays as it is,
    and is reported when a node reads a value that is not there."""
    nodes = list(graph.node)
    makers = {name: index for index, node in reversed([*enumerate(nodes)]) for name in node.output}
    needs = [{makers[name] for name in names_read(node) if name in makers} for node in nodes]
    if all(maker < index for index, each in enumerate(needs) for maker in each):
        return
    readers = defaultdict(list)
    for index, each in enumerate(needs):
        for maker in each:
            readers[maker].append(index)
    ready = [index for index, each in enumerate(needs) if not each]
    places: dict[tuple[str, ...], int] = {}
    while ready:
        index = heapq.heappop(ready)
        places[tuple(nodes[index].output)] = len(places)
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(places) == len(nodes):
        graph.node.sort(key=lambda node: places[tuple(node.output)])
