"""A trial's row in the results. `storage/runs/results.py` gives the columns their types."""

from __future__ import annotations

from datetime import UTC, datetime

import numpy as np

from opgraph.serialize import Json
from shardtune.planner.predict import Candidate
from shardtune.planner.samplers import mesh_name
from shardtune.storage.runs.results import COLLECTIVE_COLUMNS, MEMORY_COLUMNS
from shardtune.trials.profiles import stored_bytes
from shardtune.trials.result import Measured, StartedTrial, TrialResult
from shardtune.trials.timing.steps import Steps
from strategy.cost.rates import items_per_step, model_flops, peak_flops
from strategy.plan import Plan


def row_of(number: int, started: StartedTrial, result: TrialResult, devices: int) -> Json:
    """The row of trial `number`, in a search for `devices` devices."""
    candidate = started.proposal.candidate
    counts, rewrites = candidate.collectives, candidate.plan.rewrites
    return {
        "trial": number,
        "finished_at": datetime.now(UTC).isoformat(),
        "origin": started.proposal.origin,
        "status": result.status.value,
        "error": result.error,
        "retimed": False,
        "mesh": mesh_name(candidate.plan.mesh),
        "passes": ",".join(candidate.passes),
        "micro_batches": rewrites.micro_batches,
        "recompute": rewrites.recompute,
        "recomputed_layers": sum(rewrites.recomputed_layers),
        "stages": rewrites.stages,
        "schedule": rewrites.schedule if rewrites.is_pipelined else "",
        "recipe": rewrites.recipe,
        "backend": rewrites.backend,
        "oversubscribed": started.devices_per_core * candidate.plan.devices > devices,
        **{column: counts[op] for op, column in COLLECTIVE_COLUMNS.items()},
        **({} if candidate.error else _predicted_columns(started)),
        **(_measured_columns(candidate, result.measured) if result.measured else {}),
    }


def timing_columns(steps: Steps) -> Json:
    timing, (low, high) = steps.measurement, steps.interval
    return {
        "step_ms": timing.median * 1e3,
        "step_low_ms": low * 1e3,
        "step_high_ms": high * 1e3,
        "step_iqr_ms": timing.spread * 1e3,
        "disturbed": steps.is_disturbed,
        "lost_ms": float(np.median(steps.counted.lost)) * 1e3,
        "compute_ms": timing.compute * 1e3,
        "comm_ms": timing.comm * 1e3,
        "exposed_comm_ms": timing.comm * 1e3,
        "idle_ms": timing.idle * 1e3,
        "steps": len(timing.steps),
    }


def _predicted_columns(started: StartedTrial) -> Json:
    fullest = max(started.proposal.candidate.footprints, key=lambda footprint: footprint.peak)
    return {
        "predicted_ms": started.predicted.seconds * 1e3,
        "predicted_exposed_comm_ms": started.predicted.simulation.exposed_comm * 1e3,
        "predicted_idle_ms": started.predicted.simulation.idle * 1e3,
        "predicted_peak_bytes": fullest.peak,
        **{MEMORY_COLUMNS[use]: size for use, size in fullest.at_peak.items()},
    }


def _measured_columns(candidate: Candidate, measured: Measured) -> Json:
    graph, profiles = candidate.plan.graph, measured.profiles
    state = {name for name in graph.updates if graph.is_optimizer_state(name)}
    return {
        **timing_columns(measured.steps),
        "max_error": abs(measured.max_error),
        "float64_error": measured.float64_error,
        "precision_error": measured.precision_error,
        "comm_bytes": max(profile.received_bytes for profile in profiles),
        "peak_bytes": measured.peak_bytes,
        "weight_bytes": stored_bytes(candidate.program.graph.weights.keys() - state, profiles),
        "optimizer_bytes": stored_bytes(state, profiles),
    }


def work_of(plan: Plan, identity: Json) -> Json:
    """What one device does in a step, from which the results work out their rates."""
    (count, noun), peak = (
        items_per_step(plan.graph, identity["dims"]),
        peak_flops(identity["cluster"]),
    )
    return {
        "tokens_per_device": count / plan.devices if noun == "tokens" else None,
        "seconds_at_peak_rate": model_flops(plan) / plan.devices / peak if peak else None,
    }
