"""Opens composite and fused nodes."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.build.builder import Builder
from opgraph.build.rewrite import as_tuple, without_dead_code
from opgraph.errors import ModelError
from opgraph.ir.dtypes import widened
from opgraph.ir.graph import Graph, Node
from opgraph.ir.tensor import Tensor
from opgraph.ops.fused import FUSED


def expand(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
    """Build a composite's expansion on `inputs`, and return what stands for its outputs.

    None means that the node is no composite, or that its expander declines. A composite of
    bfloat16 operands computes in float32, as a kernel does.
    """
    if node.op.expansion is None:
        return None
    result = node.op.expansion(*(x.cast(widened(x.dtype)) for x in inputs), **node.attrs)
    if result is None:
        return None
    items = as_tuple(result)
    chosen = node.op.expansion_items or range(len(items))
    return tuple(items[i].cast(v.dtype) for i, v in zip(chosen, node.outputs, strict=False))


def has_body(node: Node) -> bool:
    """Whether the node runs as other nodes, having no kernel of its own."""
    return node.op is FUSED or (node.op.expansion is not None and node.op.kernel is None)


def body_of(node: Node) -> Graph:
    """What a node computes, as a graph from its inputs to its outputs, both in order."""
    if node.op is FUSED:
        return node.attrs["body"]
    builder = Builder()
    inputs = [builder.input(f"in{i}", v.shape, v.dtype) for i, v in enumerate(node.inputs)]
    outputs = expand(node, inputs)
    if outputs is None:
        raise ModelError(f"{node.op.name} '{node.name}' has no kernel, and its expander declines.")
    return without_dead_code(builder.finish({f"out{i}": each for i, each in enumerate(outputs)}))
