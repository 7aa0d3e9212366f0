"""A plan's job as one rank of the user's own loop runs it: without the optimizer's update.

A rank's parameter is the part that the plan has this rank update. Where the plan reads a weight in
another layout, as it does when only the optimizer is sharded, its own step moves the weight there
after the update. Here a small job of its own does that, at the start of the next step. In mixed
precision the parameter is the float32 master copy, and that job also rounds it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache

import torch

from opgraph.build.builder import Builder
from opgraph.ir.box import Box
from opgraph.ir.job import Job, Stage
from opgraph.ir.program import Program
from passes.compile import compile_plan
from passes.stages.pause import paused
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.runner import Runner, StepResults, Tensors
from runtime.torch_backend.tensors import torch_dtype
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.world import World
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import Sharding
from strategy.plan import Plan, Rewrites

Sizes = Mapping[str, int]


class RankJob:
    """A rank that the plan leaves idle has nothing to run, and gets no results."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        device: torch.device,
        compile: bool,
        late: Collection[str] = (),
    ) -> None:
        """If it can, the job pauses before it reads the inputs named in `late`."""
        self.graph = plan.graph
        """The whole step, with global shapes."""
        self._world, self._device = world, device
        self.job, self._refresh = _jobs_of(plan)
        halves = paused(self.job, late) if late else None
        self.pauses = halves is not None
        self._runners: list[Runner] = []
        self._refresher = None
        stage, width = world.rank // self.job.program.devices, self.job.program.devices
        if world.rank < self.job.devices:
            jobs = halves or [self.job]
            self._runners = [Runner(job, world.rank, device, compile=compile) for job in jobs]
            if refresh := self._refresh[stage]:
                self._refresher = Runner(refresh, world.rank, device, first=stage * width)
        self.weights = {
            name: self._placement(lambda p, n: p.probes.get(n) or p.arguments.get(n), name, {})
            for name in self.job.program.graph.weights
        }
        """Where the job takes each weight, and gives its gradient or its new value."""
        self._at = lru_cache(64)(self._inputs_and_outputs)

    def connect(self) -> None:
        """Make the process groups. All ranks call this at the same point."""
        create_groups(self.job, self._device)
        for stage, refresh in enumerate(self._refresh):
            if refresh:
                create_groups(refresh, self._device, first=stage * refresh.devices)

    def dtype(self, name: str) -> torch.dtype:
        """In which the job takes an input or a weight, or gives an output."""
        graph = self.graph
        value = graph.probes.get(name) or graph.outputs.get(name) or graph.values[name]
        return torch_dtype(value.dtype)

    def inputs(self, sizes: Sizes) -> dict[str, Placement]:
        """Where the job takes each input that it reads."""
        return self._at(tuple(sizes.items()))[0]

    def outputs(self, sizes: Sizes) -> dict[str, Placement]:
        return self._at(tuple(sizes.items()))[1]

    def run(self, arguments: Tensors, sizes: Sizes) -> StepResults:
        """Take a step on this rank's parts, or its first half if the job pauses. The outputs then
        hold what `resume` needs, too. It empties `arguments`."""
        if not self._runners:
            return StepResults({}, {}, {}, None)
        if self._refresher:
            moved = {name: arguments.pop(name) for name in self._refresher.program.outputs}
            arguments |= self._refresher.step(moved, {}).outputs
        return self._runners[0].step(arguments, sizes, probe=True)

    def resume(self, arguments: Tensors, sizes: Sizes) -> StepResults:
        """The second half of a step, given the first half's outputs and the late inputs."""
        if not self._runners:
            return StepResults({}, {}, {}, None)
        return self._runners[1].step(arguments, sizes, probe=True)

    def _inputs_and_outputs(
        self, pairs: tuple[tuple[str, int], ...]
    ) -> tuple[dict[str, Placement], dict[str, Placement]]:
        program, sizes = self.job.program, dict(pairs)
        inputs = [value.name for value in program.graph.inputs]
        return (
            {n: self._placement(lambda p, n: p.arguments.get(n), n, sizes) for n in inputs},
            {n: self._placement(lambda p, n: p.outputs.get(n), n, sizes) for n in program.outputs},
        )

    def _placement(
        self, box: Callable[[Program, str], Box | None], name: str, sizes: Sizes
    ) -> Placement:
        boxes = [box(stage.program, name) for stage in self.job.stages]
        return Placement.in_job(self.job, boxes, self._world.size, sizes)


def _jobs_of(plan: Plan) -> tuple[Job, tuple[Job | None, ...]]:
    """The step, and for each stage what turns parameters into the weights that the step reads."""
    graph, updated = plan.graph, _update_layouts(plan)
    # Two weights may have the very same gradient, which then has one layout.
    gradients = {value.name: updated[name] for name, value in graph.probes.items()}
    parameters = {name: gradients[value.name] for name, value in graph.probes.items()}
    plan = replace(plan, held={**plan.held, **gradients})
    step = compile_plan(plan, "torch", update=False).job
    return step, tuple(_refresh(plan, stage, parameters) for stage in step.stages)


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
