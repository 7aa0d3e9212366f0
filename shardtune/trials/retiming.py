"""The end of a search: times disturbed trials again, and races the fastest plans.

The least of many noisy timings is biased, so the winner is chosen by fresh ones.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add

import pandas as pd

from opgraph.deadline import TimeIsUp, time_limit
from opgraph.ir.job import Job
from passes.compile import Compiled
from runtime.group import DeviceFault, DeviceGroup
from shardtune.models.workload import Workload
from shardtune.storage.runs.results import complexity, quiet_ms, ranked
from shardtune.storage.runs.writer import RunWriter
from shardtune.trials.measure import PROFILED_STEPS
from shardtune.trials.profiles import timeline_of
from shardtune.trials.rows import timing_columns
from shardtune.trials.timing.race import Race
from shardtune.trials.timing.step_budget import steps_within
from shardtune.trials.timing.steps import Steps
from strategy.plan import Plan

LEADERS = 4
"""How many plans a race begins with."""
_CLOSE = 1.15
"""A plan within this factor of the fastest might be the faster one."""
_MOST_RACES = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10
_RACE_SECONDS = 3.0
"""A race that is not decided after the fewest rounds goes on for this long in all. Turns that
are repeated do not count."""
_TURN_SECONDS = 0.1
_STEPS_FOR_A_MEDIAN = 3
_PATIENCE_SECONDS = 10.0
"""For how long, in all, disturbed turns are repeated in the hope that the machine calms down."""

logger = logging.getLogger(__name__)


def entrants(known: pd.Series, fastest_predicted: Sequence[int]) -> list[int]:
    """The fastest measured and the fastest predicted plans, which may have been timed at a bad
    moment. `known` has the milliseconds by trial."""
    top, *close = known[known <= _CLOSE * known.min()].sort_values(kind="stable").index
    return list(map(int, dict.fromkeys([top, *fastest_predicted, *close])))[:LEADERS]


class Retiming:
    """Times plans of a run in turns on one group of devices, and writes what it finds."""

    def __init__(
        self,
        group: DeviceGroup,
        workload: Workload,
        writer: RunWriter,
        compile_plan: Callable[[Plan], Compiled],
        deadline: float,
    ) -> None:
        assert writer.history
        self._group, self._workload, self._deadline = group, workload, deadline
        self._writer, self._history = writer, writer.history
        self._job_of = cache(lambda trial: compile_plan(self._history.plan(trial)).job)
        self._patience = _PATIENCE_SECONDS

    def run(self, fastest_predicted: Sequence[int]) -> None:
        try:
            with time_limit(self._deadline):
                self._group.ensure_started()
            self._time_disturbed_trials()
            self._find_winner(fastest_predicted)
            self._keep_timeline(int(self._board.index[0]))
        except TimeIsUp:
            logger.info("there was no time to time the fastest plans again")
        except DeviceFault as error:
            logger.warning("the fastest plans could not be timed again: %s", error)

    @property
    def _board(self) -> pd.DataFrame:
        return ranked(self._writer.results)

    def _time_disturbed_trials(self) -> None:
        """The fastest come first. If the machine is still busy, the rest stay as they are."""
        board = self._board
        for trial in quiet_ms(board[board["disturbed"]]).sort_values().index:
            steps = self.turn(trial, fewest=2)
            self._store({trial: [steps]})
            if steps.is_disturbed:
                return

    def _find_winner(self, fastest_predicted: Sequence[int]) -> None:
        """Plans whose first timings are ahead of the winner's fresh ones race against it next."""
        trials, raced = entrants(quiet_ms(self._board), fastest_predicted), set[int]()
        for _ in range(_MOST_RACES):
            race, board = self.race(trials), self._board
            winner = self._settle(race, board)
            raced.update(trials)
            known = quiet_ms(board).sort_values()
            ahead = [t for t in known.index[known < known[race.remaining].min()] if t not in raced]
            if not ahead:
                return
            trials = [winner, *ahead[:LEADERS], *(t for t in race.remaining if t != winner)]
            trials = trials[: LEADERS + 1]

    def _settle(self, race: Race, board: pd.DataFrame) -> int:
        """Name the winner of a race, and note what makes that doubtful."""
        winner = race.winner({t: complexity(row) for t, row in board.iterrows()}.__getitem__)
        left = board.loc[race.remaining]
        if not self._deadline and race.rounds < _FEWEST_ROUNDS:
            self._writer.settle(winner, [winner], "time ran out while the fastest plans raced")
        elif left["disturbed"].any():
            # A disturbed plan's true time is a guess, so a quiet one that measured less goes first.
            quiet = left["step_ms"][~left["disturbed"]]
            if left["disturbed"][winner] and quiet.min() < left["step_ms"][winner]:
                winner = int(quiet.idxmin())
            doubt = "the machine was busy while the fastest plans raced"
            self._writer.settle(winner, race.remaining, doubt)
        else:
            self._writer.settle(winner, race.remaining)
        return winner

    def race(self, trials: Sequence[int]) -> Race:
        """If time runs out, the whole rounds count. Without one it raises `TimeIsUp`."""
        race, start, patience = Race(trials), time.monotonic(), self._patience
        turns: dict[int, list[Steps]] = {trial: [] for trial in trials}

        def seconds_of(trial: int) -> float:
            turns[trial].append(self.turn(trial, fewest=1 if trials[1:] else 3))
            return turns[trial][-1].estimate

        try:
            race.run_round(seconds_of)
            while race.rounds < _MOST_ROUNDS and not race.is_decided:
                spent = time.monotonic() - start - (patience - self._patience)
                if race.rounds >= _FEWEST_ROUNDS and spent > _RACE_SECONDS:
                    break
                race.run_round(seconds_of)
        except TimeIsUp:
            if not race.rounds:
                raise
            self._deadline = 0  # The devices may be in the middle of a step.
        self._store(turns)
        return race

    def turn(self, trial: int, fewest: int) -> Steps:
        """Load a plan, and time a few steps after one that does not count."""
        seconds = quiet_ms(self._writer.results)[trial] / 1e3
        count = steps_within(_TURN_SECONDS, seconds, fewest)
        if time.monotonic() + (count + 2) * seconds > self._deadline:
            raise TimeIsUp
        with time_limit(self._deadline):
            start = time.monotonic()
            self._set_up(self._job_of(trial))
            # Where loading takes longer than the steps, a few more of them cost little.
            count = max(count, min(_STEPS_FOR_A_MEDIAN, int((time.monotonic() - start) / seconds)))
            steps = Steps.take(self._group, count, warm_up=1)
            while steps.is_disturbed and self._patience > 0:
                start = time.monotonic()
                steps = Steps.take(self._group, count)
                self._patience -= time.monotonic() - start
        return steps

    def _set_up(self, job: Job) -> None:
        assert self._workload.inputs is not None
        if self._group.job is not job:
            self._group.load(job, self._workload.step.weights)
            self._group.feed(self._workload.inputs, self._workload.step.sizes)

    def _store(self, turns: dict[int, list[Steps]]) -> None:
        """Fresh figures replace a row's, unless they are disturbed and the row's are not."""
        was_disturbed, columns = self._writer.results["disturbed"], {}
        for trial, each in turns.items():
            self._history.add_steps(trial, [steps.to_json() for steps in each])
            steps = reduce(add, each)
            if len(steps) > 1 and (was_disturbed[trial] or not steps.is_disturbed):
                columns[trial] = timing_columns(steps) | {"retimed": True}
        self._writer.revise(columns)

    def _keep_timeline(self, trial: int) -> None:
        if not self._history.note(f"timeline:{trial}"):
            self.turn(trial, PROFILED_STEPS)
            with time_limit(self._deadline):
                profiles = self._group.profile(PROFILED_STEPS)
            timeline = timeline_of(self._job_of(trial).program, profiles)
            self._history.set_note(f"timeline:{trial}", timeline)
