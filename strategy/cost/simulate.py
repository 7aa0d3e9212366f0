"""Plays a job's actions with predicted node times, for the time and the memory of a step.

One rank stands for each stage, so the work does not grow with the number of devices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgraph.ir.job import Action, Job
from opgraph.ops.collectives import COLLECTIVES


class Interval(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """Times are in seconds."""

    step: float
    exposed_comm: float
    """Spent in communication and not in computing, on the stage where that is longest."""
    idle: float
    """Spent waiting for other stages, on average over the stages."""
    timeline: tuple[tuple[Interval, ...], ...]
    """For each stage, when it runs each action."""


def simulate(job: Job, node_seconds: Sequence[float]) -> Simulation:
    """`node_seconds` has the time of each node of the job's program, over all micro-batches."""
    seconds = {
        node: total / job.repeats(node)
        for node, total in zip(job.program.graph.nodes, node_seconds, strict=True)
    }
    (stage,) = job.stages
    now = comm = 0.0
    timeline = []
    spans: dict[Action, tuple[float, float]] = {}
    for action in stage.actions:
        if (key := action._replace(micro_batch=0)) not in spans:
            nodes = stage.nodes(action)
            communicating = sum(seconds[node] for node in nodes if node.op in COLLECTIVES)
            spans[key] = sum(map(seconds.__getitem__, nodes)), communicating
        timeline.append(Interval(action, now, now + spans[key][0]))
        now, comm = now + spans[key][0], comm + spans[key][1]
    return Simulation(now, comm, 0.0, (tuple(timeline),))
