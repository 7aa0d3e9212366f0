"""What the PyTorch forms of operators allocate, beyond the values of the program.

This describes `runtime/torch_backend/`, on CPUs and on GPUs alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from opgraph.ir.dtypes import FLOAT32
from opgraph.ir.graph import Graph, Node
from opgraph.ops.collectives import ALL_GATHER, REDUCE_SCATTER
from opgraph.structure.memory_plan import Block, MemoryPlan

CUBLAS_BYTES = 64 << 20
"""The workspaces of cuBLAS."""


def memory_orders(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Fused attention stores its results by position first, so joining the heads copies nothing."""
    return {
        value.name: (0, 2, 1, 3)
        for node in filter(_is_fused_attention, graph.nodes)
        for value in node.outputs
        if value.rank == 4
    }


def _is_fused_attention(node: Node) -> bool:
    if not node.op.is_attention:
        return False
    return not node.attrs["dropout"] and "bias" not in node.attrs["operands"]


def scratch_blocks(graph: Graph, plan: MemoryPlan, on_gpu: bool) -> Iterator[Block]:
    """The large temporaries, each of which lives while one node runs."""
    for index, node in enumerate(graph.nodes):
        if node.op.name in ("CrossEntropySums", "LogitsGrad"):
            logits = node.inputs[0]
            # The exponentials are float32. The gradient of float32 logits is written over them.
            if node.op.name == "CrossEntropySums" or logits.dtype.itemsize < FLOAT32.itemsize:
                yield Block(prod(plan.shapes[logits.name]) * FLOAT32.itemsize, index, index)
        elif node.op in (ALL_GATHER, REDUCE_SCATTER) and not on_gpu:
            # Over Gloo, what the other ranks send arrives in a buffer of its own.
            have, want = (prod(plan.shapes[side[0].name]) for side in (node.inputs, node.outputs))
            arriving = abs(want - have) - (want if node.op is REDUCE_SCATTER else 0)
            yield Block(max(arriving, 0) * node.outputs[0].dtype.itemsize, index, index)
