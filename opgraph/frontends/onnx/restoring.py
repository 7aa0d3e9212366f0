"""Gives each parameter its own tensor again, where an exporter merged equal ones and says so.

Exporters store equal tensors once, as they find them in a model that has not been trained: all
zero biases become one. The file computes the same, but training it would keep them equal for ever.
A `detach` that the exporter removed is put back too, as the Identity node that it first was.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opgraph.frontends.onnx.nesting import all_graphs, all_nodes
from opgraph.frontends.onnx.record import (
    CALL,
    FOLDED_FROM,
    Call,
    Record,
    calls_in,
    has_absorbed_a_layer,
)
from opgraph.frontends.onnx.tidying import sort_nodes

UNNAMED = re.compile(r"(onnx::\w+_|_v_)?\d+")
"""What the TorchScript exporter calls a tensor that it has computed."""

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_IN_ORDER = re.compile(r"linear|conv|(batch|group|instance|layer)_norm")
"""The nodes of these operators read their tensors in the order of the call's arguments."""
_CREATED = re.compile(r"(new_)?(ones|zeros|full|scalar_tensor|arange|eye)(_like)?(_\d+)?")


class _Operand(NamedTuple):
    """A place at which a node reads a stored tensor."""

    node: onnx.NodeProto
    position: int

    @property
    def tensor(self) -> str:
        return self.node.input[self.position]


def restore_parameters(model: onnx.ModelProto) -> None:
    record = Record(model.graph)
    if record.exists:
        _Restorer(model.graph, record).restore()
        _restore_detaches(model.graph, Record(model.graph))
    elif model.producer_name == "pytorch":
        _copy_identities(model.graph)


def detached_operands(
    record: Record, call: Call, nodes: list[onnx.NodeProto]
) -> dict[str, list[_Operand]] | None:
    """Where a call's nodes read each result of a removed `detach`. None if that cannot be told."""
    names = [name for name in record.vanished(call) if re.fullmatch(r"detach(_\d+)?", name)]
    if not names:
        return {}
    operands = [_Operand(node, n) for node in nodes for n in range(len(node.input))]
    if len(nodes) == 1 and len(operands) == len(call.operands):
        pairs = list(zip(operands, call.operands, strict=True))
        return {name: [operand for operand, its in pairs if its == name] for name in names}
    explained = {"", *call.operands, *(name for node in nodes for name in node.output)}
    named = {record.targets.get(name) for name in call.operands}

    def may_be_detached(tensor: str) -> bool:
        holders = record.holders(tensor)
        is_constant = tensor in record.present and not holders
        return tensor not in explained and not is_constant and named.isdisjoint(holders)

    others = [operand for operand in operands if may_be_detached(operand.tensor)]
    if not others:  # It was a constant's.
        return {}
    is_certain = len(names) == len({operand.tensor for operand in others}) == 1
    return {names[0]: others} if is_certain else None


def _restore_detaches(graph: onnx.GraphProto, record: Record) -> None:
    added: dict[tuple[str, str], onnx.NodeProto] = {}
    at_the_top = {name for node in graph.node for name in node.output}
    for call, nodes in calls_in(graph).items():
        found = detached_operands(record, call, nodes) if nodes[0].output[0] in at_the_top else None
        for name, operands in (found or {}).items():
            for operand in operands:
                node = helper.make_node("Identity", [operand.tensor], [f"{name}.{len(added)}"])
                node.metadata_props.add(key=CALL, value=f"%{name} : [target=aten.detach.default]")
                node = added.setdefault((name, operand.tensor), node)
                operand.node.input[operand.position] = node.output[0]
    if added:
        graph.node.extend(added.values())
        sort_nodes(graph)


