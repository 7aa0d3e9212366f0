"""Cuts a training plan down to its loss, to evaluate weights in the layouts in which they train."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from opgraph.build.rewrite import without_dead_code
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.sources import Seeded
from opgraph.ops.attention import ATTENTION
from opgraph.ops.dropout import DROPOUT
from opgraph.ops.reductions import REDUCE_MEAN
from opgraph.ops.views import RESHAPE
from opgraph.training.step import LOSS
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan

_SEEDS = ("row_seeds", "column_seeds")
_AVERAGING = ("Add", "Mul", "Div", "Cast", "Reshape")
"""What lies between a batch's statistic and the new running statistic."""


def forward_only(plan: Plan, *, is_training: bool) -> Plan:
    """The plan changes no weight. Unless `is_training`, it is in PyTorch's eval mode: dropout
    keeps every element, and batch normalisation uses its running statistics."""
    pairs = list(zip(plan.graph.nodes, plan.shardings, strict=True))
    if not is_training:
        running = _running_statistics(plan.graph)
        pairs = [
            _reading(plan, running[node], node, each) if node in running else _kept(node, each)
            for node, each in pairs
        ]
    shardings = dict(pairs)
    loss = {LOSS: plan.graph.outputs[LOSS]}
    step = plan.graph
    weights = {
        name: replace(weight, own_dtype=step.at_rest(step.masters.get(name, name)).dtype)
        for name, weight in step.weights.items()
    }
    graph = replace(step, weights=weights, nodes=tuple(shardings), outputs=loss)
    graph = without_dead_code(replace(graph, updates={}, gradients={}))
    # Weights are constants now, and these passes would keep a copy of them.
    passes = tuple(n for n in plan.rewrites.passes if n not in ("concat-matmul", "channels-last"))
    return replace(
        plan,
        graph=graph,
        shardings=tuple(shardings[node] for node in graph.nodes),
        rewrites=replace(plan.rewrites, passes=passes),
        resting=plan.parameters,
    )


def _kept(node: Node, sharding: Sharding) -> tuple[Node, Sharding]:
    """The node without its dropout."""
    if node.op is DROPOUT:
        return replace(node, attrs={**node.attrs, "ratio": 0.0}), sharding
    if node.op is not ATTENTION or not node.attrs["dropout"]:
        return node, sharding
    names = ("q", "k", "v", *node.attrs["operands"])
    inputs, layouts, operands = zip(
        *(x for x in zip(node.inputs, sharding.inputs, names, strict=True) if x[2] not in _SEEDS),
        strict=True,
    )
    attrs = {**node.attrs, "dropout": 0.0, "operands": operands[3:]}
    return replace(node, inputs=inputs, attrs=attrs), replace(sharding, inputs=layouts)


def _running_statistics(step: Graph) -> dict[Node, Value]:
    """Each mean over the batch of which the model stores a running average, and that average."""
    found = {}
    for name, new in step.updates.items():
        weight = step.weights[name]
        if step.is_state(new.name) or isinstance(weight.source, Seeded):
            continue
        waiting = deque([new])
        while waiting:
            node = step.producers.get((value := waiting.popleft()).name)
            if node and node.op.name in _AVERAGING:
                waiting += node.inputs
            elif node and node.op is REDUCE_MEAN:
                if (value.size, value.dtype) == (weight.value.size, weight.value.dtype):
                    found[node] = weight.value
                break
    return found


def _reading(plan: Plan, average: Value, node: Node, sharding: Sharding) -> tuple[Node, Sharding]:
    """A node that gives the running average in place of the mean `node`."""
    have, want = (
        Layout.replicated(plan.mesh, each.factors)
        for each in (plan.held[average.name], sharding.outputs[0])
    )
    attrs = {"shape": node.outputs[0].shape}
    return replace(node, op=RESHAPE, inputs=(average,), attrs=attrs), Sharding((have,), (want,))
