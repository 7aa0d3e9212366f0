"""Reads what PyTorch's default exporter notes in a file about the module that it came from.

The graph has a signature, which lists the module's parameters and buffers. Each node has the
PyTorch call that it came from, as in `call_function[target=linear](args = (%x, %p_fc_weight))`.
Each tensor that the exporter computed ahead of time ("folded") lists the values that went into it.
"""

from __future__ import annotations

import ast
import re
from functools import cached_property
from typing import NamedTuple

import onnx

from opgraph.frontends.onnx.nesting import all_graphs, all_nodes

FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
CALL = "pkg.torch.onnx.fx_node"
_RULE = "pkg.onnxscript.rewriter.rule_name"
_SCOPES = "pkg.torch.onnx.name_scopes"
_HOLDS_NO_TENSOR = re.compile(r"(getitem|dropout|sym_\w+?)(_\d+)?")


def metadata(proto: onnx.NodeProto | onnx.GraphProto | onnx.ValueInfoProto, key: str) -> str:
    """A note that an exporter left, or the empty string."""
    return next((entry.value for entry in proto.metadata_props if entry.key == key), "")


def _names(text: str) -> list[str]:
    try:
        return [str(name) for name in ast.literal_eval(text)] if text else []
    except (ValueError, SyntaxError, TypeError):
        return []


def scope_of(node: onnx.NodeProto) -> str:
    """The module's path: from PyTorch's metadata, or from a name like `/layer.0/query/MatMul`."""
    scopes = _names(metadata(node, _SCOPES))
    return scopes[-2] if len(scopes) > 1 else ".".join(node.name.strip("/").split("/")[:-1])


class Call(NamedTuple):
    """A call of a PyTorch operator. The exporter may have made several nodes of it."""

    name: str
    operator: str
    operands: tuple[str, ...]


def call_of(node: onnx.NodeProto) -> Call | None:
    found = re.match(r"%(\w+) .*?\[target=([^\]]*)\](.*)", metadata(node, CALL), re.DOTALL)
    return Call(found[1], found[2], tuple(re.findall(r"%(\w+)", found[3]))) if found else None


def is_batch_norm(node: onnx.NodeProto) -> bool:
    """Whether the node came from a batch norm, even if that has been folded into another layer."""
    call = call_of(node)
    return call is not None and "batch_norm" in call.operator


def was_training(node: onnx.NodeProto) -> bool:
    """Whether it came from a batch norm in train mode, which the exporter writes in eval mode."""
    return is_batch_norm(node) and re.search(r", True, [^%]*$", metadata(node, CALL)) is not None


def padding_row(node: onnx.NodeProto) -> int | None:
    """For the Gather of an `nn.Embedding`, its `padding_idx`: a row that is not trained."""
    found = re.search(
        r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", metadata(node, CALL)
    )
    return int(found[1]) if found and node.op_type == "Gather" else None


def is_detach(node: onnx.NodeProto) -> bool:
    call = call_of(node)
    return node.op_type == "Identity" and call is not None and "aten.detach." in call.operator


def calls_in(graph: onnx.GraphProto) -> dict[Call, list[onnx.NodeProto]]:
    """The nodes that each call became."""
    calls: dict[Call, list[onnx.NodeProto]] = {}
    for node in all_nodes(graph.node):
        call = call_of(node)
        if call:
            calls.setdefault(call, []).append(node)
    return calls


def has_absorbed_a_layer(node: onnx.NodeProto) -> bool:
    """Whether the exporter multiplied another layer into the node's weights."""
    is_product = node.op_type in ("Conv", "ConvTranspose", "Gemm")
    return is_product and (is_batch_norm(node) or "Affine" in metadata(node, _RULE))


class Record:
    """It is empty for a file of any other exporter."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        inputs, _, outputs = metadata(graph, _SIGNATURE).partition("# outputs")
        entry = re.compile(r"^(\S+): ([A-Z_]+) target='(.*?)'", re.MULTILINE)
        self.exists = "# inputs" in inputs
        self.targets = {operand: name for operand, _, name in entry.findall(inputs)}
        """The module's name of each parameter and buffer, by the name that calls use for it."""
        self.parameters = {name for _, kind, name in entry.findall(inputs) if kind == "PARAMETER"}
        self.changed = [name for _, _, name in entry.findall(outputs)]
        """The tensors that the module's `forward` changes. The file does not change them."""
        self._stored = {tensor.name for each in all_graphs(graph) for tensor in each.initializer}
        notes = ((info.name, metadata(info, FOLDED_FROM)) for info in graph.value_info)
        self.folded_from = {name: _names(note) for name, note in notes if note and self.exists}
        folded = (self.folded_from.get(name, ()) for name in self._stored)
        self.present = self._stored.union(*folded)
        """The names of the stored tensors, and of all that went into them."""

    def holders(self, tensor: str) -> list[str]:
        """The module's parameters and buffers that a stored tensor holds, or was computed from."""
        return [n for n in (tensor, *self.folded_from.get(tensor, ())) if n in self._target_names]

    def vanished(self, call: Call) -> list[str]:
        """The operands of a call that the exporter's optimizer has removed or merged."""
        unknown = (name for name in call.operands if name not in self._known)
        return [name for name in unknown if not _HOLDS_NO_TENSOR.fullmatch(name)]

    @cached_property
    def lost(self) -> list[str]:
        """The parameters that the file has no tensor for, though the module may have used them.

        The signature also lists unused parameters, and a tied one under each of its names.
        """
        nodes = list(all_nodes(self._graph.node))
        calls = [(node, call_of(node)) for node in nodes]
        read, tied = set(), set()
        for node, call in calls:
            for name in filter(None, map(self.targets.get, call.operands if call else ())):
                read.add(name)
                tied.add(f"{scope_of(node)}.{name.rpartition('.')[2]}".removeprefix("."))
        # The optimizer turns every Constant node into an initializer.
        is_optimized = all(node.op_type != "Constant" for node in nodes)
        has_gaps = is_optimized and any(call is None or self.vanished(call) for _, call in calls)
        lost = set(self.parameters) - self.present
        absent = [name for name in self.targets.values() if name in lost]
        return [name for name in absent if name in read or (has_gaps and name not in tied)]

    @cached_property
    def _target_names(self) -> set[str]:
        return set(self.targets.values())

    @cached_property
    def _known(self) -> set[str]:
        nodes = list(all_nodes(self._graph.node))
        calls = {call.name for call in map(call_of, nodes) if call}
        values = {name for node in nodes for name in node.output}
        return {*calls, *values, *self.present, *self.targets, *(x.name for x in self._graph.input)}
