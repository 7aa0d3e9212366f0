"""What the PyTorch forms of operators allocate, beyond the values of the program.

This describes `runtime/torch_backend/`, on CPUs and on GPUs alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from opgraph.ir.dtypes import FLOAT32
from opgraph.ir.graph import Graph, Node
from opgraph.ops.collectives import ALL_GATHER, REDUCE_SCATTER
from opgraph.ops.dropout import DROPOUT
from opgraph.structure.memory_plan import Block, MemoryPlan
from strategy.cost.gpu_attention import EmittedAttention
from strategy.cost.hardware import Hardware

CUBLAS_BYTES = 64 << 20
"""The workspaces of cuBLAS."""
_WIDENED = ("ScatterAdd", "ScatterElementsAdd", "ScatterNDAdd")
"""On a GPU these add up in float32."""
_HASH_BYTES = 8
"""For each element of a dropout mask, while it is being made."""


def memory_orders(graph: Graph, on_gpu: bool) -> dict[str, tuple[int, ...]]:
    """Fused attention stores its results by position first, so joining the heads copies nothing."""
    return {
        value.name: (0, 2, 1, 3)
        for node in graph.nodes
        if _is_fused_attention(node, on_gpu)
        for value in node.outputs
        if value.rank == 4
    }


def _is_fused_attention(node: Node, on_gpu: bool) -> bool:
    if not node.op.is_attention:
        return False
    needs_our_masks = node.attrs["dropout"] and (not on_gpu or node.attrs.get("resharded"))
    return not needs_our_masks and "bias" not in node.attrs["operands"]


def scratch_blocks(graph: Graph, plan: MemoryPlan, hardware: Hardware) -> Iterator[Block]:
    """The large temporaries, each of which lives while one node runs."""
    gpus = hardware if hardware.gpu else None
    for index, node in enumerate(graph.nodes):
        if node.op.name in ("CrossEntropySums", "LogitsGrad"):
            logits = node.inputs[0]
            # The exponentials are float32. The gradient of float32 logits is written over them.
            if node.op.name == "CrossEntropySums" or logits.dtype.itemsize < FLOAT32.itemsize:
                yield Block(prod(plan.shapes[logits.name]) * FLOAT32.itemsize, index, index)
        elif node.op in (ALL_GATHER, REDUCE_SCATTER) and not gpus and hardware.hosts > 1:
            # Over Gloo, what the other ranks send arrives in a buffer of its own.
            have, want = (prod(plan.shapes[side[0].name]) for side in (node.inputs, node.outputs))
            arriving = abs(want - have) - (want if node.op is REDUCE_SCATTER else 0)
            yield Block(max(arriving, 0) * node.outputs[0].dtype.itemsize, index, index)
        elif gpus and gpus.software.is_shardtune and (size := _gpu_scratch(node, plan, gpus)):
            yield Block(size, index, index)


def _gpu_scratch(node: Node, plan: MemoryPlan, gpus: Hardware) -> int:
    if node.op.is_attention:
        inputs = tuple(replace(value, shape=plan.shapes[value.name]) for value in node.inputs)
        return EmittedAttention(gpus, replace(node, inputs=inputs)).scratch_bytes
    if node.op.name in _WIDENED and node.outputs[0].dtype.itemsize < FLOAT32.itemsize:
        terms, total = node.inputs[0], node.outputs[0]
        return (prod(plan.shapes[terms.name]) + prod(plan.shapes[total.name])) * FLOAT32.itemsize
    if node.op is DROPOUT:
        return prod(plan.shapes[node.outputs[0].name]) * _HASH_BYTES
    return 0
