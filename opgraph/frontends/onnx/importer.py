"""Turns an ONNX file into a graph, inferring types and folding shape arithmetic as it goes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from opgraph.build.rewrite import as_tuple, map_values, without_dead_code
from opgraph.errors import Error, InputError, ModelError
from opgraph.families import families
from opgraph.frontends import ADDED_CONVERTERS
from opgraph.frontends.constant_folding import FoldingBuilder
from opgraph.frontends.dynamic import UnfitNode, import_dynamic
from opgraph.frontends.onnx.converters import norm_ops, quantized_ops
from opgraph.frontends.onnx.converters.node import (
    OnnxNode,
    Result,
    node_name,
    operator_name,
)
from opgraph.frontends.onnx.file import PACKED, OnnxFile, compute_dtype, stored_shape
from opgraph.frontends.onnx.functions import MOST_NODES
from opgraph.frontends.onnx.record import is_detach, padding_row, scope_of
from opgraph.frontends.onnx.roles import find_roles
from opgraph.frontends.onnx.sample import warn_of_misnamed
from opgraph.frontends.onnx.support import check_file, check_operators
from opgraph.frontends.working_out import worked_out
from opgraph.ir.dims import Dim, concrete, substitute, symbol
from opgraph.ir.graph import Graph, Origin, Value
from opgraph.ir.guards import flag_name, guarded
from opgraph.ir.roles import Role, Roles, is_transposed_copy
from opgraph.ir.tensor import Tensor
from opgraph.ops.user import blaming

CONVERTERS = {
    op: convert
    for family in families("opgraph.frontends.onnx.converters")
    for op, convert in getattr(family, "CONVERTERS", {}).items()
}


_LARGEST_CONSTANT = 1024
"""Larger tensors stay in the file and are sharded like weights, trainable or not."""


def check_supported(file: OnnxFile) -> None:
    """Refuse a file that cannot be imported, naming every unsupported operator at once."""
    check_file(file, CONVERTERS, ADDED_CONVERTERS)


def _convert(call: OnnxNode) -> Any:
    op = operator_name(call.node)
    if op not in ADDED_CONVERTERS:
        return CONVERTERS[op](call)
    attrs = {each.name: call.attr(each.name) for each in call.node.attribute}
    with blaming("its converter"):
        results = as_tuple(
            ADDED_CONVERTERS[op](*map(call.optional, range(len(call.inputs))), **attrs)
        )
    if not all(isinstance(each, Tensor) for each in results):
        raise ModelError("its converter must return a tensor for each output.")
    return results


def _convert_as_in_pytorch(call: OnnxNode) -> Any:
    """For training. The exporter's record has some things that ONNX cannot express."""
    if norm_ops.is_training(call.node, as_in_source=True):
        return norm_ops.batch_norm(call, as_in_pytorch=True)
    result, padding = _convert(call), padding_row(call.node)
    if padding is not None:
        is_padding = call[1].apply("Equal", padding).reshape((*call[1].shape, 1))
        return is_padding.apply("Where", result.apply("Detach"), result)
    return result.apply("Detach") if is_detach(call.node) and result.value.is_float else result


