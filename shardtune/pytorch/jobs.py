"""What runs in the user's loop: the plan's job without its optimizer update.

A rank's parameter is the part that the plan has this rank update. Where the plan reads a weight in
another layout, as it does when only the optimizer is sharded, its own step moves the weight there
after the update. Here a small job of its own does that, at the start of the next step. In mixed
precision the parameter is the float32 master copy, and that job also rounds it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opgraph.build.builder import Builder
from opgraph.ir.job import Job, Stage
from passes.compile import compile_plan
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan, Rewrites


@dataclass(frozen=True)
class Jobs:
    step: Job
    """Forward and backward. Its probes are the gradients, in the boxes of the parameters."""
    refresh: tuple[Job | None, ...]
    """For each stage, what turns parameters into the weights that the step reads, if they differ.
    Its inputs and outputs both have the weights' names."""


def jobs_of(plan: Plan) -> Jobs:
    graph, updated = plan.graph, _update_layouts(plan)
    # Two weights may have the very same gradient, which then has one layout.
    gradients = {value.name: updated[name] for name, value in graph.probes.items()}
    parameters = {name: gradients[value.name] for name, value in graph.probes.items()}
    plan = replace(plan, held={**plan.held, **gradients})
    step = compile_plan(plan, "torch", update=False).job
    return Jobs(step, tuple(_refresh(plan, stage, parameters) for stage in step.stages))


def _update_layouts(plan: Plan) -> dict[str, Layout]:
    """The layout in which each trained weight's new value is computed."""
    made = {
        value.name: layout
        for node, sharding in zip(plan.graph.nodes, plan.shardings, strict=True)
        for value, layout in zip(node.outputs, sharding.outputs, strict=True)
    }
    updates = plan.graph.updates
    names = {name: plan.graph.masters.get(name, name) for name in plan.graph.probes}
    return {name: made[updates[own].name].with_pending(()) for name, own in names.items()}


def _refresh(plan: Plan, stage: Stage, parameters: Mapping[str, Layout]) -> Job | None:
    graph = plan.graph
    trained = (name for name in stage.program.graph.weights if name in parameters)
    names = [
        name for name in trained if parameters[name] != plan.held[name] or name in graph.masters
    ]
    if not names:
        return None
    b = Builder()
    inputs = {
        name: b.input(name, graph.probes[name].shape, graph.probes[name].dtype) for name in names
    }
    outputs = {
        name: x.apply("Cast", dtype=graph.values[name].dtype.name) for name, x in inputs.items()
    }
    shardings = tuple(Sharding((parameters[name],), (parameters[name],)) for name in names)
    held = {name: parameters[name] for name in names}
    held |= {y.value.name: plan.held[name] for name, y in outputs.items()}
    buckets = tuple(name for name in plan.rewrites.passes if name == "fuse-collectives")
    rewrites = Rewrites(buckets, plan.rewrites.bucket_bytes)
    moves = Plan(b.finish(outputs), plan.mesh, shardings, held, rewrites)
    return compile_plan(moves, "torch").job
