"""The order of the passes: those before the solver, and those that turn its plan into a program."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from opgraph.ir.graph import Graph
from opgraph.ir.program import Program
from opgraph.ops.user import missing_plugin
from opgraph.training.step import Training, training_step
from passes.graph.clean_up import clean_up
from passes.graph.expand import expand_for_sharding
from passes.lower import lower
from passes.manager import Pass, PassResult, checked, run_passes
from passes.program.concat_matmul import concat_matmul
from passes.program.fuse_collectives import fuse_collectives
from passes.program.fuse_kernels import fuse_kernels
from passes.program.select_formats import select_formats
from passes.program.split_scatter_inputs import split_scatter_inputs
from passes.program.user_pass import ADDED_PASSES, user_pass
from strategy.plan import Plan

OPTIONAL = ("expand", "concat-matmul", "fuse-collectives", "shard-optimizer")


def optional_passes() -> tuple[str, ...]:
    return (*OPTIONAL, *ADDED_PASSES)


def prepare(model: Graph, training: Training | None) -> list[PassResult]:
    """From an imported model to the graph of one step."""
    passes: list[tuple[str, Pass]] = [("clean-up", clean_up)]
    if training:
        passes += [("autodiff", partial(training_step, training=training)), ("clean-up", clean_up)]
    return [PassResult("import", checked("import", model), True), *run_passes(model, passes)]


def expanded(step: Graph, keep: Collection[str] = ()) -> Graph:
    """The graph after the `expand` pass, but for the nodes named in `keep`."""
    graph = expand_for_sharding(step, keep=keep)
    return step if graph is step else checked("expand", clean_up(graph))


@dataclass(frozen=True)
class Compiled:
    program: Program
    stages: list[PassResult]
    passes: tuple[str, ...]
    """The optional passes that changed the graph."""


def _after_lowering(plan: Plan) -> list[tuple[str, Pass]]:
    mesh, profile, bucket = plan.mesh, plan.rewrites.device_profile, plan.rewrites.bucket_bytes
    added = [name for name in plan.rewrites.passes if name not in OPTIONAL]
    for name in added:
        if name not in ADDED_PASSES:
            raise missing_plugin("pass", name)
    passes: list[tuple[str, Pass]] = [
        *((name, partial(user_pass, name)) for name in added),
        ("concat-matmul", concat_matmul),
        ("select-formats", partial(select_formats, mesh=mesh, profile=profile)),
        ("fuse-collectives", partial(fuse_collectives, mesh=mesh, bucket_bytes=bucket)),
        ("split-scatter-inputs", partial(split_scatter_inputs, mesh=mesh)),
        ("fuse-kernels", fuse_kernels),
    ]
    return [each for each in passes if each[0] not in OPTIONAL or each[0] in plan.rewrites.passes]


def compile_plan(plan: Plan) -> Compiled:
    program = lower(plan)
    stages = [PassResult("lower", checked("lower", program.graph), True)]
    stages += run_passes(program.graph, _after_lowering(plan))
    changed = {stage.name for stage in stages if stage.changed}
    if any(node.origin.composite for node in plan.graph.nodes):
        changed.add("expand")
    if plan.shards_optimizer():
        changed.add("shard-optimizer")
    passes = tuple(name for name in optional_passes() if name in changed)
    return Compiled(replace(program, graph=stages[-1].graph), stages, passes)
