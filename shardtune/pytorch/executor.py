"""Takes steps of a plan's jobs on this rank, in agreement with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from opgraph.errors import InputError
from opgraph.evaluation.inputs import size_names
from opgraph.ir.box import Box
from opgraph.ir.graph import Graph
from opgraph.ir.program import Program
from opgraph.training.step import LOSS
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.runner import Runner, StepResults, Tensors
from runtime.torch_backend.tensors import from_numpy, torch_dtype
from shardtune.pytorch import batches
from shardtune.pytorch.jobs import jobs_of
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.world import World
from strategy.plan import Plan

Sizes = Mapping[str, int]


class Executor:
    """A rank that the plan leaves idle has no runner, but takes part in every agreement."""

    def __init__(
        self,
        plan: Plan,
        constants: Mapping[str, Any],
        world: World,
        device: torch.device,
        compile: bool,
    ) -> None:
        self.graph: Graph = plan.graph
        """The whole step, with global shapes."""
        self.world, self.device, self._constants = world, device, constants
        self._jobs = jobs = jobs_of(plan)
        self._runner = self._refresher = None
        stage, width = world.rank // jobs.step.program.devices, jobs.step.program.devices
        if world.rank < jobs.step.devices:
            self._runner = Runner(jobs.step, world.rank, device, compile=compile)
            if refresh := jobs.refresh[stage]:
                self._refresher = Runner(refresh, world.rank, device, first=stage * width)

    @property
    def devices(self) -> int:
        """The ranks that the plan uses."""
        return self._jobs.step.devices

    def connect(self) -> None:
        """Make the process groups. All ranks call this at the same point."""
        create_groups(self._jobs.step, self.device)
        for stage, refresh in enumerate(self._jobs.refresh):
            if refresh:
                create_groups(refresh, self.device, first=stage * refresh.devices)

    def weights(self) -> dict[str, Placement]:
        """Where each weight that the step reads is kept between steps."""
        stages = self._jobs.step.stages
        names = dict.fromkeys(name for stage in stages for name in stage.program.graph.weights)

        def box(program: Program, name: str) -> Box | None:
            return program.probes.get(name) or program.arguments.get(name)

        return {name: self._placement(box, name, {}) for name in names}

    def input_box(self, name: str, sizes: Sizes) -> Box | None:
        runner = self._runner
        if runner is None or name not in runner.program.arguments:
            return None
        return runner.box(runner.program.arguments[name], sizes)

    def train(self, batch: Mapping[str, Any], weights: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The loss and this rank's gradients. It updates what the forward pass changes."""
        results, _, loss = self._step(batch, weights)
        dtype = torch.float64 if self.graph.outputs[LOSS].dtype == "float64" else torch.float32
        return torch.tensor(loss, dtype=dtype, device=self.device), _separate(results, weights)

    def infer(self, batch: Mapping[str, Any], weights: Tensors) -> Tensors:
        """Every output of an inference plan, whole."""
        results, sizes, _ = self._step(batch, weights)
        outputs = {}
        for name, value in self.graph.outputs.items():
            placement = self._placement(lambda program, n: program.outputs.get(n), name, sizes)
            nothing = torch.empty(0, dtype=torch_dtype(value.dtype), device=self.device)
            outputs[name] = placement.gather(results.outputs.get(name, nothing), self.world.rank)
        return outputs

    def alike_everywhere(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Any arguments of the model's own `forward`, on this rank's device. They must be the same
        on all ranks, which then take the same path through that code, and fail alike."""
        with self.world.together(1) as report:
            given = {k: from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}
            report.own = [batches.checksum(given)]
            moved = tree_map_only(torch.Tensor, lambda x: x.to(self.device), given)
        if len({number for [number] in report.of_ranks}) > 1:
            raise InputError(f"the batch differs between ranks. {batches.SAME_BATCH}")
        return moved

    def _placement(
        self, box: Callable[[Program, str], Box | None], name: str, sizes: Sizes
    ) -> Placement:
        job = self._jobs.step
        boxes = [box(stage.program, name) for stage in job.stages]
        return Placement.in_job(job, boxes, self.world.size, sizes)

    @torch.no_grad()
    def _step(self, batch: Mapping[str, Any], weights: Tensors) -> tuple[StepResults, Sizes, float]:
        arguments, sizes = self._accept(batch)
        results = StepResults({}, {}, {}, None)
        if self._runner:
            arguments |= {
                name: weights[name].detach() for name in self._runner.program.graph.weights
            }
            if self._refresher:
                moved = {name: arguments.pop(name) for name in self._refresher.program.outputs}
                arguments |= self._refresher.step(moved, {}).outputs
            results = self._runner.step(arguments, sizes, probe=True)
        with self.world.together(2) as report:
            if results.fault:
                raise results.fault
            if self.graph.probes and LOSS in results.outputs:
                report.own = [True, results.outputs[LOSS].item()]
        # A new value may be a view of another weight, so all are copied before any is written.
        for name, new in [(name, new.clone()) for name, new in results.updates.items()]:
            weights[name].copy_(new)
        return results, sizes, next((loss for has, loss in report.of_ranks if has), 0.0)

    def _accept(self, batch: Mapping[str, Any]) -> tuple[Tensors, Sizes]:
        graph, parts, names = self.graph, {}, size_names(self.graph.inputs)
        with self.world.together(len(names) + 2 * len(graph.inputs)) as report:
            tensors, sizes = batches.accept(graph, self._constants, batch)
            numbers = [sizes[name] for name in names]
            for value in graph.inputs:
                if box := self.input_box(value.name, sizes):
                    part = batches.part_of(tensors[value.name], value, box)
                    parts[value.name] = part.to(self.device, non_blocking=True)
                numbers += batches.fingerprint(part, box) if box else (0, 0)
            if self._runner:  # emits the graphs, which may fail, the first time
                self._runner.calls(sizes, probe=True)
            report.own = numbers
        batches.check_alike(graph, report.of_ranks)
        return parts, sizes


def _separate(results: StepResults, weights: Tensors) -> Tensors:
    """The gradients, each contiguous and in memory of its own, since optimizers write to them.

    Two biases that are added together get one and the same gradient from the graph, for example.
    """
    gradients = results.probes
    for name, gradient in gradients.items():
        gradients[name] = gradient.to(weights[name].dtype).contiguous()
    spans = sorted((g.data_ptr(), g.nbytes, name) for name, g in gradients.items() if g.numel())
    for (start, size, name), (following, _, _) in pairwise(spans):
        if following < start + size:
            gradients[name] = gradients[name].clone()
    return gradients
