"""The outline of a trial's step that `show` and the report draw on: its stages over time.

It is stored with the trial, since making it again would take the job and the cost model.
"""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.ops.collectives import STAGE_RECEIVE
from opgraph.serialize import Json
from shardtune.trials.profiles import node_seconds
from shardtune.trials.result import Measured, StartedTrial
from strategy.cost.memory import Footprint
from strategy.cost.simulate import Interval, Simulation, simulate


def outline_of(started: StartedTrial, measured: Measured | None) -> Json:
    """`source` says whether the times are measured or predicted. Memory by use is predicted."""
    candidate = started.proposal.candidate
    simulation = _replayed(started, measured) if measured else started.predicted.simulation
    size, stages = candidate.job.stages[0].program.devices, []
    for number, footprint in enumerate(candidate.footprints):
        stage = {
            "busy_ms": simulation.busy[number] * 1e3,
            "actions": _actions(simulation.timeline[number]),
            "at_peak": footprint.at_peak,
        }
        if measured:
            profiles = measured.profiles[number * size : (number + 1) * size]
            stage["peak_bytes"] = max(profile.peak_bytes for profile in profiles)
        stages.append(stage)
    source = "measured" if measured else "predicted"
    return {"source": source, "stages": stages, "memory": _memory(candidate.footprints)}


def _replayed(started: StartedTrial, measured: Measured) -> Simulation:
    """The schedule, played with the measured time of each node.

    The time that a message between stages is under way is not measured, so it is the predicted one.
    """
    job = started.proposal.candidate.job
    times = node_seconds(job.program, measured.profiles), started.predicted.node_seconds
    triples = zip(job.program.graph.nodes, *times, strict=True)
    return simulate(job, [flight if n.op is STAGE_RECEIVE else own for n, own, flight in triples])


def _actions(intervals: Sequence[Interval]) -> list[tuple[str, int, int, float, float]]:
    """Section, micro-batch, chunk, and the milliseconds at which it starts and ends."""
    return [
        (*each.action, round(each.start * 1e3, 4), round(each.end * 1e3, 4)) for each in intervals
    ]


def _memory(footprints: Sequence[Footprint]) -> Json:
    """The bytes for each `Use` over the step, on the stage that has the highest peak."""
    stage = max(range(len(footprints)), key=lambda number: footprints[number].peak)
    curve, progress = footprints[stage].curve, footprints[stage].progress
    return {"stage": stage, "progress": progress.round(5).tolist(), "bytes": curve.T.tolist()}
