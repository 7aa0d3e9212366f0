"""The sections of MindSpore's parameter strategy file."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from opgraph.ir.dims import concrete
from opgraph.ir.graph import Phase
from opgraph.serialize import Json
from shardtune.export.targets import cuts
from strategy.layouts.layout import Layout
from strategy.plan import Plan


def layout_item(layout: Layout, shape: tuple[int, ...], devices: int) -> Json:
    """The axes that split one dimension become one, and axes of size 1 are dropped."""
    mesh = layout.mesh if prod(layout.mesh) == devices else (devices,)
    dim_axes = [cut.axes for cut in cuts(layout)]
    sizes = {axis: size for axis, size in enumerate(mesh) if size > 1} or {0: 1}
    for axes in dim_axes:
        for axis in axes[1:]:
            sizes[axes[0]] *= sizes.pop(axis)
    from_the_right = list(reversed(sizes))
    return {
        "dev_matrix": list(sizes.values()),
        "tensor_map": [from_the_right.index(axes[0]) if axes else -1 for axes in dim_axes],
        "tensor_shape": list(shape),
        "field": 0,
        "opt_weight_shard_step": 0,
        "opt_weight_shard_size": 0,
    }


def strategy_file(plan: Plan, devices: int, require: Callable[[str, Layout], object]) -> Json:
    """`require` raises for a tensor whose layout MindSpore cannot express."""
    graph, strategies = plan.graph, {}
    for node, sharding in zip(graph.nodes, plan.shardings, strict=True):
        weights = [value.name for value in node.inputs if value.name in graph.weights]
        if weights and node.origin.phase == Phase.FORWARD:
            for value, layout in zip(node.inputs, sharding.inputs, strict=True):
                require(value.name, layout)
            splits = [list(layout.splits) for layout in sharding.inputs]
            strategies[f"{node.op.name}_{weights[0]}"] = {"stage": 0, "parallel_strategy": splits}
    return {
        "current_stage": 0,
        "parallel_strategy_item": strategies,
        "parallel_layout_item": {
            name: layout_item(plan.held[name], concrete(weight.value.shape, {}), devices)
            for name, weight in graph.weights.items()
        },
    }
