"""The record of a run's finished trials, in tables of `study.db` that do not depend on Optuna's.

`shardtune_trials` has a row per trial, and `shardtune_notes` holds graphs, timelines and timings
by name. A trial is added in one transaction, so a kill leaves it whole or absent.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from opgraph.ir.graph import Graph
from opgraph.serialize import Json, graph_from_json, graph_to_json
from shardtune.storage.runs.database import Database
from strategy.plan import Plan, plan_from_json, plan_to_json

RETIMED = "retimed"
"""The note with the columns that replace those of a trial's row, by its number as text."""
WHOLE_MODEL = "whole-model"
"""The note with the graph of the model as it was imported, if the run's plans are shortened."""
RETIMING = "retiming"
"""The note that says how many `trials` there were at the last race, its `winner`, the trials
that were `tied` with it, and any cause for `doubt`. Runs of format 1 lack the last two."""
STOPPED = "stopped"
"""The note that says after how many `trials` a search stopped by itself, and for what `reason`."""
CORRECTIONS = "corrections"
"""The note with what the cost model has learned."""


@dataclass(frozen=True)
class Record:
    """A finished trial, without its plan."""

    key: str
    """Equal for trials that would run the same program."""
    value: float | None
    """Milliseconds per step; infinite if the plan does not fit, None if it failed or is wrong."""
    row: Json
    """Its line in the results."""
    excess_bytes: int = 0
    """How far its peak memory is above the limit."""
    params: dict[str, Any] = field(default_factory=dict)
    distributions: dict[str, BaseDistribution] = field(default_factory=dict)

    def as_trial(self) -> FrozenTrial:
        return optuna.trial.create_trial(
            state=TrialState.FAIL if self.value is None else TrialState.COMPLETE,
            value=self.value,
            params=self.params,
            distributions=self.distributions,
            constraints={"memory": self.excess_bytes},
            user_attrs={"key": self.key, "row": self.row, "excess_bytes": self.excess_bytes},
        )


def _distributions(stored: str) -> dict[str, BaseDistribution]:
    described = json.loads(stored).items()
    return {name: json_to_distribution(json.dumps(each)) for name, each in described}


class History:
    """Reads and adds the trials of a run, their plans, and the notes that are kept beside them."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._graphs: dict[str, Graph] = {}

    def append(self, record: Record, plan: Plan, operators: Json) -> None:
        """`operators` has the times of the plan's nodes, and the outline of its step."""
        stored = {"graph": self._store_graph(plan.graph), **plan_to_json(plan)}
        distributions = {
            name: json.loads(distribution_to_json(each))
            for name, each in record.distributions.items()
        }
        texts = list(map(json.dumps, (record.row, record.params, distributions, stored, operators)))
        with self.database.writing() as db:
            db.execute(
                "INSERT INTO shardtune_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [record.row["trial"], record.key, record.value, int(record.excess_bytes), *texts],
            )

    def records(self) -> list[Record]:
        with self.database.reading() as db:
            found = db.execute(
                "SELECT key, value, result, excess_bytes, params, distributions "
                "FROM shardtune_trials ORDER BY number"
            )
            return [
                Record(key, value, json.loads(row), excess, json.loads(params), _distributions(of))
                for key, value, row, excess, params, of in found
            ]

    def plan(self, trial: int) -> Plan:
        stored = self._cell("plan", trial)
        name = stored["graph"]
        if name not in self._graphs:
            self._graphs[name] = graph_from_json(self.note(name))
        return plan_from_json(stored, self._graphs[name])

    def operators(self, trial: int) -> Json:
        return self._cell("operators", trial)

    def steps(self, trial: int) -> list[list[Json]]:
        """Every timed step, in a list for each time that the plan was timed."""
        return self.note(f"steps:{trial}") or []

    def set_steps(self, trial: int, turns: list[list[Json]]) -> None:
        self.set_note(f"steps:{trial}", turns)

    def add_steps(self, trial: int, turns: list[list[Json]]) -> None:
        self.set_steps(trial, (self.steps(trial) or [[]]) + turns)

    def set_note(self, name: str, data: Any) -> None:
        """Store something beside the trials, replacing what had that name."""
        text = json.dumps(data)
        with self.database.writing() as db:
            db.execute("INSERT OR REPLACE INTO shardtune_notes VALUES (?, ?)", [name, text])

    def note(self, name: str) -> Any:
        """None if there is no note of that name."""
        with self.database.reading() as db:
            found = db.execute("SELECT data FROM shardtune_notes WHERE name = ?", [name]).fetchone()
            return found and json.loads(found[0])

    def _cell(self, column: str, trial: int) -> Json:
        query = f"SELECT {column} FROM shardtune_trials WHERE number = ?"
        with self.database.reading() as db:
            # SQLite would take a numpy integer, as a DataFrame gives it, for bytes.
            [(text,)] = db.execute(query, [int(trial)])
            return json.loads(text)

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
