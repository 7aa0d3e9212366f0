"""Recovers what the source framework calls a weight, from what its exporter left in the graph."""

from __future__ import annotations

import re
from typing import NamedTuple

from opgraph.ir.graph import Graph, Node, Phase

_MADE_UP = re.compile(r"(val_|onnx::\w+_|_v_)?\d+|.*\.weight_bias")
"""PyTorch's names for the tensors that it computes while exporting."""


class Parameter(NamedTuple):
    name: str
    transposed: bool | None
    """The graph's weight is the transpose of the framework's matrix. None if the exporter reshaped
    or sliced the parameter, so that their axes cannot be matched."""
    evidence: str
    """`exporter`, `name`, `bias` or `module`."""


def _readers(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.consumers[name] if node.origin.phase == Phase.FORWARD]


def _module_of_bias(graph: Graph, node: Node) -> str | None:
    """A bias with several readers has been merged with its equals, and names only one of them."""
    while len(readers := _readers(graph, node.outputs[0].name)) == 1:
        node = readers[0]
        if not node.op.view:
            for name in (value.name for value in node.inputs if value.name in graph.weights):
                if name.endswith(".bias") and len(_readers(graph, name)) == 1:
                    return name.removesuffix(".bias")
            break
    return None


def parameter_of(graph: Graph, weight: str) -> Parameter | None:
    """An exporter folds a Linear's transpose into its weight, which thereby loses its name."""
    role = graph.roles.get(weight)
    if role and role.parameter:
        if role.form == "computed":
            return None
        transposed = None if role.form == "rearranged" else role.form == "transposed"
        return Parameter(role.parameter, transposed, "exporter")
    if not _MADE_UP.fullmatch(weight):
        return Parameter(weight, False, "name")
    value, readers = graph.weights[weight].value, _readers(graph, weight)
    if value.rank != 2 or len({node.origin.scope for node in readers}) != 1:
        return None
    node = readers[0]
    if node.op.name != "MatMul" or node.inputs[1] != value or node.attrs["transpose_b"]:
        return None
    if module := _module_of_bias(graph, node):
        found = Parameter(f"{module}.weight", True, "bias")
    elif node.origin.scope:
        # In node names a Sequential is repeated in its children: /net/net.0/MatMul.
        module = re.sub(r"(?<![^.])([^.]+)\.\1(?=\.\d)", r"\1", node.origin.scope)
        found = Parameter(f"{module}.weight", True, "module")
    else:
        return None
    return found
