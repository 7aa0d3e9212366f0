"""Runs one plan on the devices: checks it, times it and profiles it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opgraph.build.rewrite import in_float32, in_float64
from opgraph.errors import ClusterError
from opgraph.ir.dtypes import BFLOAT16
from runtime.group import DeviceGroup, DeviceLost
from shardtune.planner.planner import Candidate
from shardtune.trials.check import TOLERANCE, Checker
from shardtune.trials.result import Measured, Status, TrialResult
from shardtune.trials.timing.steps import Steps

PROFILED_STEPS = 3

logger = logging.getLogger(__name__)


def measure(
    group: DeviceGroup,
    candidate: Candidate,
    checker: Checker,
    time_steps: Callable[[DeviceGroup], Steps],
) -> TrialResult:
    """A fault gives a failed result. After a lost device the plan gets one more try.

    Only a cluster that can no longer hold the devices raises, since no later trial could run.
    """
    for may_retry in (True, False):
        try:
            group.ensure_started()
            return _measure(group, candidate, checker, time_steps)
        except ClusterError:
            raise
        except Exception as error:
            group.mark_broken()
            if group.closed or not (may_retry and isinstance(error, DeviceLost)):
                logger.debug("a trial failed", exc_info=True)
                return TrialResult(Status.FAILED, f"{type(error).__name__}: {error}")
            logger.warning("%s; starting the devices again.", error)
    raise AssertionError


def _measure(
    group: DeviceGroup,
    candidate: Candidate,
    checker: Checker,
    time_steps: Callable[[DeviceGroup], Steps],
) -> TrialResult:
    job, weights = candidate.job, candidate.plan.graph.weights
    graph = job.program.graph
    mixed = any(value.dtype == BFLOAT16 for value in graph.values.values())
    mixed |= any(weight.value.dtype == np.float16 for weight in graph.weights.values())

    def too_large(widening: int) -> bool:
        return widening * candidate.peak_bytes > group.pool.room

    # Rounding to bfloat16 would hide a fault, so this very program is checked widened.
    group.load(job.map_graphs(in_float32) if mixed else job, weights, mixed and too_large(2))
    checker = checker.for_micro_batches(candidate.plan.rewrites.micro_batches)
    difference = checker.difference(group)  # the step of a check also warms up
    rounding = None
    if mixed:
        group.load(job, weights)
        rounding = checker.rounding(group)
    steps = time_steps(group)
    profiles = group.profile(min(len(steps), PROFILED_STEPS))
    measured = Measured(steps, profiles, difference.error)
    if rounding:
        measured = replace(measured, precision_error=rounding.error)
    spill, remark = too_large(4 if mixed else 2), ""
    if difference.may_be_rounding and spill and group.pool.backend.library == "torch":
        remark = ", and the plan is too large to be checked in float64"
    elif difference.may_be_rounding:
        # Another order of summation can flip a ReLU or a TopK. In float64 it does not.
        # The final program is widened: compiled anew, it might get other collectives.
        group.load(job.map_graphs(in_float64), weights, spill)
        difference = checker.difference_in_float64(group)
        remark = ", in float64 too" if difference.may_be_rounding else ""
        measured = replace(measured, float64_error=difference.error)
    if difference.error > TOLERANCE:
        return TrialResult(Status.MISMATCH, f"{difference}{remark}", measured)
    if rounding and rounding.fault:
        return TrialResult(Status.MISMATCH, f"in bfloat16, {rounding.fault}", measured)
    return TrialResult(Status.OK, measured=measured)
