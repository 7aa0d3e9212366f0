"""A sampler that can continue a run whose parameters had other choices than they have today."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from shardtune.storage.runs.trials import Record


class ResumingTPESampler(TPESampler):
    """TPE fails on an earlier value that is no longer valid. Such a parameter is drawn at random.

    That happens when another version of shardtune, or other hardware, offers other choices.
    """

    def __init__(self, history: Sequence[Record], seed: int, **options: Any) -> None:
        super().__init__(seed=seed, multivariate=False, **options)
        self._stored_params = [record.params for record in history]
        self._at_random = RandomSampler(seed)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        arguments = study, trial, param_name, param_distribution
        try:
            for value in {each[param_name] for each in self._stored_params if param_name in each}:
                param_distribution.to_internal_repr(value)
        except ValueError:
            return self._at_random.sample_independent(*arguments)
        return super().sample_independent(*arguments)
