"""Decides how many steps a trial is timed for, by successive halving."""

from __future__ import annotations

from math import inf

import numpy as np
import optuna
from optuna.trial import TrialState

from runtime.group import DeviceGroup
from shardtune.trials.timing.steps import Steps

_FIRST_RUNG_SECONDS, _GROWTH, _RUNGS = 0.04, 3, 3
"""A plan is timed for 0.04 s. If it goes on, it has 0.12 s in all, and then 0.36 s."""
_FEWEST, _FEWEST_IF_PROMOTED, _MOST = 2, 3, 100
"""Timed steps."""
_CLEARLY_SLOW = 1.25
_COLD_SECONDS = 0.1
"""Caches and the allocator take a few short steps to settle. If the first steps together take less
than this, they do not count."""


def steps_within(budget: float, seconds: float, fewest: int) -> int:
    return int(np.clip(budget / max(seconds, 1e-9), fewest, _MOST))


class StepBudget:
    """Only the fastest third of the plans at a rung go on to the next. Optuna's pruner decides
    that, in a study of its own, which several threads may share."""

    def __init__(self, best_seconds: float = inf) -> None:
        """`best_seconds` is from the run's earlier trials."""
        pruner = optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=_GROWTH)
        self._study = optuna.create_study(sampler=optuna.samplers.RandomSampler(), pruner=pruner)
        self._best_seconds = best_seconds

    def time(self, group: DeviceGroup) -> Steps:
        """Time the job that the group holds and has taken a step with."""
        trial, steps = self._study.ask(), Steps.take(group, _FEWEST)
        if steps.seconds.sum() < _COLD_SECONDS:
            steps = Steps.take(group, _FEWEST_IF_PROMOTED, warm_up=1)
        for rung in range(_RUNGS):
            resource = _GROWTH**rung
            fewest = _FEWEST_IF_PROMOTED if rung else _FEWEST
            wanted = steps_within(_FIRST_RUNG_SECONDS * resource, steps.estimate, fewest)
            if wanted > len(steps):
                steps += Steps.take(group, wanted - len(steps))
            trial.report(steps.estimate, resource)
            if trial.should_prune() or steps.estimate > _CLEARLY_SLOW * self._best_seconds:
                break
        self._study.tell(trial, state=TrialState.PRUNED)
        if steps.is_disturbed:  # A short disturbance may be over by now.
            steps += Steps.take(group, _FEWEST)
        self._best_seconds = min(self._best_seconds, steps.estimate)
        return steps
