"""The search loop: ask, run, record, tell; then time the leaders again."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from opgraph.ir.program import Program
from opgraph.serialize import Json
from passes.compile import compile_plan
from runtime.execution.device import StepProfile
from runtime.group import DeviceFault, DeviceGroup
from shardtune.common.quantities import format_bytes
from shardtune.planning.planner import Candidate, Planner
from shardtune.planning.predict import by_operator, collective_counts
from shardtune.planning.samplers import mesh_name
from shardtune.planning.study import Proposal, Study
from shardtune.searching.check import Checker
from shardtune.searching.measure import TrialResult, measure, timeline_of
from shardtune.searching.retiming import LEADERS, contest, set_up, time_in_turns
from shardtune.store.results import COLLECTIVE_COLUMNS, ranked
from shardtune.store.trials import Record
from shardtune.store.writer import RunWriter
from shardtune.workload.workload import Workload
from strategy.cost.corrections import NodeCost

_CLOSING_SHARE = 0.1
"""Of a timeout, what is kept for timing the leaders again."""

logger = logging.getLogger(__name__)


class _Started(NamedTuple):
    proposal: Proposal
    predicted: list[float]
    """Each node's seconds, as predicted before the trial ran."""
    group: DeviceGroup | None


@dataclass
class Loop:
    workload: Workload
    planner: Planner
    study: Study
    writer: RunWriter
    groups: Sequence[DeviceGroup]
    """Empty if plans are only predicted."""
    checker: Checker | None
    on_trial: Callable[[Json], None]
    _favourites: dict[int, Sequence[NodeCost]] = field(default_factory=dict, init=False)

    def run(self, trials: int, deadline: float) -> None:
        closing = _CLOSING_SHARE * (deadline - time.monotonic()) if self.groups else 0
        self.study.deadline = deadline - closing if np.isfinite(deadline) else deadline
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
        idle, running = list(self.groups), dict[Future[TrialResult], _Started]()
        while True:
            wanted = len(self.writer.records) + len(running) < trials
            in_time = time.monotonic() < self.study.deadline
            if wanted and in_time and (idle or not self.groups) and (proposal := self.study.ask()):
                started = _Started(
                    proposal, self.planner.cost.predict(proposal.candidate.terms), None
                )
                if outcome := self._without_running(proposal.candidate):
                    self._record(started, outcome)
                else:
                    assert self.checker
                    group = idle.pop()
                    arguments = group, proposal.candidate, self.checker, self._best_seconds()
                    running[workers.submit(measure, *arguments)] = started._replace(group=group)
                continue
            if not running:
                return None
            left = max(0, deadline - time.monotonic()) if np.isfinite(deadline) else None
            done = wait(running, left, FIRST_COMPLETED).done
            if not done:  # out of time: the trials under way get no row
                return self._abort()
            for future in done:
                started = running.pop(future)
                self._record(started, future.result())
                idle += filter(None, [started.group])

    def _without_running(self, candidate: Candidate) -> TrialResult | None:
        if candidate.error:
            unknown = dict.fromkeys(["predicted_ms", "predicted_peak_bytes"])
            return TrialResult("failed", {"error": candidate.error, **unknown})
        if self.planner.rating(candidate)[0]:
            return TrialResult(
                "over_memory", {"error": self._too_large("predicted", candidate.peak_bytes)}
            )
        return None if self.groups else TrialResult("predicted")

    def _too_large(self, how: str, peak: int) -> str:
        limit = self.planner.bounds.memory_limit or 0
        return f"its {how} peak of {format_bytes(peak)} is above the limit of {format_bytes(limit)}"

    def _best_seconds(self) -> float:
        return float(min(ranked(self.writer.results)["step_ms"], default=np.inf)) / 1e3

    def _record(self, started: _Started, outcome: TrialResult) -> None:
        proposal, candidate = started.proposal, started.proposal.candidate
        peak = outcome.columns.get("peak_bytes", candidate.peak_bytes)
        excess = max(0, peak - (self.planner.bounds.memory_limit or peak))
        if excess and outcome.status == "ok":
            columns = outcome.columns | {"error": self._too_large("measured", peak)}
            outcome = replace(outcome, status="over_memory", columns=columns)
        row = self._row(started, outcome)
        times = {"predicted": by_operator(candidate, started.predicted)}
        if outcome.profiles:
            node_seconds = outcome.node_seconds(candidate)
            times["measured"] = by_operator(candidate, node_seconds)
            self.planner.cost.learn(candidate.terms, node_seconds, row["step_ms"] / 1e3)
        # A plan that does not fit has a value, since TPE ignores the constraints of failed trials.
        values = {"ok": row.get("step_ms"), "predicted": row["predicted_ms"], "over_memory": np.inf}
        value = values.get(outcome.status)
        trial = proposal.trial
        params = (trial.params, trial.distributions) if trial else ({}, {})
        record = Record(candidate.key, value, row, excess, *params)
        self.writer.add(record, candidate.plan, times)
        self.study.tell(proposal, record)
        if outcome.status == "ok":
            self._favour(row["trial"], candidate)
            if row["trial"] in {*ranked(self.writer.results)["trial"][:LEADERS], *self._favourites}:
                self._keep_timeline(row["trial"], candidate.program, outcome.profiles)
        if outcome.status == "mismatch":
            logger.error(
                "MISMATCH in trial %d: %s. This is a bug in shardtune; please report it with the "
                "run folder. The plan will not be chosen.",
                row["trial"],
                row["error"],
            )
        elif outcome.status == "failed":
            logger.warning("trial %d failed: %s", row["trial"], row["error"])
        self.on_trial(row)

    def _row(self, started: _Started, outcome: TrialResult) -> Json:
        candidate = started.proposal.candidate
        counts = collective_counts(candidate.program)
        crowding = started.group.pool.devices_per_core if started.group else 1
        return {
            "trial": len(self.writer.records),
            "finished_at": datetime.now(UTC).isoformat(),
            "origin": started.proposal.origin,
            "status": outcome.status,
            "predicted_ms": sum(started.predicted) * 1e3,
            "predicted_peak_bytes": candidate.peak_bytes,
            "retimed": False,
            "mesh": mesh_name(candidate.plan.mesh),
            "passes": ",".join(candidate.passes),
            "oversubscribed": crowding * candidate.program.devices > self.planner.bounds.devices,
            **{column: counts[op] for op, column in COLLECTIVE_COLUMNS.items()},
            **outcome.columns,
        }

    def _keep_timeline(self, trial: int, program: Program, profiles: Sequence[StepProfile]) -> None:
        assert self.writer.history
        self.writer.history.set_note(f"timeline:{trial}", timeline_of(program, profiles))

    def _favour(self, trial: int, candidate: Candidate) -> None:
        """Keep the plans that are now predicted fastest, fastest first."""
        rivals = {**self._favourites, trial: candidate.terms}.items()
        ordered = sorted(rivals, key=lambda rival: sum(self.planner.cost.predict(rival[1])))
        self._favourites = dict(ordered[:LEADERS])

    def _retime_leaders(self, group: DeviceGroup, deadline: float) -> None:
        if self.writer.is_settled:
            return
        board, history = ranked(self.writer.results), self.writer.history
        assert history
        known = dict(zip(board["trial"], board["step_ms"], strict=True))
        program_of = cache(lambda trial: compile_plan(history.plan(trial)).program)
        meet = partial(time_in_turns, group, self.workload, program_of, deadline)
        meeting = None
        try:
            group.ensure_started()
            for meeting in contest(known, list(self._favourites)[: LEADERS // 2], meet):
                self.writer.revise(meeting.columns)
            if not meeting:
                return
            self.writer.settle(meeting.winner)
            best = ranked(self.writer.results).iloc[0]
            in_time = time.monotonic() + 4 * best["step_ms"] / 1e3 < deadline
            if in_time and not history.note(f"timeline:{best['trial']}"):
                program = program_of(best["trial"])
                set_up(group, self.workload, program)
                group.time(1)
                self._keep_timeline(best["trial"], program, group.profile())
        except DeviceFault as error:
            logger.warning("the leaders could not be timed again: %s", error)
