"""What a search learns from a finished trial: corrections to the cost model, and a value."""

from __future__ import annotations

from math import inf

from opgraph.serialize import Json
from shardtune.planner.predict import Candidate
from shardtune.storage.runs.trials import CORRECTIONS, History
from shardtune.trials.result import StartedTrial, Status, TrialResult
from shardtune.trials.retiming import LEADERS
from strategy.cost.model import CostModel

_SAME_MACHINE = ("processor", "threads_per_device", "hosts", "devices_per_core")
"""Timed calls carry over to a later search only if these facts about its devices are the same."""


def objective(started: StartedTrial, result: TrialResult) -> float | None:
    """The milliseconds that the sampler is told, or None for a failed trial."""
    match result.status:
        case Status.OK:
            assert result.measured
            return result.measured.steps.estimate * 1e3
        case Status.PREDICTED:
            return started.predicted.seconds * 1e3
        case Status.OVER_MEMORY:  # it needs a value, since TPE ignores failed trials' constraints
            return inf
        case Status.MISMATCH | Status.FAILED:
            return None


class Learner:
    """Corrects the cost model by measurements, and tracks which trials it then predicts fastest."""

    def __init__(self, cost: CostModel, history: History, hardware: Json) -> None:
        """It goes on from what the run's earlier searches learned on such `hardware`."""
        self._cost, self._history = cost, history
        self._fastest: dict[int, Candidate] = {}
        self._machine = [hardware.get(name) for name in _SAME_MACHINE]
        self._figures = repr(cost.hardware)
        if (known := history.note(CORRECTIONS)) and known["machine"] == self._machine:
            cost.corrections.restore(known, with_ratios=known["figures"] == self._figures)

    @property
    def fastest_predicted(self) -> list[int]:
        """A few of the trials that ran correctly, fastest first."""
        return list(self._fastest)

    def learn(
        self, trial: int, candidate: Candidate, result: TrialResult, node_seconds: list[float]
    ) -> None:
        assert result.measured
        if not (steps := result.measured.steps).is_disturbed:
            self._cost.learn(candidate.job, candidate.costs, node_seconds, steps.estimate)
            where = {"machine": self._machine, "figures": self._figures}
            self._history.set_note(CORRECTIONS, where | self._cost.corrections.to_json())
        if result.status is Status.OK:
            known = {**self._fastest, trial: candidate}
            ordered = sorted(known, key=lambda each: known[each].predict(self._cost).seconds)
            self._fastest = {each: known[each] for each in ordered[:LEADERS]}
