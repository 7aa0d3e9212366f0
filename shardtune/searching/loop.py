"""Schedules a search: runs proposals on idle groups of devices, then times the fastest again."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from math import isfinite
from typing import Any

from opgraph.serialize import Json
from passes.compile import compile_plan
from runtime.group import DeviceFault, DeviceGroup
from shardtune.common.time_limit import TimeIsUp, time_limit
from shardtune.planning.planner import Candidate, Planner
from shardtune.planning.study import Study
from shardtune.searching.check import Checker
from shardtune.searching.measure import measure
from shardtune.searching.recording import Recorder, too_large
from shardtune.searching.result import StartedTrial, Status, TrialResult
from shardtune.searching.retiming import LEADERS, compare_leaders, set_up, time_in_turns
from shardtune.store.results import ranked
from shardtune.store.writer import RunWriter
from shardtune.workload.workload import Workload

_RETIMING_SHARE = 0.1
"""The share of a timeout that is kept for timing the fastest plans again."""

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    """Asks the study for plans, runs one trial at a time on each group, and records the results.

    Trials run in worker threads. Everything else, the writing too, is done by the calling thread.
    """

    workload: Workload
    planner: Planner
    study: Study
    writer: RunWriter
    groups: Sequence[DeviceGroup]
    """Empty if plans are only predicted."""
    checker: Checker | None
    on_trial: Callable[[Json], None]

    def __post_init__(self) -> None:
        self._recorder = Recorder(self.planner, self.writer)

    def run(self, trials: int, deadline: float) -> None:
        """Go on until the run has `trials` trials, or the monotonic clock reaches `deadline`."""
        reserve = _RETIMING_SHARE * (deadline - time.monotonic()) if self.groups else 0
        self.study.deadline = deadline - reserve if isfinite(deadline) else deadline
        with ThreadPoolExecutor(max(1, len(self.groups))) as workers:
            try:
                self._try_plans(workers, trials, deadline)
            except BaseException:
                self._abort()
                raise
        if self.groups and not self.groups[0].closed:
            self._retime_leaders(self.groups[0], deadline)

    def _abort(self) -> None:
        for group in self.groups:
            group.abort()

    def _try_plans(self, workers: ThreadPoolExecutor, trials: int, deadline: float) -> None:
        def measure_in_time(*arguments: Any) -> TrialResult:
            with time_limit(deadline):  # for the driver's part of a trial, such as loading weights
                return measure(*arguments)

        idle = list(self.groups)
        running: dict[Future[TrialResult], tuple[StartedTrial, DeviceGroup]] = {}
        while True:
            wanted = len(self.writer.records) + len(running) < trials
            if wanted and (idle or not self.groups) and (started := self._next_trial()):
                candidate = started.proposal.candidate
                if result := self._result_without_running(candidate):
                    self._record(started, result)
                else:
                    assert self.checker
                    group, best = idle.pop(), self._recorder.best_seconds
                    started = replace(started, devices_per_core=group.pool.devices_per_core)
                    future = workers.submit(measure_in_time, group, candidate, self.checker, best)
                    running[future] = started, group
                continue
            if not running:
                return None
            left = max(0, deadline - time.monotonic()) if isfinite(deadline) else None
            done = wait(running, left, FIRST_COMPLETED).done
            finished = [each for each in done if not isinstance(each.exception(), TimeIsUp)]
            if not finished:  # out of time: the trials under way get no row
                return self._abort()
            for future in finished:
                started, group = running.pop(future)
                self._record(started, future.result())
                idle.append(group)

    def _next_trial(self) -> StartedTrial | None:
        """None when the plans, or the time to make them, have run out."""
        with suppress(TimeIsUp), time_limit(self.study.deadline):
            if proposal := self.study.ask():
                return StartedTrial(proposal, proposal.candidate.predict(self.planner.cost))
        return None

    def _result_without_running(self, candidate: Candidate) -> TrialResult | None:
        if candidate.error:
            return TrialResult(Status.FAILED, candidate.error)
        if self.planner.rating(candidate)[0]:
            error = too_large("predicted", candidate.peak_bytes, self.planner.bounds.memory_limit)
            return TrialResult(Status.OVER_MEMORY, error)
        return None if self.groups else TrialResult(Status.PREDICTED)

    def _record(self, started: StartedTrial, result: TrialResult) -> None:
        record = self._recorder.record(started, result)
        self.study.tell(started.proposal, record)
        self.on_trial(record.row)

    def _retime_leaders(self, group: DeviceGroup, deadline: float) -> None:
        if self.writer.is_settled:
            return
        board, history = ranked(self.writer.results), self.writer.history
        assert history
        known = dict(zip(board["trial"], board["step_ms"], strict=True))
        predicted = self._recorder.learner.fastest_predicted[: LEADERS // 2]
        job_of = cache(lambda trial: compile_plan(history.plan(trial)).job)
        time_again = partial(time_in_turns, group, self.workload, job_of, deadline)
        comparison = None
        try:
            with time_limit(deadline):
                group.ensure_started()
            for comparison in compare_leaders(known, predicted, time_again):
                self.writer.revise(comparison.columns)
            if not comparison:
                return
            self.writer.settle(comparison.fastest)
            best = ranked(self.writer.results).iloc[0]
            in_time = time.monotonic() + 4 * best["step_ms"] / 1e3 < deadline
            if in_time and not history.note(f"timeline:{best['trial']}"):
                with time_limit(deadline):
                    job = job_of(best["trial"])
                    set_up(group, self.workload, job)
                    group.time(1)
                    profiles = group.profile()
                self._recorder.keep_timeline(best["trial"], job.program, profiles)
        except TimeIsUp:
            logger.info("there was no time to time the fastest plans again")
        except DeviceFault as error:
            logger.warning("the fastest plans could not be timed again: %s", error)
