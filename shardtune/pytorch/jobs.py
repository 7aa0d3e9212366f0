"""A plan's job as one rank of the user's own loop runs it: without the optimizer's update."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import cached_property, lru_cache

import torch

from opgraph.ir.box import Box
from opgraph.ir.dims import Sizes
from opgraph.ir.program import Program
from opgraph.ops.attention import ATTENTION
from passes.compile import compile_plan
from passes.stages.pause import paused
from runtime.torch_backend.groups import create_groups
from runtime.torch_backend.runner import Runner, StepResults, Tensors
from runtime.torch_backend.tensors import torch_dtype
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.world import World
from strategy.plan import Plan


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
        compiled = compile_plan(plan, "torch")
        self.job = compiled.job
        """With its update, which stands for the user's optimizer in predictions."""
        self.passes = compiled.passes
        """The optional ones that changed it."""
        self._steps = self.job.without_update()
        halves = paused(self._steps, late) if late else None
        self.pauses = halves is not None
        self._runners: list[Runner] = []
        if world.rank < self.job.devices:
            jobs = halves or [self._steps]
            self._runners = [Runner(job, world.rank, device, compile=compile) for job in jobs]
        self.weights = {
            name: self._placement(lambda p, n: p.arguments.get(n), name, {})
            for name in self._steps.program.graph.weights
        }
        """Where the job takes each weight, and gives its gradient or its new value."""
        self._at = lru_cache(64)(self._inputs_and_outputs)

    @cached_property
    def kernel_draws(self) -> set[Hashable]:
        """Equal for two jobs in which a GPU's attention kernels draw the same dropout masks."""
        return {
            (node.attrs["stream"], node.inputs[0].shape, self.job.micro_batches)
            for node in self.job.program.graph.nodes
            if node.op is ATTENTION and "stream" in node.attrs
        }

    def connect(self) -> None:
        """Make the process groups. All ranks call this at the same point."""
        create_groups(self._steps, self._device)

    def dtype(self, name: str) -> torch.dtype:
        """In which the job takes an input or a weight, or gives an output."""
        if name in self.weights:
            return torch_dtype(self.job.program.graph.weights[name].value.dtype)
        return torch_dtype((self.graph.outputs.get(name) or self.graph.values[name]).dtype)

    def inputs(self, sizes: Sizes) -> dict[str, Placement]:
        """Where the job takes each input that it reads."""
        return self._at(tuple(sizes.items()))[0]

    def outputs(self, sizes: Sizes) -> dict[str, Placement]:
        return self._at(tuple(sizes.items()))[1]

    def run(self, arguments: Tensors, sizes: Sizes, seed: int | None) -> StepResults:
        """Take a step on this rank's parts, or its first half if the job pauses. The outputs then
        hold what `resume` needs, too. It empties `arguments`. `seed` is as in `Runner.step`."""
        if not self._runners:
            return StepResults({}, {}, {})
        return self._runners[0].step(arguments, sizes, with_gradients=True, seed=seed)

    def resume(self, arguments: Tensors, sizes: Sizes, seed: int | None) -> StepResults:
        """The second half of a step, given the first half's outputs and the late inputs."""
        if not self._runners:
            return StepResults({}, {}, {})
        return self._runners[1].step(arguments, sizes, with_gradients=True, seed=seed)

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
