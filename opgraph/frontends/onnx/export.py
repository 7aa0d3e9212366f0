"""Turns a graph from the builder into an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opgraph.build.composites import body_of, has_body
from opgraph.errors import ModelError
from opgraph.ir.dims import Dim, Expr, Opaque, concrete, symbol_name
from opgraph.ir.graph import Graph, Node, Value

_OPSET, _IR_VERSION = 20, 9


def _code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _info(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else symbol_name(dim) for dim in value.shape]
    return helper.make_tensor_value_info(name, _code(value.dtype), shape)


class _Exporter:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._symbols = {
            name: (value.name, axis)
            for value in graph.inputs
            for axis, dim in enumerate(value.shape)
            if (name := symbol_name(dim))
        }

    def add(self, op: str, *inputs: str, outputs: int = 1, **attrs: Any) -> Any:
        names = [f"{op}.{len(self.nodes)}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, f"{op}.{len(self.nodes)}", **attrs))
        return names[0] if outputs == 1 else names

    def constant(self, values: Any, dtype: Any = "int64") -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def sizes(self, dims: Sequence[Dim]) -> str:
        """An int64 vector, computed from the inputs' shapes where it is symbolic."""
        if not any(isinstance(dim, Expr) for dim in dims):
            return self.constant(dims)
        return self.add("Concat", *map(self._size, dims), axis=0)

    def _size(self, dim: Dim) -> str:
        total = self.constant([0 if isinstance(dim, Expr) else dim])
        for monomial, factor in dim.terms if isinstance(dim, Expr) else ():
            term = self.constant([factor])
            for atom in monomial:
                term = self.add("Mul", term, self._atom(atom))
            total = self.add("Add", total, term)
        return total

    def _atom(self, atom: str | Opaque) -> str:
        if isinstance(atom, Opaque):
            op = "Min" if atom.function == "min" else "Div"
            return self.add(op, self._size(atom.left), self._size(atom.right))
        name, axis = self._symbols[atom]
        return self.add("Shape", name, start=axis, end=axis + 1)

    def graph(self, graph: Graph, arguments: Mapping[str, str]) -> list[str]:
        """Add a graph's nodes, given the names of its arguments. Returns those of its outputs."""
        names = dict(arguments)
        for node in graph.nodes:
            inputs = [names[value.name] for value in node.inputs]
            if has_body(node):
                body = body_of(node)
                results = self.graph(
                    body, {v.name: x for v, x in zip(body.inputs, inputs, strict=True)}
                )
            else:
                results = self._node(node, *inputs)
            results = [results] if isinstance(results, str) else results
            names |= {value.name: name for value, name in zip(node.outputs, results, strict=True)}
        return [names[value.name] for value in graph.outputs.values()]

    def _reshape(self, x: str, shape: Sequence[Dim]) -> str:
        return self.add("Reshape", x, self.sizes(shape), allowzero=1)

    def _node(self, node: Node, *x: str) -> Any:
        op, attrs, result = node.op.name, node.attrs, node.outputs[0]
        match op:
            case "Constant" if any(isinstance(value, Expr) for value in attrs["values"]):
                values = self._reshape(self.sizes(attrs["values"]), result.shape)
                return self.add("Cast", values, to=_code(result.dtype))
            case "Constant":
                return self.constant(np.reshape(attrs["values"], attrs["shape"]), result.dtype)
            case "Range":
                count = self._reshape(self.sizes(result.shape), ())
                steps = self.add("Range", self.constant(0), count, self.constant(1))
                steps = self.add("Cast", steps, to=_code(result.dtype))
                steps = self.add("Mul", steps, self.constant(attrs["step"], result.dtype))
                return self.add("Add", steps, self.constant(attrs["start"], result.dtype))
            case "Reshape":
                return self._reshape(x[0], result.shape)
            case "Expand" | "FillV2":
                return self.add("Expand", x[0], self.sizes(result.shape))
            case "Slice" if attrs["step"] > 0:
                end = attrs["start"] + attrs["count"] * attrs["step"]
                bounds = (attrs["start"], end, attrs["axis"], attrs["step"])
                return self.add(op, x[0], *(self.sizes([bound]) for bound in bounds))
            case "Split":
                sizes = self.sizes(attrs["sizes"])
                return self.add(op, x[0], sizes, outputs=len(node.outputs), axis=attrs["axis"])
            case "MatMul":
                flags = attrs["transpose_a"], attrs["transpose_b"]
                return self.add(op, *map(self._operand, x, node.inputs, flags))
            case "ReduceSum" | "ReduceMean" | "ReduceMax" | "ReduceMin":
                return self.add(op, x[0], self.sizes(attrs["axes"]), noop_with_empty_axes=1)
            case "Cast":
                return self.add(op, *x, to=_code(result.dtype))
            case "Concat" | "Gather" | "GatherElements" | "Softmax":
                return self.add(op, *x, axis=attrs["axis"])
            case "TopK":
                k, largest = self.sizes([attrs["k"]]), int(attrs["largest"])
                return self.add(op, x[0], k, outputs=2, axis=attrs["axis"], largest=largest)
            case "MaxPool":
                renamed = {"kernel_shape" if k == "kernel" else k: v for k, v in attrs.items()}
                return self.add(op, *x, **renamed)
            case "Log1p":
                return self.add("Log", self.add("Add", x[0], self.constant(1, result.dtype)))
        same = op in ("Conv", "GatherND", "Transpose") or (node.op.blockwise and not attrs)
        if not (same and onnx.defs.has(op, _OPSET)):
            raise ModelError(f"{op} '{node.name}' cannot be written as ONNX.")
        return self.add(op, *x, **attrs)

    def _operand(self, x: str, value: Value, transposed: bool) -> str:
        swap = [*range(value.rank - 2), value.rank - 1, value.rank - 2]
        return self.add("Transpose", x, perm=swap) if transposed else x


def export_graph(graph: Graph) -> onnx.ModelProto:
    """The graph as an ONNX model, whose weights `writer.py` has yet to fill."""
    exporter = _Exporter(graph)
    results = exporter.graph(graph, {value.name: value.name for value in graph.arguments})
    for name, result in zip(graph.outputs, results, strict=True):
        exporter.nodes.append(helper.make_node("Identity", [result], [name]))
    weights = [
        TensorProto(name=name, dims=concrete(w.value.shape, {}), data_type=_code(w.value.dtype))
        for name, w in graph.weights.items()
    ]
    inputs = [_info(value.name, value) for value in graph.inputs]
    outputs = [_info(name, value) for name, value in graph.outputs.items()]
    return helper.make_model(
        helper.make_graph(exporter.nodes, "model", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="shardtune",
    )
