"""Compiles a plan, and predicts its time and memory from the job that results."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
    """For each node of the job's program, over all micro-batches."""
    simulation: Simulation

    @property
    def seconds(self) -> float:
        return self.simulation.step


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plan that has been compiled, with what is needed to predict its time and memory."""

    plan: Plan
    job: Job
    passes: tuple[str, ...]
    """The optional passes that changed the graph."""
    key: str
    """Equal for plans that run alike."""
    costs: Sequence[NodeCost] = ()
    """Each node's time as modelled, before the corrections that trials have taught."""
    footprints: Sequence[Footprint] = ()
    """The memory of each stage."""
    error: str = ""
    """Why the plan could not be compiled. Its job is then empty."""
    _predictions: dict[int, Prediction] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return self.job.program

    @property
    def peak_bytes(self) -> int:
        return max((footprint.peak for footprint in self.footprints), default=0)

    def predict(self, cost: CostModel) -> Prediction:
        """The time of a step, by what the cost model knows now."""
        if (version := cost.corrections.version) not in self._predictions:
            seconds = cost.predict(self.costs)
            self._predictions.clear()
            self._predictions[version] = Prediction(
                seconds, simulate(self.job, seconds, cost.hardware)
            )
        return self._predictions[version]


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
            simulate(compiled.job, [0] * len(compiled.program.graph.nodes))  # raises on a deadlock
        except Error:
            raise
        except Exception as error:
            logger.debug("a plan could not be compiled", exc_info=True)
            nothing = Job.of(Program(plan.mesh, Graph((), {}, (), {}), {}, {}, {}))
            key = _key(f"{plan.digest()} {plan.rewrites}")
            return Candidate(plan, nothing, (), key, error=f"{type(error).__name__}: {error}")
        job = compiled.job
        counts = sorted(collective_counts(job).items())
        rewrites = plan.rewrites
        pipeline = f" {rewrites.schedule} {rewrites.cuts}" * rewrites.is_pipelined
        if plan.is_folded:
            pipeline += f" {rewrites.layer_cuts} {rewrites.recomputed_layers}"
        key = _key(f"{plan.digest()} {compiled.passes} {counts}{pipeline}")
        costs = self.cost.node_costs(job)
        memory = footprints(job, self.link_bytes, self.cost.hardware)
        return Candidate(plan, job, compiled.passes, key, costs, memory)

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
        excess = candidate.peak_bytes - (self.memory_limit or candidate.peak_bytes)
        return max(excess, 0), candidate.predict(self.cost).seconds


def _key(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def collective_counts(job: Job) -> Counter[str]:
    """How often each collective runs in one step. Transfers between stages are sends too."""
    counts: Counter[str] = Counter()
    for node in job.program.graph.nodes:
        if node.op in COMMUNICATION:
            counts[node.op.name.removeprefix("Stage")] += job.repeats(node)
    return counts


def _owners(node: Node) -> Iterator[str]:
    for inner in node.attrs["body"].nodes if node.op is FUSED else (node,):
        yield inner.origin.planned


def by_operator(candidate: Candidate, node_seconds: Sequence[float]) -> dict[str, list[float]]:
    """Milliseconds of a program's nodes, added up for each node of the plan.

    A fused kernel's time is shared evenly among its parts. A collective counts for the operator
    that first needs its result.
    """
    compute, comm = ({node.name: 0.0 for node in candidate.plan.graph.nodes} for _ in range(2))
    for node, seconds in zip(candidate.program.graph.nodes, node_seconds, strict=True):
        owners = [name for name in _owners(node) if name]
        for name in owners:
            (comm if node.op in COMMUNICATION else compute)[name] += seconds * 1e3 / len(owners)
    return {
        "compute": [round(ms, 6) for ms in compute.values()],
        "comm": [round(ms, 6) for ms in comm.values()],
    }
