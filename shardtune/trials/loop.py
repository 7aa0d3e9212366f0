"""Schedules a search: runs proposals on idle groups of devices, then times the fastest again."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Protocol

from opgraph.deadline import TimeIsUp, time_limit
from opgraph.serialize import Json
from runtime.group import DeviceGroup
from shardtune.models.workload import Workload
from shardtune.planner.planner import Candidate, Planner
from shardtune.planner.study import Study
from shardtune.storage.runs.results import quiet_ms, ranked
from shardtune.storage.runs.writer import RunWriter
from shardtune.trials.check import Checker
from shardtune.trials.measure import measure
from shardtune.trials.recording import Recorder, too_large
from shardtune.trials.result import StartedTrial, Status, TrialResult
from shardtune.trials.retiming import LEADERS, Retiming
from shardtune.trials.timing.step_budget import StepBudget
from shardtune.trials.timing.steps import Steps

MOST_AUTOMATIC_TRIALS = 40
_FULL = f"{MOST_AUTOMATIC_TRIALS} trials are the most that --trials auto takes"
_FIRST_HEADROOM, _MOST_HEADROOM = 0.04, 0.25
"""Kernels' temporaries add a few percent to a predicted peak. A trial may show that it is more."""
_RETIMING_SHARE = 0.1
"""The share of a timeout that is kept for timing the fastest plans again."""
_REFINING_SHARE_OF_TIMEOUT, _REFINING_SHARE_OF_TRIAL = 0.002, 0.02
"""The solver may refine an answer for this share of the time left, or of the last trial's time."""


class SearchProgress(Protocol):
    def doing(self, what: str) -> None: ...

    def finished(self, row: Json) -> None: ...


def result_of_prediction(planner: Planner, candidate: Candidate) -> TrialResult:
    if candidate.error:
        return TrialResult(Status.FAILED, candidate.error)
    if planner.rating(candidate)[0]:
        error = too_large("predicted", candidate.peak_bytes, planner.bounds.memory_limit)
        return TrialResult(Status.OVER_MEMORY, error)
    return TrialResult(Status.PREDICTED)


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
    progress: SearchProgress

    def __post_init__(self) -> None:
        self._recorder = Recorder(self.planner, self.writer)
        board = ranked(self.writer.results)
        self._budget = StepBudget(min(quiet_ms(board), default=inf) / 1e3)
        self._is_resting = threading.Event()
        """Set while the calling thread only waits. Planning would disturb a trial's timing."""
        self._trial_seconds = 0.0
        self.planner.memory.headroom = _FIRST_HEADROOM if self.groups else 0

    def run(self, trials: int | None, deadline: float) -> None:
        """Go on until the run has `trials` trials, or the monotonic clock reaches `deadline`.

        Without a number, go on until the study sees no plan that may win.
        """
        reserve = _RETIMING_SHARE * (deadline - time.monotonic()) if self.groups else 0
        self.study.deadline = deadline - reserve if isfinite(deadline) else deadline
        with ThreadPoolExecutor(max(1, len(self.groups))) as workers:
            try:
                if self.groups:
                    self._recall_best()
                self._try_plans(workers, trials or MOST_AUTOMATIC_TRIALS, deadline)
            except BaseException:
                self._abort()
                raise
        if trials is None and time.monotonic() < self.study.deadline:
            is_full = len(self.writer.records) >= MOST_AUTOMATIC_TRIALS
            self.writer.stop(_FULL if is_full else self.study.why_ended)
        if self.groups and not self.groups[0].closed and not self.writer.is_settled:
            self.progress.doing("timing the fastest plans again")
            predicted = self._recorder.learner.fastest_predicted[: LEADERS // 2]
            group, compile_plan = self.groups[0], self.planner.compile
            Retiming(group, self.workload, self.writer, compile_plan, deadline).run(predicted)

    def _recall_best(self) -> None:
        """A continued search has the best plan of the earlier ones to beat."""
        assert self.writer.history
        for trial in ranked(self.writer.results)["trial"][:1]:
            with suppress(TimeIsUp), time_limit(self.study.deadline):
                self.study.add_tried(self.planner.assess(self.writer.history.plan(trial)))

    def _abort(self) -> None:
        for group in self.groups:
            group.abort()
        self._is_resting.set()

    def _time_steps(self, group: DeviceGroup) -> Steps:
        self._is_resting.wait()
        return self._budget.time(group)

    def _try_plans(self, workers: ThreadPoolExecutor, trials: int, deadline: float) -> None:
        def measure_in_time(group: DeviceGroup, plan: Candidate, checker: Checker) -> TrialResult:
            with time_limit(deadline):  # A worker thread does not inherit the caller's limit.
                start = time.monotonic()
                result = measure(group, plan, checker, self._time_steps)
                self._trial_seconds = time.monotonic() - start
                return result

        idle = list(self.groups)
        running: dict[Future[TrialResult], tuple[StartedTrial, DeviceGroup]] = {}
        while True:
            wanted = len(self.writer.records) + len(running) < trials
            started = self._next_trial() if wanted and (idle or not self.groups) else None
            if started:
                candidate = started.proposal.candidate
                if result := self._result_without_running(candidate):
                    self._record(started, result)
                else:
                    assert self.checker
                    group = idle.pop()
                    started = replace(started, devices_per_core=group.pool.devices_per_core)
                    future = workers.submit(measure_in_time, group, candidate, self.checker)
                    running[future] = started, group
                continue
            if not running:
                return None
            # The next plan is made while the devices load and check this one. Under a timeout,
            # that could cost the time in which this trial would have finished.
            if wanted and not isfinite(deadline):
                self.study.prepare()
            self.progress.doing(f"running trial {len(self.writer.records)}")
            left = max(0, deadline - time.monotonic()) if isfinite(deadline) else None
            self._is_resting.set()
            done = wait(running, left, FIRST_COMPLETED).done
            self._is_resting.clear()
            finished = [each for each in done if not isinstance(each.exception(), TimeIsUp)]
            if not finished:  # out of time: the trials under way get no row
                return self._abort()
            for future in finished:
                started, group = running.pop(future)
                self._record(started, future.result())
                idle.append(group)

    def _next_trial(self) -> StartedTrial | None:
        """None when the plans, or the time to make them, have run out."""
        self.progress.doing(f"planning trial {len(self.writer.records)}")
        left = self.study.deadline - time.monotonic()
        spare = _REFINING_SHARE_OF_TIMEOUT * left if isfinite(left) else 0
        self.planner.refine_seconds = max(spare, _REFINING_SHARE_OF_TRIAL * self._trial_seconds)
        with suppress(TimeIsUp), time_limit(self.study.deadline):
            if proposal := self.study.ask():
                return StartedTrial(proposal, proposal.candidate.predict(self.planner.cost))
        return None

    def _result_without_running(self, candidate: Candidate) -> TrialResult | None:
        result = result_of_prediction(self.planner, candidate)
        return None if self.groups and result.status is Status.PREDICTED else result

    def _record(self, started: StartedTrial, result: TrialResult) -> None:
        record = self._recorder.record(started, result)
        if record.excess_bytes and result.measured:
            missed = 1 - started.proposal.candidate.peak_bytes / result.measured.peak_bytes
            self.planner.memory.headroom = min(
                max(self.planner.memory.headroom, missed), _MOST_HEADROOM
            )
        self.study.tell(started.proposal, record)
        self.progress.finished(record.row)
