"""How a training loop in PyTorch holds memory differently from the numpy devices.

The memory plan gives each value's life in the job. On a GPU, the job's backward pass runs inside a
loop with an optimizer of its own, and its kernels are PyTorch's.
"""

from __future__ import annotations

from math import prod

from opgraph.ir.graph import Graph, Node, Phase, Section, Value
from opgraph.ops.collectives import ALL_GATHER
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.structure.memory_plan import Block, MemoryPlan
from strategy.cost.gpu_kernels import is_streaming
from strategy.cost.hardware import Software

_LOSS_COPIES = {False: 10, True: 4}
"""Bytes for each logit that the loss's gradient holds beside the logits, by whether kernels are
fused. Plain PyTorch has three float32 tensors in their place: the log-probabilities, the gradient
of these, and that of the logits. Fused losses have one."""
LIBRARY_BYTES = 64 << 20
"""The workspaces of cuBLAS."""


def as_pytorch_holds(graph: Graph, plan: MemoryPlan, software: Software) -> list[Block]:
    """Change the plan's blocks. Returns further ones, which kernels use while they run."""
    _keep_gradients(graph, plan, software)
    _update_in_place(graph, plan)
    _share_attention_results(graph, plan)
    if software.fused_kernels:
        _drop_cheap_activations(graph, plan)
    if software.keeps_gathered_activations:
        _keep_gathered_activations(graph, plan)
    scratch = []
    for index, node in enumerate(graph.nodes):
        if node.op.name == "LogitsGrad":
            logits = prod(plan.shapes[node.outputs[0].name])
            scratch.append(Block(logits * _LOSS_COPIES[software.fused_kernels], index, index))
    return scratch


def _behind_views(graph: Graph, value: Value) -> tuple[Value, Node | None]:
    while (maker := graph.producers.get(value.name)) and maker.op.view and maker.inputs:
        value = maker.inputs[0]
    return value, maker


def _accumulator(graph: Graph, gradient: Value) -> Node | None:
    """The sum over micro-batches from which a weight's gradient comes, if there is one."""
    maker = graph.producers.get(gradient.name)
    while maker and maker.inputs and maker.origin.section and not maker.origin.section.is_repeated:
        maker = graph.producers.get(maker.inputs[0].name)
    return maker if maker and maker.op is ACCUMULATE else None


def _keep_gradients(graph: Graph, plan: MemoryPlan, software: Software) -> None:
    """Each weight has a float32 gradient at all times. Autograd also keeps the 16-bit gradients
    until the backward pass ends, whereas fused products add them to the float32 ones at once."""
    ends = {
        node.origin.when: index
        for index, node in enumerate(graph.nodes)
        if node.origin.section != Section.LAST_BACKWARD  # Not every micro-batch gets there.
    }
    for gradient in graph.probes.values():
        total, maker = _behind_views(graph, gradient)
        if accumulator := _accumulator(graph, gradient):
            total, maker = accumulator.outputs[0], accumulator
        if maker is None or not (block := plan.own.get(total.name)):
            continue
        block.first = -1
        if maker.op.name in ("Cast", "Accumulate") and not software.fused_kernels:
            term, source = _behind_views(graph, maker.inputs[0])
            if source and (held := plan.own.get(term.name)) and held is not block:
                held.last = max(held.last, ends[source.origin.when])


def _update_in_place(graph: Graph, plan: MemoryPlan) -> None:
    """An optimizer's kernel writes over the weight and its state."""
    for value in graph.updates.values():
        block = plan.own.get(_behind_views(graph, value)[0].name)
        if block and block.first >= 0 and graph.nodes[block.first].origin.phase == Phase.UPDATE:
            block.nbytes = 0


def _share_attention_results(graph: Graph, plan: MemoryPlan) -> None:
    """Fused attention stores its result by position first, so joining the heads copies nothing."""
    for node in graph.nodes:
        if node.op.name == "Reshape" and (copy := plan.own.get(node.outputs[0].name)):
            result, maker = _behind_views(graph, node.inputs[0])
            if maker and maker.op.name == "Attention" and plan.own[result.name] is not copy:
                plan.own[result.name].last = max(plan.own[result.name].last, copy.last)
                copy.nbytes = 0


def _keep_gathered_activations(graph: Graph, plan: MemoryPlan) -> None:
    """The forward pass's copy stands in for the one that the backward pass gathers."""
    forward: dict[Value, Block] = {}
    for node in graph.nodes:
        if node.op is not ALL_GATHER or not (block := plan.own.get(node.outputs[0].name)):
            continue
        shard, maker = _behind_views(graph, node.inputs[0])
        if maker is None or maker.op.name in ("Cast", "Pack"):  # These gather weights.
            continue
        if node.origin.phase == Phase.FORWARD:
            forward[shard] = block
        elif kept := forward.get(shard):
            kept.last, block.nbytes = max(kept.last, block.last), 0


def _drop_cheap_activations(graph: Graph, plan: MemoryPlan) -> None:
    """A fused backward kernel works an elementwise result out again if its operands are saved too,
    as it does with the SiLU in a gated layer."""
    for index, node in enumerate(graph.nodes):
        if node.origin.phase != Phase.FORWARD or not node.inputs or len(node.outputs) > 1:
            continue
        if not (block := plan.own.get(node.outputs[0].name)) or block.first != index:
            continue
        sources = [plan.own.get(value.name) for value in node.inputs]
        if (
            is_streaming(node)
            and graph.nodes[min(block.last, len(graph.nodes) - 1)].origin.phase == Phase.BACKWARD
            and all(each and (each.argument or each.last >= block.last) for each in sources)
            and all(map(is_streaming, graph.consumers[node.outputs[0].name]))
        ):
            block.last = index + 1
