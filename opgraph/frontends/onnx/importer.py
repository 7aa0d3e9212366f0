"""Turns an ONNX file into a graph, inferring types and folding shape arithmetic as it goes."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx

from opgraph.build.rewrite import as_tuple, map_values, without_dead_code
from opgraph.errors import Error, ModelError
from opgraph.frontends import ADDED_CONVERTERS
from opgraph.frontends.dynamic import UnfitNode, import_dynamic
from opgraph.frontends.folding import FoldingBuilder
from opgraph.frontends.onnx import (
    activation_ops,
    attention_ops,
    einsum,
    math_ops,
    norm_ops,
    pad,
    reduction_ops,
    shape_ops,
    window_ops,
)
from opgraph.frontends.onnx.file import OnnxFile, compute_dtype
from opgraph.frontends.onnx.node import OnnxNode, metadata, node_name, operator_name
from opgraph.frontends.onnx.roles import find_roles
from opgraph.frontends.onnx.support import check_file, check_valid
from opgraph.ir.dims import Dim, substitute
from opgraph.ir.graph import Graph, Origin
from opgraph.ir.guards import guarded
from opgraph.ir.roles import Role, Roles, is_transposed_copy
from opgraph.ir.tensor import Tensor
from opgraph.ops.user import blaming

_FAMILIES = (
    activation_ops,
    attention_ops,
    einsum,
    math_ops,
    norm_ops,
    pad,
    reduction_ops,
    shape_ops,
    window_ops,
)
CONVERTERS = {op: convert for family in _FAMILIES for op, convert in family.CONVERTERS.items()}


_LARGEST_CONSTANT = 1024
"""Larger tensors stay in the file and are sharded like weights, trainable or not."""


def check_supported(file: OnnxFile) -> None:
    """Refuse a file that cannot be imported, naming every unsupported operator at once."""
    check_file(file, CONVERTERS, ADDED_CONVERTERS)


def check_meaning(file: OnnxFile) -> None:
    """Refuse a file that can be imported, but perhaps not as its author meant it."""
    check_valid(file, ADDED_CONVERTERS)


def _convert(call: OnnxNode) -> Any:
    op = operator_name(call.node)
    if op not in ADDED_CONVERTERS:
        return CONVERTERS[op](call)
    attrs = {each.name: call.attr(each.name) for each in call.node.attribute}
    with blaming("its converter"):
        results = as_tuple(ADDED_CONVERTERS[op](*call.inputs, **attrs))
    if not all(isinstance(each, Tensor) for each in results):
        raise ModelError("its converter must return a tensor for each output.")
    return results


def _scope(node: onnx.NodeProto) -> str:
    """The module's path: from PyTorch's metadata, or from a name like `/layer.0/query/MatMul`."""
    if scopes := metadata(node, "pkg.torch.onnx.name_scopes"):
        with suppress(ValueError, SyntaxError, IndexError):
            return str(ast.literal_eval(scopes)[-2])
    return ".".join(node.name.strip("/").split("/")[:-1])


class _Importer(FoldingBuilder):
    """Converts a file's nodes in order. `bound` replaces sizes of its inputs."""

    def __init__(
        self, file: OnnxFile, roles: Roles, bound: Mapping[str, Dim], dynamic: Mapping[str, int]
    ) -> None:
        super().__init__(dynamic)
        self._file, self._roles = file, roles
        self._stored = file.tensors
        self._initializers = {tensor.name for tensor in file.graph.initializer}
        self._statistics = norm_ops.running_statistics(file.graph)
        self._tensors: dict[str, Tensor] = {}
        self._names.update(self._stored)
        for value in file.inputs:
            shape = [substitute(dim, bound) for dim in value.shape]
            self._tensors[value.name] = self.input(value.name, shape, value.dtype)

    def convert(self) -> Graph:
        for position, node in enumerate(self._file.graph.node):
            if node.output[0] not in self._stored:
                self._convert_node(node, position)
        graph = self.finish({info.name: self._read(info.name) for info in self._file.graph.output})
        graph = replace(graph, sizes=dict(self.sizes), guards=tuple(self.guards.values()))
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
            if tensor.value.name in graph.producers and name not in graph.values
        }
        graph = guarded(without_dead_code(graph), self.sizes)
        return map_values(graph, lambda v: replace(v, name=names.get(v.name, v.name)))

    def _convert_node(self, node: onnx.NodeProto, position: int) -> None:
        name = node_name(node)
        try:
            inputs = [self._read(each) if each else None for each in node.input]
            with self._naming(name, Origin(_scope(node))):
                results = _convert(OnnxNode(self, node, inputs, self._file.opset))
        except (Error, ValueError, TypeError, IndexError) as error:  # the last three: malformed
            cause = str(error).removeprefix(f"{node.op_type} '{name}' ")
            message = f"cannot import {node.op_type} '{name}': {cause}"
            raise UnfitNode(message, position, list(self._dims_of(node))) from error
        self._tensors.update(zip(node.output, as_tuple(results), strict=False))
        for each in filter(self._statistics.__contains__, node.input):
            self.update(self._tensors[each], results[self._statistics[each]])

    def _dims_of(self, node: onnx.NodeProto) -> Iterator[Dim]:
        """The shapes of a node's operands, and the sizes that they hold."""
        for tensor in filter(None, map(self._tensors.get, node.input)):
            yield from tensor.shape
            if (values := self.known(tensor)) is not None and values.dtype == object:
                yield from values.flat

    def _read(self, name: str) -> Tensor:
        if name not in self._tensors:
            if name not in self._stored:
                raise ModelError(f"the value '{name}' is used before it is defined.")
            self._tensors[name] = self._read_stored(name, self._stored[name])
        return self._tensors[name]

    def _read_stored(self, name: str, tensor: onnx.TensorProto) -> Tensor:
        dtype, shape = compute_dtype(tensor.data_type, f"'{name}'"), tuple(tensor.dims)
        source, size = self._file.source(tensor), math.prod(shape)
        role = self._roles.get(name, Role(trained=False))
        if role.copy_of:
            original = self._read(role.copy_of)
            with self._naming(f"{name}.copy", self._origin):
                flipped = is_transposed_copy(self._roles, name)
                return (original.apply("Transpose") if flipped else original).reshape(shape)
        is_table = name in self._initializers and dtype.kind == "f" and size > 1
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
    strict: bool = True,
) -> Graph:
    """`static` sizes become integers. `dynamic` ones stay symbolic, with these sample values.

    `roles` say which tensors become trainable weights; by default, those that `find_roles` finds.
    Without `strict`, a file that `check_meaning` refuses is read as well as it can be.
    """
    check_supported(file)
    if strict:
        check_meaning(file)
    known = find_roles(file) if roles is None else roles
    return import_dynamic(
        lambda bound: _Importer(file, known, bound, dynamic).convert(), static, dynamic
    )
