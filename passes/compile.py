"""Turns a plan into a job: lowering, then the passes on the lowered program, in their order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from opgraph.ir.job import Job
from opgraph.ir.program import Program
from opgraph.ops.attention import ATTENTION
from opgraph.ops.user import missing_plugin
from passes.lower import in_sections, lower
from passes.manager import Pass, PassResult, When, checked, run_passes
from passes.program.concat_matmul import concat_matmul
from passes.program.drop_update import drop_update
from passes.program.fuse_collectives import fuse_collectives
from passes.program.fuse_kernels import fuse_kernels
from passes.program.select_formats import select_formats
from passes.program.user_pass import ADDED_PASSES, user_pass
from passes.schedules import schedule
from passes.variants import GRAPH_PASSES, expanded, prepare  # noqa: F401
from strategy.plan import Plan

_LOWERED = When.AFTER_LOWERING
PROGRAM_PASSES = (
    Pass("concat-matmul", _LOWERED, concat_matmul, optional=True),
    Pass("select-formats", _LOWERED, select_formats, ("mesh", "device_profile"), numpy_only=True),
    Pass("fuse-collectives", _LOWERED, fuse_collectives, ("mesh", "bucket_bytes"), optional=True),
    Pass("fuse-kernels", _LOWERED, fuse_kernels, numpy_only=True),
)
"""In order, after users' passes. A parameter is `mesh` or a field of `Rewrites`."""

OPTIONAL = (
    *(each.name for each in (*GRAPH_PASSES, *PROGRAM_PASSES) if each.optional),
    "shard-optimizer",  # It rewrites nothing, but lets the solver split the update.
)


def optional_passes() -> tuple[str, ...]:
    return (*OPTIONAL, *ADDED_PASSES)


@dataclass(frozen=True)
class Compiled:
    job: Job
    history: list[PassResult]
    """The program's graph after lowering, and after each pass."""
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
        *(Pass(name, _LOWERED, partial(user_pass, name)) for name in added),
        *(each for each in PROGRAM_PASSES if not each.optional or each.name in chosen),
    ]


def compile_plan(plan: Plan, backend: str = "numpy", *, update: bool = True) -> Compiled:
    """`backend` is `numpy` or `torch`. Without `update`, a training job ends at the gradients."""
    program = lower(plan) if update else drop_update(lower(plan), plan.graph)
    history = [PassResult("lower", checked("lower", program.graph), True)]
    context = {"mesh": plan.mesh, **vars(plan.rewrites)}
    wanted = [each for each in _passes_of(plan) if backend == "numpy" or not each.numpy_only]
    history += run_passes(program.graph, wanted, context)
    changed = {result.name for result in history if result.changed}
    if any(node.origin.composite for node in plan.graph.nodes):
        changed.add("expand")
    if "fuse-attention" in plan.rewrites.passes and any(
        n.op is ATTENTION for n in plan.graph.nodes
    ):
        changed.add("fuse-attention")
    if plan.shards_optimizer():
        changed.add("shard-optimizer")
    passes = tuple(name for name in optional_passes() if name in changed)
    program = replace(program, graph=in_sections(history[-1].graph))
    return Compiled(Job(program, schedule(plan.rewrites)), history, passes)
