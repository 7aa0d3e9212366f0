"""The record of a run's finished trials: an Optuna study in SQLite, which one process writes.

A trial is added in one transaction, so a kill leaves it whole or absent.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from opgraph.errors import RunError
from opgraph.ir.graph import Graph
from opgraph.serialize import Json, graph_from_json, graph_to_json
from strategy.plan import Plan, plan_from_json, plan_to_json

STUDY_NAME = "shardtune"


@dataclass(frozen=True)
class Record:
    key: str
    value: float | None
    """Milliseconds per step; infinite if the plan does not fit, None if it failed or is wrong."""
    row: Json
    """Its line in the results."""
    excess_bytes: int = 0
    params: dict[str, Any] = field(default_factory=dict)
    distributions: dict[str, Any] = field(default_factory=dict)

    def as_trial(self, **attrs: Any) -> FrozenTrial:
        return optuna.trial.create_trial(
            state=TrialState.FAIL if self.value is None else TrialState.COMPLETE,
            value=self.value,
            params=self.params,
            distributions=self.distributions,
            constraints={"memory": self.excess_bytes},
            user_attrs={
                "key": self.key,
                "row": self.row,
                "excess_bytes": self.excess_bytes,
                **attrs,
            },
        )


def _storage(path: Path) -> optuna.storages.RDBStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url = URL.create("sqlite", database=str(path.absolute())).render_as_string()
    return optuna.storages.RDBStorage(url, engine_kwargs={"poolclass": NullPool})


class History:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise RunError(f"'{path}' is missing.")
        try:
            self._storage = _storage(path)
            self._study = self._storage.get_study_id_from_name(STUDY_NAME)
        except (SQLAlchemyError, KeyError, optuna.exceptions.StorageInternalError) as error:
            raise RunError(f"'{path}' is damaged, or is not a shardtune study.") from error
        self._graphs: dict[str, Graph] = {}

    @classmethod
    def create(cls, path: Path) -> History:
        draft = path.with_name(f".{path.name}.tmp")
        draft.unlink(missing_ok=True)
        optuna.create_study(storage=_storage(draft), study_name=STUDY_NAME, direction="minimize")
        draft.replace(path)
        return cls(path)

    def append(self, record: Record, plan: Plan, operators: Json) -> None:
        """`operators` has lists with an entry for each node of the plan."""
        stored = {"graph": self._store_graph(plan.graph), **plan_to_json(plan)}
        trial = record.as_trial(plan=stored, operators=operators)
        self._storage.create_new_trial(self._study, trial)

    def records(self) -> list[Record]:
        return [
            Record(
                trial.user_attrs["key"],
                trial.value,
                trial.user_attrs["row"],
                trial.user_attrs["excess_bytes"],
                trial.params,
                trial.distributions,
            )
            for trial in self._storage.get_all_trials(self._study, deepcopy=False)
        ]

    def plan(self, trial: int) -> Plan:
        stored = self._attrs(trial)["plan"]
        name = stored["graph"]
        if name not in self._graphs:
            self._graphs[name] = graph_from_json(self.note(name))
        return plan_from_json(stored, self._graphs[name])

    def operators(self, trial: int) -> Json:
        return self._attrs(trial)["operators"]

    def set_note(self, name: str, data: Any) -> None:
        """Store something beside the trials, replacing what had that name."""
        self._storage.set_study_user_attr(self._study, name, data)

    def note(self, name: str) -> Any:
        return self._storage.get_study_user_attrs(self._study).get(name)

    def _attrs(self, trial: int) -> Json:
        # SQLite would take a numpy integer, as a DataFrame gives it, for bytes.
        found = self._storage.get_trial_id_from_study_id_trial_number(self._study, int(trial))
        return self._storage.get_trial_user_attrs(found)

    def _store_graph(self, graph: Graph) -> str:
        """Plans keep the graph that they were made for. It is stored once, under its hash."""
        for name, known in self._graphs.items():
            if known is graph:
                return name
        data = graph_to_json(graph)
        name = f"graph:{hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]}"
        self.set_note(name, data)
        self._graphs[name] = graph
        return name
