"""Stores a finished trial in the run, and lets the search learn from it."""

from __future__ import annotations

import logging
from dataclasses import replace

from opgraph.serialize import Json
from shardtune.common.quantities import format_bytes
from shardtune.planner.planner import Planner
from shardtune.storage.runs.results import ranked
from shardtune.storage.runs.trials import Record
from shardtune.storage.runs.writer import RunWriter
from shardtune.trials.learning import Learner, objective
from shardtune.trials.measure import PROFILED_STEPS
from shardtune.trials.outline import outline_of
from shardtune.trials.profiles import node_seconds, timeline_of
from shardtune.trials.result import StartedTrial, Status, TrialResult
from shardtune.trials.retiming import LEADERS
from shardtune.trials.rows import row_of, work_of

logger = logging.getLogger(__name__)


def too_large(how: str, peak: int, limit: int | None) -> str:
    return (
        f"its {how} peak of {format_bytes(peak)} is above the limit of {format_bytes(limit or 0)}"
    )


class Recorder:
    """Takes the results of one search's trials, in the order in which they finish."""

    def __init__(self, planner: Planner, writer: RunWriter) -> None:
        self._bounds, self._writer = planner.bounds, writer
        assert writer.history
        self._history = writer.history
        self.learner = Learner(planner.cost, writer.history, writer.description["hardware"])

    def record(self, started: StartedTrial, result: TrialResult) -> Record:
        number, measured = len(self._writer.records), result.measured
        candidate, trial = started.proposal.candidate, started.proposal.trial
        peak, limit = (measured or candidate).peak_bytes, self._bounds.memory_limit
        excess = max(0, peak - (limit or peak))
        if excess and result.status is Status.OK:
            error = too_large("measured", peak, limit)
            result = replace(result, status=Status.OVER_MEMORY, error=error)
        times: Json = {"predicted": candidate.by_operator(started.predicted.node_seconds)}
        if measured:
            seconds = node_seconds(candidate.program, measured.profiles)
            times["measured"] = candidate.by_operator(seconds)
            times["profiled_steps"] = min(len(measured.steps), PROFILED_STEPS)
            self.learner.learn(number, candidate, result, seconds)
        if not candidate.error:
            times["outline"] = outline_of(started, measured)
        row = row_of(number, started, result, self._bounds.devices)
        row |= work_of(candidate.plan, self._writer.description["identity"])
        params = (trial.params, trial.distributions) if trial else ({}, {})
        record = Record(candidate.key, objective(started, result), row, excess, *params)
        self._history.set_steps(number, [measured.steps.to_json()] if measured else [])
        self._writer.add(record, candidate.plan, times)
        if measured and self._is_leader(number):
            timeline = timeline_of(candidate.program, measured.profiles)
            self._history.set_note(f"timeline:{number}", timeline)
        _log(number, result)
        return record

    def _is_leader(self, trial: int) -> bool:
        """Whether it is among the fastest so far, as measured or as predicted."""
        fastest = ranked(self._writer.results)["trial"][:LEADERS]
        return trial in {*fastest, *self.learner.fastest_predicted}


def _log(trial: int, result: TrialResult) -> None:
    if result.status is Status.MISMATCH:
        logger.error(
            "MISMATCH in trial %d: %s. This is a bug in shardtune; please report it with the "
            "run folder. The plan will not be chosen.",
            trial,
            result.error,
        )
    elif result.status is Status.FAILED:
        logger.warning("trial %d failed: %s", trial, result.error)
