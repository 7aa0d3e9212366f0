"""Runs one plan on the devices: checks it, times it and profiles it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opgraph.build.rewrite import in_float64
from opgraph.errors import ClusterError
from opgraph.ir.program import Program
from opgraph.ops.collectives import COLLECTIVES
from runtime.execution.device import StepProfile
from runtime.group import DeviceGroup, DeviceLost, Measurement, summarize
from shardtune.planning.planner import Candidate
from shardtune.searching.check import TOLERANCE, Checker

_BUDGET_SECONDS = 0.4
_FEWEST, _USUAL, _MOST = 2, 3, 100
"""Timed steps: for a plan that is clearly slow, at least for any other, and at most."""
_CLEARLY_SLOW = 1.25

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialResult:
    status: str
    columns: dict[str, Any] = field(default_factory=dict)
    profiles: list[StepProfile] = field(default_factory=list)
    """One for each rank."""

    def node_seconds(self, candidate: Candidate) -> list[float]:
        """On the slowest device; for a collective, on the one that came last and did not wait."""
        seconds = np.array([profile.node_seconds for profile in self.profiles])
        communicates = [node.op in COLLECTIVES for node in candidate.program.graph.nodes]
        return np.where(communicates, seconds.min(axis=0), seconds.max(axis=0)).tolist()


def timing_columns(measurement: Measurement) -> dict[str, Any]:
    return {
        "step_ms": measurement.median * 1e3,
        "step_iqr_ms": measurement.spread * 1e3,
        "compute_ms": measurement.compute * 1e3,
        "comm_ms": measurement.comm * 1e3,
        "steps": len(measurement.steps),
    }


def timeline_of(program: Program, profiles: Sequence[StepProfile]) -> dict[str, Any]:
    """Each device's milliseconds in each node of the final program, from one profiled step."""
    nodes = program.graph.nodes
    busy = [i for i in range(len(nodes)) if any(p.node_seconds[i] for p in profiles)]
    return {
        "names": [nodes[i].origin.planned or nodes[i].name for i in busy],
        "ops": [
            nodes[i].attrs.get("kernel") if "body" in nodes[i].attrs else nodes[i].op.name
            for i in busy
        ],
        "communicates": [nodes[i].op in COLLECTIVES for i in busy],
        "ms": [[round(p.node_seconds[i] * 1e3, 5) for i in busy] for p in profiles],
    }


def steps_within(budget: float, seconds: float, fewest: int) -> int:
    return int(np.clip(budget / max(seconds, 1e-9), fewest, _MOST))


def measure(
    group: DeviceGroup, candidate: Candidate, checker: Checker, best_seconds: float
) -> TrialResult:
    """Whatever goes wrong is the outcome. After a lost device the plan gets one more try.

    Only a cluster that can no longer hold the devices raises, since no later trial could run.
    """
    for may_retry in (True, False):
        try:
            group.ensure_started()
            return _measure(group, candidate, checker, best_seconds)
        except ClusterError:
            raise
        except Exception as error:
            group.mark_broken()
            if group.closed or not (may_retry and isinstance(error, DeviceLost)):
                logger.debug("a trial failed", exc_info=True)
                return TrialResult("failed", {"error": f"{type(error).__name__}: {error}"})
            logger.warning("%s; starting the devices again.", error)
    raise AssertionError


def _measure(
    group: DeviceGroup, candidate: Candidate, checker: Checker, best_seconds: float
) -> TrialResult:
    plan = candidate.plan
    group.load(candidate.program, plan.graph.weights)
    difference = checker.plain.compare(group)  # this step also warms up
    columns: dict[str, Any] = {"max_error": difference.error}
    timings = group.time(_FEWEST)
    first = timings[..., 0].max(axis=0).min()
    slow = first > _CLEARLY_SLOW * best_seconds
    steps = steps_within(_BUDGET_SECONDS / (8 if slow else 1), first, _FEWEST if slow else _USUAL)
    if steps > _FEWEST:
        timings = np.concatenate([timings, group.time(steps - _FEWEST)], axis=1)
    profiles = group.profile()
    columns |= timing_columns(summarize(timings)) | _memory_columns(candidate, profiles)
    if difference.error > TOLERANCE:
        # Another order of summation can flip a ReLU or a TopK. In float64 it does not.
        # The final program is widened: compiled anew, it might get other collectives.
        program = candidate.program
        group.load(replace(program, graph=in_float64(program.graph)), plan.graph.weights)
        difference = checker.wide.compare(group)
        columns["float64_error"] = difference.error
    if difference.error > TOLERANCE:
        columns["error"] = f"{difference.where} is off by {difference.error:.1e}, in float64 too"
        return TrialResult("mismatch", columns, profiles)
    return TrialResult("ok", columns, profiles)


def _memory_columns(candidate: Candidate, profiles: list[StepProfile]) -> dict[str, int]:
    graph = candidate.plan.graph
    state = {name for name in graph.updates if graph.is_optimizer_state(name)}

    def most(names: Any) -> int:
        return max(sum(profile.weight_bytes[name] for name in names) for profile in profiles)

    return {
        "comm_bytes": max(profile.received_bytes for profile in profiles),
        "peak_bytes": max(profile.peak_bytes for profile in profiles),
        "weight_bytes": most(candidate.program.graph.weights.keys() - state),
        "optimizer_bytes": most(state),
    }
