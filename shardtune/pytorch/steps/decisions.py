"""What a run decided, and the jobs that follow from it for a captured graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from pydantic import TypeAdapter

from opgraph.build.rewrite import without_dead_code
from opgraph.errors import ModelError
from opgraph.ir.dims import evaluate, format_shape
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded
from opgraph.training.step import COTANGENT, GRADIENT, LOSS, Training, with_cotangents
from passes.graph.micro_batch import MixesRows
from passes.variants import StepVariants
from shardtune.pytorch.jobs import RankJob
from shardtune.pytorch.world import World
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.hardware import Hardware
from strategy.cost.memory import footprints
from strategy.cost.model import CostModel
from strategy.layouts.batch import batch_size
from strategy.plan import Plan, plan_from_json, plan_to_json
from strategy.space.carrying import carried_over

KEPT = "kept/"
"""Before the name of each of the module's outputs in a job, where `loss` is the step's own."""


class Goal(NamedTuple):
    """What a job computes from a captured graph."""

    outputs: tuple[str, ...]
    dtype: str
    differentiated: tuple[str, ...] = ()
    """Empty for a forward pass alone."""
    takes_cotangents: bool = False
    """Otherwise one scalar is differentiated, with a cotangent of 1."""
    input_gradients: tuple[str, ...] = ()
    updates_state: bool = True


@dataclass(frozen=True)
class Decisions:
    """A stored plan's mesh, layouts, passes and stages. Its graph only says what they were for."""

    plan: Plan
    location: str
    training: Training | None
    dtype: str
    sizes: Mapping[str, int]
    """At which the plan was searched."""
    hardware: Hardware
    memory_limit: int | None
    """None unless the plan was to fit a limit, and did."""

    @classmethod
    def of(cls, folder: RunFolder, trial: int) -> Decisions:
        figures = folder.hardware or folder.identity["cluster"] or {}
        fits = folder.results["status"][trial] != "over_memory"
        return cls(
            folder.plan(trial),
            folder.location,
            folder.training,
            folder.identity["dtype"],
            folder.identity["dims"],
            TypeAdapter(Hardware).validate_python(figures),
            folder.memory_limit if fits else None,
        )

    def check_weights(self, kind: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Decisions carry over to a module that has the plan's weights, whatever else it has."""
        graph = self.plan.graph
        for name, weight in graph.weights.items():
            is_made_up = isinstance(weight.source, Seeded) and not weight.source.deviation
            if graph.is_optimizer_state(name) or (is_made_up and not weight.trainable):
                continue
            if name not in shapes and weight.trainable:
                difference = f"it lacks '{name}'"
            elif name in shapes and weight.trainable and shapes[name] != weight.value.shape:
                found, wanted = map(format_shape, (shapes[name], weight.value.shape))
                difference = f"its '{name}' has shape {found}, not {wanted}"
            else:
                continue
            raise ModelError(
                f"the decisions of '{self.location}' do not carry over to this {kind}: "
                f"{difference}. Search again with this module."
            )

    def job_for(
        self, model: Graph, goal: Goal, world: World, device: torch.device, compile: bool
    ) -> RankJob:
        """Every rank must call this."""
        with world.together() as report:
            plan = self._plan_for(model, goal)
            report.own = plan_to_json(plan) if world.rank == 0 else None
        # The solver works against the clock, so the ranks' own answers could differ.
        plan = plan_from_json(report.of_ranks[0], plan.graph)
        late = [COTANGENT + KEPT + name for name in goal.differentiated if goal.takes_cotangents]
        with world.together():
            job = RankJob(plan, world, device, compile, late)
        job.connect()
        return job

    def predicted_peak(self, job: RankJob) -> int:
        """In bytes on the fullest rank, at the sizes that were searched."""
        return max(footprint.peak for footprint in footprints(job.job, 0, self.hardware))

    def _plan_for(self, model: Graph, goal: Goal) -> Plan:
        sizes = {name: self.sizes.get(name, size) for name, size in model.sizes.items()}
        graph, training = self._step_of(replace(model, sizes=sizes), goal)
        variants, rewrites = StepVariants(graph, training, goal.dtype), self.plan.rewrites
        if not training:
            rewrites = replace(rewrites, recompute="none", recomputed_layers=())
        rows = evaluate(batch_size(graph), sizes)
        rewrites = replace(rewrites, micro_batches=max(1, min(rewrites.micro_batches, rows)))
        try:
            step = variants.graph(rewrites.variant)
        except MixesRows:
            rewrites = replace(rewrites, micro_batches=1)
            step = variants.graph(rewrites.variant)
        if goal.takes_cotangents:  # The sum of products served only to derive the backward pass.
            outputs = {name: value for name, value in step.outputs.items() if name != LOSS}
            step = without_dead_code(replace(step, outputs=outputs))
        cost = CostModel(self.hardware, devices=self.plan.devices, imbalance=rewrites.imbalance)
        return carried_over(self.plan, step, rewrites, cost)

    def _step_of(self, model: Graph, goal: Goal) -> tuple[Graph, Training | None]:
        """The model with the outputs and updates that the goal asks for, and how to train it."""
        names = dict.fromkeys([*goal.outputs, *goal.differentiated])
        outputs = {KEPT + name: model.outputs[name] for name in names}
        updates = model.updates if goal.updates_state else {}
        graph = without_dead_code(replace(model, outputs=outputs, updates=updates))
        if not goal.differentiated:
            return graph, None
        loss = KEPT + goal.differentiated[0]
        if goal.takes_cotangents:
            graph = with_cotangents(graph, [KEPT + name for name in goal.differentiated])
            loss = COTANGENT
        kept = [KEPT + name for name in goal.outputs] + [GRADIENT + n for n in goal.input_gradients]
        optimizer = (self.training or Training()).optimizer
        return graph, Training(loss_output=loss, optimizer=optimizer, keep_outputs=tuple(kept))
