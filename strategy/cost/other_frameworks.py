"""Rewrites a program to hold memory as another framework does, for the switches of `Software`.

The result is only for predicting memory. With every switch off, it is the program itself.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opgraph.ir.graph import Graph, Node, Origin, Phase, Section, Value
from opgraph.ops.collectives import ALL_GATHER
from opgraph.ops.cross_entropy import LOGITS_GRAD
from opgraph.ops.elementwise import CAST
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.record import Operator
from opgraph.ops.views import RESHAPE
from opgraph.training.recompute import Recomputation, with_recomputation
from strategy.cost.gpu_kernels import is_streaming
from strategy.cost.hardware import Software

_FRAMEWORK = Operator("Framework", lambda *inputs: ())
"""Stands for the other framework's own work, which allocates or reads some values."""
_MORE_BYTES_PER_LOGIT = 6
_AFTER_MICRO_BATCHES = (Section.LAST_BACKWARD, Section.FINISH)


def as_run_by(software: Software, graph: Graph) -> Graph:
    if software.fused_kernels:
        graph = _recomputing_cheap_activations(graph)
    if software.keeps_gathered_activations:
        graph = _gathering_activations_once(graph)
    if software.plain_modules:
        graph = _with_autograds_gradients(_with_log_probabilities(graph))
    if software.static_buffers:
        graph = _with_static_buffers(graph)
    return graph


def _behind_views(graph: Graph, value: Value) -> tuple[Value, Node | None]:
    while (maker := graph.producers.get(value.name)) and maker.op.view and maker.inputs:
        value = maker.inputs[0]
    return value, maker


def _gradient_makers(graph: Graph) -> list[Node]:
    """For each weight's gradient, its sum over micro-batches or else the node that computes it."""
    found = []
    for gradient in graph.gradients.values():
        maker = first = _behind_views(graph, gradient)[1]
        while first and first.inputs and first.origin.section in _AFTER_MICRO_BATCHES:
            first = graph.producers.get(first.inputs[0].name)
        found.append(first if first and first.op is ACCUMULATE else maker)
    return [node for node in found if node]


def _with_static_buffers(graph: Graph) -> Graph:
    """The gradients and the rounded copies of the trained weights are allocated once."""
    readers = (node for name in graph.gradients for node in graph.consumers[name])
    copies = (node for node in readers if node.op is CAST and not node.origin.section.is_repeated)
    static = {*_gradient_makers(graph), *copies}
    nodes = (
        replace(node, origin=replace(node.origin, once=True)) if node in static else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _with_autograds_gradients(graph: Graph) -> Graph:
    """The 16-bit gradients stay until the backward pass ends."""
    terms: dict[Origin, list[Value]] = defaultdict(list)
    for maker in _gradient_makers(graph):
        if maker.op in (CAST, ACCUMULATE):
            term, source = _behind_views(graph, maker.inputs[0])
            if source:
                # In the update's phase, a folded layer's readers run after all of its copies.
                terms[replace(source.origin, phase=Phase.UPDATE)].append(term)
    reads = (
        Node(f"{each[0].name}/read", _FRAMEWORK, tuple(each), (), {}, origin)
        for origin, each in terms.items()
    )
    nodes = sorted((*graph.nodes, *reads), key=lambda node: node.origin.when)
    return replace(graph, nodes=tuple(nodes))


def _with_log_probabilities(graph: Graph) -> Graph:
    """The loss's gradient holds three float32 tensors in place of the logits: the
    log-probabilities, their gradient and that of the logits. Ours has one beside the logits."""
    nodes = []
    for node in graph.nodes:
        if node.op is not LOGITS_GRAD:
            nodes.append(node)
            continue
        shape = (*node.outputs[0].shape, _MORE_BYTES_PER_LOGIT)
        more = (Value(f"{node.name}/more", np.dtype("uint8"), shape),)
        nodes.append(Node(f"{node.name}/allocate", _FRAMEWORK, (), more, {}, node.origin))
        nodes += [node, Node(f"{node.name}/read", _FRAMEWORK, more, (), {}, node.origin)]
    return replace(graph, nodes=tuple(nodes))


def _gathering_activations_once(graph: Graph) -> Graph:
    """The backward pass reads the forward pass's gathered copy, and does not gather its own."""
    gathered: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if node.op is ALL_GATHER and node.outputs[0].name not in graph.of_weights:
            shard, result = _behind_views(graph, node.inputs[0])[0], node.outputs[0]
            if node.origin.phase == Phase.FORWARD:
                gathered[shard] = result
            elif shard in gathered and gathered[shard].size == result.size:
                attrs = {"shape": result.shape}
                node = replace(node, op=RESHAPE, inputs=(gathered[shard],), attrs=attrs)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _recomputing_cheap_activations(graph: Graph) -> Graph:
    """A fused backward kernel works an elementwise result out again if its operands are saved too,
    as it does with the SiLU in a gated layer."""

    def is_saved(value: Value) -> bool:
        return any(node.origin.phase == Phase.BACKWARD for node in graph.consumers[value.name])

    cheap = [
        node
        for node in graph.nodes
        if node.origin.phase == Phase.FORWARD
        and node.inputs
        and is_streaming(node)
        and node.op is not ACCUMULATE
        and all(map(is_saved, node.inputs + node.outputs))
        and all(map(is_streaming, graph.consumers[node.outputs[0].name]))
    ]
    names = frozenset(value.name for node in cheap for value in node.outputs)
    return with_recomputation(graph, Recomputation(values=names))
