"""The outline of a trial's step that `show` and the report draw on: its stages over time.

It is stored with the trial, since making it again would take the job and the cost model.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.ir.box import coordinates
from opgraph.ir.job import MICRO
from opgraph.ops.collectives import STAGE_RECEIVE
from opgraph.ops.record import nbytes
from opgraph.serialize import Json
from shardtune.planner.predict import Candidate
from shardtune.trials.profiles import node_seconds
from shardtune.trials.result import Measured, StartedTrial
from strategy.cost.memory import COLUMN, Use, stage_memory
from strategy.cost.simulate import Interval, Simulation, simulate

_LARGE_SHARE, _MOST_NAMED = 0.1, 4
"""Temporaries that take this share of the peak are explained, by so many of their tensors."""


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
    return {"source": source, "stages": stages, "memory": _memory(candidate)}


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


def _memory(candidate: Candidate) -> Json:
    """The bytes for each `Use` over the step, on the stage that has the highest peak."""
    footprints = candidate.footprints
    stage = max(range(len(footprints)), key=lambda number: footprints[number].peak)
    curve, progress = footprints[stage].curve, footprints[stage].progress
    return {
        "stage": stage,
        "progress": progress.round(5).tolist(),
        "bytes": curve.T.tolist(),
        "temporaries": _temporaries(candidate, stage),
    }


def _temporaries(candidate: Candidate, stage: int) -> list[tuple[str, str, int]]:
    """The name, the local type and the bytes of the largest temporaries at a stage's peak.

    A deep model's peak is put together from blocks, so this looks in the job for the moment whose
    temporaries have the size that they have at the peak.
    """
    footprint, job = candidate.footprints[stage], candidate.job
    wanted = footprint.at_peak[Use.TEMPORARIES]
    if wanted < _LARGE_SHARE * footprint.peak:
        return []
    own = job.stages[min(stage, len(job.stages) - 1)]
    graph, allocations, _ = stage_memory(own, job.backend, candidate.predictor.cost.hardware)
    passing = [each for each in allocations if not each.is_resident]
    levels = np.zeros((len(Use), len(graph.nodes) + 1), np.int64)
    for each in passing:
        levels[each.column, each.block.first : each.block.last + 1] += each.block.nbytes
    column = COLUMN[Use.TEMPORARIES]
    moment = np.lexsort((-levels.sum(axis=0), abs(levels[column] - wanted)))[0]
    alive = [x for x in passing if x.column == column and x.block.first <= moment <= x.block.last]
    sizes, found = {**graph.sizes, **coordinates(own.program.mesh, 0), MICRO: 0}, []
    for each in sorted(alive, key=lambda each: -each.block.nbytes)[:_MOST_NAMED]:
        node = graph.nodes[each.block.first]
        if each.value:
            name, kind = each.value, str(graph.values[each.value].at(sizes).type)
        else:
            largest = max((value.at(sizes) for value in node.inputs + node.outputs), key=nbytes)
            name, kind = f"the scratch of {node.op.name}", f"for {largest.name}, {largest.type}"
        if each.block.nbytes >= wanted / 20:
            found.append((name, kind, each.block.nbytes))
    return found