class _Importer(FoldingBuilder):
    """Converts a file's nodes in order. `bound` replaces sizes of its inputs."""

    def __init__(
        self,
        file: OnnxFile,
        roles: Roles,
        bound: Mapping[str, Dim],
        dynamic: Mapping[str, int],
        training: bool,
    ) -> None:
        super().__init__({**dynamic, **file.sample.flags})
        self._file, self._roles, self._dynamic = file, roles, dynamic
        self._stored = file.tensors
        self._converted = 0
        self._repeats = 1
        """How often the loops around the current node will still run it."""
        self._deferred: dict[str, onnx.NodeProto] = {}
        """Nodes that turn a quantised weight into floats, by their result. Files list them all
        first. Each waits for its reader, so that the floats of all weights never exist at once."""
        self._bits: dict[str, int] = {}
        self._as_in_pytorch = training and file.is_from_pytorch
        self._statistics = norm_ops.running_statistics(file.graph, self._as_in_pytorch)
        self._tensors: dict[str, Result] = {}
        self._names.update(self._stored)
        for value in file.inputs:
            shape = [substitute(dim, bound) for dim in value.shape]
            self._tensors[value.name] = self.input(value.name, shape, value.dtype)

    def convert(self) -> Graph:
        self.convert_nodes(self._file.graph.node)
        graph = self.finish({info.name: self._read(info.name) for info in self._file.graph.output})
        graph = replace(graph, sizes=dict(self._dynamic), guards=tuple(self.guards.values()))
        # A converter may know better than the role: it freezes running statistics, for example.
        frozen = {
            name: Role(trained=False)
            for name, role in self._roles.items()
            if role.trained and name in self._weights and not self._weights[name].trainable
        }
        graph = replace(graph, roles={**self._roles, **frozen})
        names = {
            tensor.value.name: name
            for name, tensor in reversed(self._tensors.items())
            if isinstance(tensor, Tensor)
            if tensor.value.name in graph.producers and name not in graph.values
        }
        graph = guarded(without_dead_code(graph), self.sizes)
        return map_values(graph, lambda v: replace(v, name=names.get(v.name, v.name)))

    def convert_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        check_operators(self._file, nodes, CONVERTERS.keys() | ADDED_CONVERTERS.keys())
        for node in nodes:
            self._converted += 1
            if node.op_type == "DequantizeLinear" and node.input and node.input[0] in self._stored:
                self._deferred[node.output[0]] = node
            elif node.output[0] not in self._stored:
                self._convert_node(node)

    def inline(self, graph: onnx.GraphProto, inputs: Sequence[Result]) -> list[Result]:
        self._converted += 1
        self._check_limit(len(graph.node))
        self._tensors.update(zip((info.name for info in graph.input), inputs, strict=True))
        self.convert_nodes(graph.node)
        return [self.read(info.name) for info in graph.output]

    def iterations(self, body: onnx.GraphProto, count: int) -> Iterator[int]:
        """Those to come are taken to be as large as the last one, and a loop in a loop to be as
        long each time. The first also reads stored tensors, so its size does not count."""
        outer, each = self._repeats, len(body.node) + 1
        for index in range(count):
            self._check_limit(each * (count * outer - index))
            self._repeats, before = outer * (count - index), self._size
            yield index
            each = self._size - before if index else each
        self._repeats = outer

    def flag(self, tensor: Tensor) -> Dim | None:
        name = flag_name(tensor.value.name)
        is_fixed = tensor.value.size == 1 and tensor.value in self._inputs
        return symbol(name) if is_fixed and name in self.sizes else None

    def decided(self, tensor: Tensor) -> np.ndarray | None:
        def in_the_sample(value: Value) -> np.ndarray | None:
            if (flag := self.flag(Tensor(self, value))) is None:
                return None
            number = self.sizes[flag_name(value.name)]
            self._guard(flag - number, "==")  # `equal` would take it for a size, which is never 0.
            return np.full(concrete(value.shape, {}), number, value.dtype)

        return worked_out(self, tensor, in_the_sample)

    def bits(self, tensor: Tensor) -> int:
        return self._bits.get(tensor.value.name, 8 * tensor.dtype.itemsize)

    @property
    def _size(self) -> int:
        """The nodes that were read or, if they are more, the nodes that were made of them."""
        return max(self._converted, len(self._nodes))

    def _check_limit(self, more: int) -> None:
        if (count := self._size + more) > MOST_NODES:
            raise ModelError(f"unrolled, it makes {count:,} nodes; the limit is {MOST_NODES:,}.")

    def _convert_node(self, node: onnx.NodeProto) -> None:
        position = self._converted
        name = node_name(node)
        try:
            inputs = [self.read(each) if each else None for each in node.input]
            with self._naming(name, Origin(scope_of(node))):
                call = OnnxNode(self, node, inputs, self._file.opset, self)
                results = _convert_as_in_pytorch(call) if self._as_in_pytorch else _convert(call)
        except UnfitNode:  # of a subgraph
            raise
        except (Error, ValueError, TypeError, IndexError) as error:  # the last three: malformed
            cause = str(error).removeprefix(f"{node.op_type} '{name}' ")
            message = f"cannot import {node.op_type} '{name}': {cause}"
            raise UnfitNode(message, position, list(self._dims_of(node))) from error
        self._tensors.update(zip(node.output, as_tuple(results), strict=False))
        for each in filter(self._statistics.__contains__, node.input):
            self.update(self._read(each), results[self._statistics[each]])

    def _dims_of(self, node: onnx.NodeProto) -> Iterator[Dim]:
        """The shapes of a node's operands, and the sizes that they hold."""
        for tensor in map(self._tensors.get, node.input):
            if not isinstance(tensor, Tensor):
                continue
            yield from tensor.shape
            if (values := self.known(tensor)) is not None and values.dtype == object:
                yield from values.flat

    def _read(self, name: str) -> Tensor:
        if not isinstance(tensor := self.read(name), Tensor):
            raise ModelError(f"'{name}' is a sequence, not a tensor.")
        return tensor

    def read(self, name: str) -> Result:
        if name in self._deferred:
            self._convert_node(self._deferred.pop(name))
        if name not in self._tensors:
            if name not in self._stored:
                raise ModelError(f"the value '{name}' is used before it is defined.")
            self._tensors[name] = self._read_stored(name, self._stored[name])
        return self._tensors[name]

    def _read_packed(self, name: str, tensor: onnx.TensorProto) -> Tensor:
        """Integers of 2 or 4 bits. They stay packed on the devices, and are unpacked in a step."""
        dtype, bits = PACKED[tensor.data_type]
        shape, held = tuple(tensor.dims), stored_shape(tensor)
        packed = self._weight(name, held, self._file.source(tensor), "uint8", False)
        count = shape[-1] if shape and len(held) == len(shape) else math.prod(shape)
        with self._naming(f"{name}.unpacked", self._origin):
            values = quantized_ops.unpacked(packed, bits, count, dtype.kind == "i").reshape(shape)
        self._bits[values.value.name] = bits
        return values

    def _read_stored(self, name: str, tensor: onnx.TensorProto) -> Tensor:
        if tensor.data_type in PACKED:
            return self._read_packed(name, tensor)
        dtype, shape = compute_dtype(tensor.data_type, f"'{name}'"), tuple(tensor.dims)
        source, size = self._file.source(tensor), math.prod(shape)
        role = self._roles.get(name, Role(trained=False))
        if role.copy_of:
            original = self._read(role.copy_of)
            with self._naming(f"{name}.copy", self._origin):
                flipped = is_transposed_copy(self._roles, name)
                return (original.apply("Transpose") if flipped else original).reshape(shape)
        is_table = name in self._file.initializers and dtype.kind == "f" and size > 1
        if role.trained or is_table or size > _LARGEST_CONSTANT or name in self._statistics:
            first = self._weight(name, shape, source, dtype, role.trained)
            with self._naming(f"{name}.first", self._origin):
                for axis in role.repeated:
                    first = first.apply("Slice", axis=axis, start=0, count=1)
                return first.expand(shape)
        with self._naming(name, Origin()):
            return self.constant(source.load(shape), dtype)


def import_onnx(
    file: OnnxFile,
    static: Mapping[str, int],
    dynamic: Mapping[str, int],
    roles: Roles | None = None,
    training: bool = False,
) -> Graph:
    """`static` sizes become integers. `dynamic` ones stay symbolic, with these sample values.

    `roles` say which tensors become trainable weights; by default, those that `find_roles` finds.
    For `training`, a file from PyTorch gets back its batch norms' mode and its `detach` calls.
    """
    check_supported(file)
    known = find_roles(file) if roles is None else roles
    try:
        graph = import_dynamic(
            lambda bound: _Importer(file, known, bound, dynamic, training).convert(),
            static,
            dynamic,
        )
    except ModelError as error:
        if faults := list(file.sample.misnamed.values()):
            raise InputError(f"{faults[0]} With these sizes: {error}") from error
        raise
    warn_of_misnamed(file.sample)
    return graph
