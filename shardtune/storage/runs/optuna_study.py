"""The Optuna study in `study.db`: a copy of the trials, for Optuna's plots and dashboard.

shardtune never reads a trial from it, so a run does not depend on Optuna's schema.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from sqlalchemy.pool import NullPool

from shardtune.storage.runs.database import connect
from shardtune.storage.runs.trials import Record

STUDY_NAME = "shardtune"

logger = logging.getLogger(__name__)


def compatible(first: BaseDistribution, second: BaseDistribution) -> bool:
    """Whether Optuna allows both under one name. It does not if categories differ, for example."""
    try:
        check_distribution_compatibility(first, second)
    except ValueError:
        return False
    return True


def open_study(path: Path) -> optuna.Study:
    """Create the study if it is missing. Raises RuntimeError if its schema is not Optuna's own."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The path stays out of the URL, in which Optuna and SQLAlchemy give `{}` and `?` a meaning.
    engine = {"creator": partial(connect, path, "rwc"), "poolclass": NullPool}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=engine)
    return optuna.create_study(
        storage=storage, study_name=STUDY_NAME, direction="minimize", load_if_exists=True
    )


class OptunaCopy:
    """Keeps the study up to date. After a kill it may lack a trial, which the next update adds."""

    def __init__(self, path: Path) -> None:
        self._study: optuna.Study | None = None
        self._seen = self._copied = 0
        self._meanings: dict[str, list[BaseDistribution]] = {}
        try:
            self._study = open_study(path)
            self._copied = len(self._study.get_trials(deepcopy=False))
        except RuntimeError as error:
            logger.warning(
                "the search goes on, but Optuna's tools will not see its new trials until Optuna "
                "can open %s. It says: %s",
                path.name,
                error,
            )

    def update(self, records: Sequence[Record]) -> None:
        """`records` are all of the run's trials."""
        for record in records[self._seen :]:
            renamed = self._with_distinct_names(record)
            if self._study and self._seen >= self._copied:
                self._study.add_trial(renamed.as_trial())
            self._seen += 1

    def _with_distinct_names(self, record: Record) -> Record:
        """A parameter whose choices have changed during the run becomes `name (2)`, and so on."""
        names = {}
        for name, distribution in record.distributions.items():
            known = self._meanings.setdefault(name, [])
            if not any(compatible(each, distribution) for each in known):
                known.append(distribution)
            index = next(i for i, each in enumerate(known) if compatible(each, distribution))
            names[name] = f"{name} ({index + 1})" if index else name
        return replace(
            record,
            params={names[name]: value for name, value in record.params.items()},
            distributions={names[name]: each for name, each in record.distributions.items()},
        )