def _copy_identities(graph: onnx.GraphProto) -> None:
    """The TorchScript exporter keeps a merged tensor's name as that of an Identity of the other."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {info.name for info in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        is_copy = re.fullmatch(r"Identity_\d+", node.name) and node.op_type == "Identity"
        if is_copy and node.input and node.input[0] in stored and node.output:
            name = node.output[0]
            if name not in outputs and not UNNAMED.fullmatch(name):
                graph.initializer.append(stored[node.input[0]])
                graph.initializer[-1].name = name
                del graph.node[position]


class _Restorer:
    def __init__(self, graph: onnx.GraphProto, record: Record) -> None:
        self._graph, self._record = graph, record
        tensors = (tensor for each in all_graphs(graph) for tensor in each.initializer)
        self._stored = {tensor.name: tensor for tensor in tensors if tensor.data_type in _FLOATS}
        self._copies: dict[tuple[str, str], str] = {}
        taken = {name for node in all_nodes(graph.node) for name in (*node.input, *node.output)}
        taken |= record.present
        self._free_names = (name for n in count() if (name := f"val_{n}") not in taken)

    def restore(self) -> None:
        for call, nodes in calls_in(self._graph).items():
            if any(map(has_absorbed_a_layer, nodes)):
                continue
            named = [self._record.targets[n] for n in call.operands if n in self._record.targets]
            operands = list(self._operands(nodes))
            if any(name not in self._record.present for name in named):
                self._restore_call(call, nodes, named, operands)
            elif all(map(_CREATED.fullmatch, self._record.vanished(call))):
                # A constant, such as a vector of ones, may have been merged with a parameter.
                for operand in self._unexplained(call, named, operands):
                    self._give_own(operand, "")

    def _operands(self, nodes: list[onnx.NodeProto]) -> Iterator[_Operand]:
        for node in nodes:
            yield from (_Operand(node, n) for n, x in enumerate(node.input) if x in self._stored)

    def _unexplained(self, call: Call, named: list[str], all_of: list[_Operand]) -> list[_Operand]:
        """Those that hold a tensor of the module which the call does not mention."""
        mentioned, record = {*named, *call.operands}, self._record
        return [
            operand
            for operand in all_of
            if record.holders(operand.tensor)
            if mentioned.isdisjoint([operand.tensor, *record.folded_from.get(operand.tensor, ())])
        ]

    def _restore_call(
        self, call: Call, nodes: list[onnx.NodeProto], named: list[str], operands: list[_Operand]
    ) -> None:
        record = self._record
        if "group_norm" in call.operator:  # Its instance norm has ones and zeros of its own.
            for operand in operands:
                if operand.node.op_type == "InstanceNormalization":
                    self._give_own(operand, "")
            operands = [x for x in operands if x.node.op_type != "InstanceNormalization"]
        if "addmm" in call.operator:
            named = named[::-1]
        is_in_order = _IN_ORDER.search(call.operator) or "addmm" in call.operator
        if is_in_order and len(named) == len(operands) + 1 == 2:
            self._restore_bias(nodes[-1], named.pop())
        absent = [name for name in named if name not in record.present]
        if is_in_order and len(named) == len(operands):
            pairs = list(zip(operands, named, strict=True))
        else:
            others = self._unexplained(call, named, operands) or [
                x
                for x in operands
                if not record.holders(x.tensor) and x.tensor not in call.operands
            ]
            is_certain = len(others) == len(absent) == 1 and not record.vanished(call)
            pairs = [(others[0], absent[0])] if is_certain else []
        for operand, name in pairs:
            if name in absent:
                self._give_own(operand, name)

    def _restore_bias(self, node: onnx.NodeProto, name: str) -> None:
        """The exporter drops a bias that is all zeros."""
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) != 2:
            return
        weight = self._stored.get(node.input[1])
        if weight is None or name in self._record.present:
            return
        attributes = {each.name: each.i for each in node.attribute}
        if node.op_type == "Gemm":
            size = weight.dims[0 if attributes.get("transB") else 1]
        elif node.op_type == "Conv":
            size = weight.dims[0]
        else:
            size = weight.dims[1] * attributes.get("group", 1)
        if name not in self._stored:
            zeros = np.zeros(size, helper.tensor_dtype_to_np_dtype(weight.data_type))
            self._graph.initializer.append(numpy_helper.from_array(zeros, name))
            self._stored[name] = self._graph.initializer[-1]
        node.input.append(name)

    def _give_own(self, operand: _Operand, name: str) -> None:
        """Let the operand be a copy that holds the module's tensor `name`, if one is named."""
        original = operand.tensor
        if (original, name) not in self._copies:
            holders, sources = self._record.holders(original), self._record.folded_from
            is_as_it_is = holders == [original] and operand.node.op_type != "MatMul"
            own = name if name and is_as_it_is else next(self._free_names)
            if own not in self._stored:
                self._graph.initializer.append(self._stored[original])
                self._stored[own] = self._graph.initializer[-1]
                self._stored[own].name = own
            if name and own != name:
                steps = [each for each in sources.get(original, ()) if each not in holders]
                info = helper.make_tensor_value_info(
                    own, self._stored[own].data_type, self._stored[own].dims
                )
                info.metadata_props.add(key=FOLDED_FROM, value=repr([name, *steps]))
                self._graph.value_info.append(info)
            self._copies[original, name] = own
        operand.node.input[operand.position] = self._copies[original, name]
