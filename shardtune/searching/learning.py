"""What a search learns from a finished trial: corrections to the cost model, and a value."""

from __future__ import annotations

from math import inf

from shardtune.planning.predict import Candidate
from shardtune.searching.result import StartedTrial, Status, TrialResult
from shardtune.searching.retiming import LEADERS
from strategy.cost.model import CostModel


def objective(started: StartedTrial, result: TrialResult) -> float | None:
    """The milliseconds that the sampler is told, or None for a failed trial."""
    match result.status:
        case Status.OK:
            assert result.measured
            return result.measured.timing.median * 1e3
        case Status.PREDICTED:
            return started.predicted.seconds * 1e3
        case Status.OVER_MEMORY:  # it needs a value, since TPE ignores failed trials' constraints
            return inf
        case Status.MISMATCH | Status.FAILED:
            return None


class Learner:
    """Corrects the cost model by measurements, and tracks which trials it then predicts fastest."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._fastest: dict[int, Candidate] = {}

    @property
    def fastest_predicted(self) -> list[int]:
        """A few of the trials that ran correctly, fastest first."""
        return list(self._fastest)

    def learn(
        self, trial: int, candidate: Candidate, result: TrialResult, node_seconds: list[float]
    ) -> None:
        assert result.measured
        self._cost.learn(
            candidate.job, candidate.costs, node_seconds, result.measured.timing.median
        )
        if result.status is Status.OK:
            known = {**self._fastest, trial: candidate}
            ordered = sorted(known, key=lambda each: known[each].predict(self._cost).seconds)
            self._fastest = {each: known[each] for each in ordered[:LEADERS]}
