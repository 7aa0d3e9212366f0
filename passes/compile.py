"""Turns a plan into a job: lowering, then the passes on the lowered program, in their order."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from opgraph.ir.graph import Graph, Phase, Section
from opgraph.ir.job import Job, Stage
from opgraph.ir.program import Program
from opgraph.ops.collectives import STAGE_RECEIVE, STAGE_SEND
from opgraph.ops.user import missing_plugin
from passes.graph.expand import expand_updates
from passes.lower import lower
from passes.manager import Pass, PassResult, Situation, checked, run_passes
from passes.program.cast_weights import cast_weights
from passes.program.channels_last import channels_last
from passes.program.chunk_loss import chunk_loss, has_large_logits
from passes.program.concat_matmul import concat_matmul
from passes.program.fuse_collectives import fuse_collectives
from passes.program.fuse_kernels import fuse_kernels
from passes.program.overlap import overlap
from passes.program.route_experts import route_experts
from passes.program.select_formats import select_formats
from passes.program.user_pass import ADDED_PASSES, user_pass
from passes.stages.split_stages import split_stages
from passes.variants import GRAPH_PASSES
from strategy.plan import Plan


def _infers_convolutions_in_numpy(situation: Situation) -> bool:
    is_numpy = situation.backend == "numpy" and not situation.hardware.gpu
    return is_numpy and not situation.is_training and situation.has("Conv")


PROGRAM_PASSES = (
    Pass(
        "chunk-loss",
        chunk_loss,
        ("mesh",),
        optional=True,
        applies=lambda situation: situation.has("CrossEntropySums"),
        may_gain=has_large_logits,
    ),
    Pass("cast-weights", cast_weights),
    Pass("concat-matmul", concat_matmul, optional=True),
    Pass("select-formats", select_formats, ("mesh", "device_profile"), backend="numpy"),
    Pass(
        "channels-last",
        channels_last,
        ("mesh",),
        optional=True,
        backend="numpy",
        may_gain=_infers_convolutions_in_numpy,
    ),
    Pass("fuse-collectives", fuse_collectives, ("mesh", "bucket_bytes"), optional=True),
    Pass("route-experts", route_experts, ("mesh", "imbalance", "has_arena", "devices_per_host")),
    Pass("fuse-kernels", fuse_kernels, backend="numpy"),
    Pass("expand-updates", expand_updates, backend="torch"),
    Pass(
        "overlap",
        overlap,
        ("mesh", "overlap_bytes", "overlaps_experts"),
        optional=True,
        may_gain=lambda situation: situation.hardware.gains_from_overlap,
    ),
)
"""In order, after users' passes. A parameter is `mesh`, `has_arena` or a field of `Rewrites`."""

_SHARD_OPTIMIZER = Pass(
    "shard-optimizer",
    lambda graph: graph,  # It rewrites nothing, but lets the solver split the update.
    optional=True,
    applies=lambda situation: situation.is_training,
    shows_in=Plan.shards_optimizer,
)
OPTIONAL = {
    each.name: each for each in (*GRAPH_PASSES, *PROGRAM_PASSES, _SHARD_OPTIMIZER) if each.optional
}


def optional_passes() -> tuple[str, ...]:
    return (*OPTIONAL, *ADDED_PASSES)


def pass_switches(
    situation: Situation, always: Collection[str], never: Collection[str]
) -> dict[str, bool | None]:
    """Whether each optional pass is on, is off, or is left to the search (None)."""
    switches: dict[str, bool | None] = dict.fromkeys(optional_passes())
    switches |= dict.fromkeys(never, False) | dict.fromkeys(always, True)
    for name, each in OPTIONAL.items():
        if not each.applies(situation) or (name not in always and not each.may_gain(situation)):
            switches[name] = False
        elif not each.is_searched:
            switches[name] = name not in never
    return switches


@dataclass(frozen=True)
class Compiled:
    """The job of a plan, and what the passes did on the way to it."""

    job: Job
    history: list[PassResult]
    """Each stage's graph after lowering, and after each pass."""
    passes: tuple[str, ...]
    """The optional passes that changed the graph."""

    @property
    def program(self) -> Program:
        return self.job.program


def _passes_of(plan: Plan) -> list[Pass]:
    chosen = plan.rewrites.passes
    added = [name for name in chosen if name not in OPTIONAL]
    for name in added:
        if name not in ADDED_PASSES:
            raise missing_plugin("pass", name)
    return [
        *(Pass(name, partial(user_pass, name)) for name in added),
        *(each for each in PROGRAM_PASSES if not each.optional or each.name in chosen),
    ]


def compile_plan(plan: Plan, backend: str | None = None) -> Compiled:
    """`backend` is by default the plan's."""
    backend = backend or plan.rewrites.backend
    program = lower(plan)
    context = {"mesh": plan.mesh, "has_arena": backend == "numpy", **vars(plan.rewrites)}
    history: list[PassResult] = []

    def optimized(part: Program) -> Program:
        graph = checked("lower", _with_update_last(_keeping_sends(part.graph)))
        wanted = [each for each in _passes_of(plan) if each.backend in (None, backend)]
        history.extend([PassResult("lower", graph, True), *run_passes(graph, wanted, context)])
        last = history[-1].graph
        nodes = tuple(sorted(last.nodes, key=lambda node: node.origin.when))
        outputs = {name: last.outputs[name] for name in part.outputs}
        return replace(part, graph=replace(last, nodes=nodes, outputs=outputs))

    parts = list(map(optimized, split_stages(program, plan.rewrites.stages)))
    stages = map(Stage, parts, plan.rewrites.actions)
    changed = {result.name for result in history if result.changed} | _changed_before(plan)
    passes = tuple(name for name in optional_passes() if name in changed)
    return Compiled(Job(tuple(stages), backend), history, passes)


def _keeping_sends(graph: Graph) -> Graph:
    """While passes run, sends to other stages count as outputs, so that none is dead code."""
    sent = {node.name: node.outputs[0] for node in graph.nodes if node.op is STAGE_SEND}
    return replace(graph, outputs={**graph.outputs, **sent}) if sent else graph


def _with_update_last(graph: Graph) -> Graph:
    """The nodes that only the optimizer needs go into a section of their own."""
    others = (n for n in graph.nodes if n.origin.phase != Phase.UPDATE or n.op is STAGE_RECEIVE)
    wanted = [*graph.outputs.values(), *graph.gradients.values()]
    before = graph.needed_for(wanted + [value for node in others for value in node.outputs])
    kept = set(before)
    update = (
        replace(node, origin=replace(node.origin, section=Section.UPDATE))
        for node in graph.nodes
        if node not in kept
    )
    return replace(graph, nodes=(*before, *update))


def _changed_before(plan: Plan) -> set[str]:
    """The optional passes whose work is part of the plan itself."""
    return {
        each.name
        for each in (*GRAPH_PASSES, _SHARD_OPTIMIZER)
        if (each.shows_in(plan) if each.shows_in else each.name in plan.rewrites.passes)
    }
