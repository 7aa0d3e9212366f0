"""Keeps a step with clipping within the memory limit.

Clipping squares and scales each gradient, with temporaries that the search did not count.
"""

from __future__ import annotations

import logging

import pandas as pd

from opgraph.errors import OptionError
from opgraph.ir.job import Job
from passes.compile import compile_plan
from runtime.group import Pool
from shardtune.common.quantities import format_bytes
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked
from shardtune.training.controls import with_controls
from strategy.cost.memory import footprints

logger = logging.getLogger(__name__)


def trial_with_room(run: RunFolder, trial: int, may_change: bool) -> int:
    """`trial` if its plan fits with clipping, or else the fastest one whose plan does."""
    limit = run.memory_limit
    if limit is None:
        return trial
    others = [int(each) for each in ranked(run.results)["trial"] if may_change and each != trial]
    needs = []
    for number in (trial, *others):
        needs.append(_needed(run, number))
        if needs[-1] <= limit:
            if number != trial:
                logger.warning(
                    "with clipping the best plan is over the memory limit, so that of trial %d is "
                    "used.",
                    number,
                )
            return number
    raise _too_large(min(needs), limit)


def check_room(job: Job, pool: Pool) -> None:
    """The devices may have less room today than they had in the search."""
    needed = _peak(job, pool.link_bytes)
    if needed > pool.room:
        raise _too_large(needed, pool.room)


def _needed(run: RunFolder, trial: int) -> int:
    """The peak that the search predicted, and what clipping adds to it."""
    assert run.training
    plan, predicted = run.plan(trial), run.results["predicted_peak_bytes"][trial]
    clipped = _peak(compile_plan(with_controls(plan, run.training, None, 1.0)).job)
    if pd.isna(predicted):
        return clipped
    return int(predicted) + clipped - _peak(compile_plan(plan).job)


def _peak(job: Job, link_bytes: int = 0) -> int:
    return max(each.peak for each in footprints(job, link_bytes))


def _too_large(needed: int, limit: int) -> OptionError:
    return OptionError(
        f"with --clip-norm the plan needs {format_bytes(needed)} per device, and the memory limit "
        f"is {format_bytes(limit)}. Search with more trials or devices, or train without clipping."
    )
