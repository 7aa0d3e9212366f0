"""Compiles a plan, and predicts its time and memory from the job that results."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import NamedTuple

from opgraph.errors import Error
from opgraph.ir.graph import Graph, Node
from opgraph.ir.job import Job
from opgraph.ir.program import Program
from opgraph.ops.collectives import COMMUNICATION
from opgraph.ops.fused import FUSED
from passes.compile import Compiled, compile_plan
from strategy.cost.corrections import NodeCost
from strategy.cost.memory import Footprint, footprints
from strategy.cost.model import CostModel
from strategy.cost.simulate import Simulation, simulate
from strategy.plan import Plan

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The predicted time of a job, for each node and for the whole step."""

    node_seconds: list[float]
    """For each of the candidate's `calls`, over all micro-batches."""
    simulation: Simulation

    @property
    def seconds(self) -> float:
        return self.simulation.step


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plan that has been compiled. Its time and memory are predicted when they are asked for."""

    plan: Plan
    job: Job
    passes: tuple[str, ...]
    """The optional passes that changed the graph."""
    predictor: Predictor
    error: str = ""
    """Why the plan could not be compiled. Its job is then empty."""
    _predictions: dict[int, Prediction] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return self.job.program

    @cached_property
    def calls(self) -> Sequence[tuple[Node, float]]:
        """The job's nodes, each with how often it runs in a step."""
        return [(node, self.job.repeats(node)) for node in self.program.graph.nodes]

    @cached_property
    def key(self) -> str:
        """Equal for plans that run alike."""
        rewrites = self.plan.rewrites
        identity = f"{self.plan.digest()} {self.passes} {sorted(self.collectives.items())}"
        if rewrites.is_pipelined:
            identity += f" {rewrites.schedule} {rewrites.cuts}"
        if self.plan.repeats:
            identity += f" {rewrites.layer_cuts} {rewrites.recomputed_layers}"
        if self.error:
            identity = f"{self.plan.digest()} {rewrites}"
        return hashlib.sha256(identity.encode()).hexdigest()[:24]

    @cached_property
    def collectives(self) -> Counter[str]:
        """How often each collective runs in one step. Transfers between stages are sends too."""
        counts: dict[str, float] = defaultdict(float)
        for node, calls in self.calls:
            if node.op in COMMUNICATION:
                counts[node.op.name.removeprefix("Stage")] += calls
        return Counter({name: round(count) for name, count in counts.items()})

    @cached_property
    def costs(self) -> Sequence[NodeCost]:
        """Each node's time as modelled, before the corrections that trials have taught."""
        return self.predictor.cost.node_costs(self.job)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        """The memory of each stage."""
        link_bytes, hardware = self.predictor.link_bytes, self.predictor.cost.hardware
        return () if self.error else footprints(self.job, link_bytes, hardware)

    @cached_property
    def peak_bytes(self) -> int:
        return max((footprint.peak for footprint in self.footprints), default=0)

    def predict(self, cost: CostModel) -> Prediction:
        """The time of a step, by what the cost model knows now."""
        if cost.corrections.version not in self._predictions:
            seconds = cost.predict(self.costs)
            self._predictions.clear()
            simulation = simulate(self.job, seconds, cost.hardware)
            self._predictions[cost.corrections.version] = Prediction(seconds, simulation)
        return self._predictions[cost.corrections.version]

    def by_operator(self, node_seconds: Sequence[float]) -> dict[str, list[float]]:
        """Milliseconds of the job's nodes, added up for each node of the plan.

        A fused kernel's time is shared evenly among its parts. A collective counts for the
        operator that first needs its result.
        """
        compute, comm = ({node.name: 0.0 for node in self.plan.graph.nodes} for _ in range(2))
        for (node, _), seconds in zip(self.calls, node_seconds, strict=True):
            parts = node.attrs["body"].nodes if node.op is FUSED else (node,)
            owners = [part.origin.planned for part in parts if part.origin.planned]
            for name in owners:
                (comm if node.op in COMMUNICATION else compute)[name] += seconds * 1e3 / len(owners)
        return {
            "compute": [round(ms, 6) for ms in compute.values()],
            "comm": [round(ms, 6) for ms in comm.values()],
        }


@dataclass(frozen=True)
class Predictor:
    """Compiles plans, and rates them for one search."""

    cost: CostModel
    link_bytes: int = 0
    """What a device sets aside for talking to one peer."""
    memory_limit: int | None = None

    def assess(self, plan: Plan) -> Candidate:
        try:
            compiled = self.compile(plan)
            if plan.rewrites.is_pipelined:  # This raises an error if the stages would deadlock.
                simulate(compiled.job, [0] * len(compiled.program.graph.nodes))
        except Error:
            raise
        except Exception as error:
            logger.debug("a plan could not be compiled", exc_info=True)
            nothing = Job.of(Program(plan.mesh, Graph((), {}, (), {}), {}, {}, {}))
            return Candidate(plan, nothing, (), self, f"{type(error).__name__}: {error}")
        return Candidate(plan, compiled.job, compiled.passes, self)

    def compile(self, plan: Plan) -> Compiled:
        """On GPUs an optimizer is one kernel, so the passes for PyTorch's CPU kernels stay out."""
        backend = plan.rewrites.backend
        on_gpus = backend == "torch" and self.cost.hardware.gpu
        return compile_plan(plan, "cuda" if on_gpus else backend)

    def rating(self, candidate: Candidate) -> tuple[float, float]:
        """By how many bytes it is predicted to exceed the limit, and its predicted seconds.

        A plan that could not be compiled is worse than any other on both counts.
        """
        if candidate.error:
            return inf, inf
        excess = candidate.peak_bytes - self.memory_limit if self.memory_limit else 0
        return max(excess, 0), candidate.predict(self.cost).seconds
