"""The formats of a run, and the steps that upgrade `study.db` from each format to the next.

To change the format, append a step to `_STEPS`. A step uses plain SQL and JSON, never today's
classes or Optuna, so that it keeps its meaning while they change. A new option, result column or
JSON field with a default needs no new format.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable
from typing import Any

from shardtune.storage.runs.folded_plans import list_repeated_layers
from shardtune.storage.runs.unsafe_sums import reduce_unsafe_sums

_TABLES_OF_FORMAT_2 = (
    """CREATE TABLE shardtune_trials (
        number INTEGER PRIMARY KEY,
        key TEXT NOT NULL,
        value REAL,
        excess_bytes INTEGER NOT NULL,
        result TEXT NOT NULL,
        params TEXT NOT NULL,
        distributions TEXT NOT NULL,
        plan TEXT NOT NULL,
        operators TEXT NOT NULL
    )""",
    "CREATE TABLE shardtune_notes (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
)


def _parameter_value(stored: float, distribution: str) -> Any:
    """Optuna stores every parameter as a float, and a category as its index."""
    described = json.loads(distribution)
    if described["name"] == "CategoricalDistribution":
        return described["attributes"]["choices"][int(stored)]
    return int(stored) if described["name"] == "IntDistribution" else stored


def _own_tables(db: sqlite3.Connection) -> None:
    """Format 1 kept everything in the user attributes of an Optuna study. Move it to our tables."""
    [(study,)] = db.execute("SELECT study_id FROM studies WHERE study_name = 'shardtune'")
    for statement in _TABLES_OF_FORMAT_2:
        db.execute(statement)
    trials = db.execute(
        "SELECT trial_id, number, value, value_type FROM trials "
        "LEFT JOIN trial_values USING (trial_id) WHERE study_id = ?",
        [study],
    ).fetchall()
    for trial, number, value, value_type in trials:
        of_trial = f"WHERE trial_id = {trial:d}"
        attrs = dict(db.execute(f"SELECT key, value_json FROM trial_user_attributes {of_trial}"))
        params = db.execute(
            f"SELECT param_name, param_value, distribution_json FROM trial_params {of_trial} "
            "ORDER BY param_id"
        ).fetchall()
        db.execute(
            "INSERT INTO shardtune_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                number,
                json.loads(attrs["key"]),
                float("inf") if value_type == "INF_POS" else value,
                json.loads(attrs["excess_bytes"]),
                attrs["row"],
                json.dumps({name: _parameter_value(*stored) for name, *stored in params}),
                json.dumps({name: json.loads(distribution) for name, _, distribution in params}),
                attrs["plan"],
                attrs["operators"],
            ],
        )
        db.execute(f"DELETE FROM trial_user_attributes {of_trial} AND key IN ('plan', 'operators')")
    notes = (
        f"FROM study_user_attributes WHERE study_id = {study:d} AND "
        "(key IN ('retimed', 'contest') OR key GLOB 'graph:*' OR key GLOB 'timeline:*')"
    )
    db.execute(f"INSERT INTO shardtune_notes SELECT key, value_json {notes}")
    db.execute(f"DELETE {notes}")
    db.execute("UPDATE shardtune_notes SET name = 'retiming' WHERE name = 'contest'")


def _corrected_plans(db: sqlite3.Connection) -> None:
    reduce_unsafe_sums(db)
    list_repeated_layers(db)


_STEPS: tuple[Callable[[sqlite3.Connection], None], ...] = (_own_tables, _corrected_plans)
"""The first upgrades format 1 to format 2, and so on."""

FORMAT = len(_STEPS) + 1
"""The format that is written: of a run folder as a whole, and of a plan file."""


def format_of(db: sqlite3.Connection) -> int:
    """The database states its own format, since it cannot change at one instant with `run.json`."""
    return db.execute("PRAGMA user_version").fetchone()[0] or 1


def upgrade(db: sqlite3.Connection) -> None:
    """Take the steps that remain. The caller holds a transaction, so all happen or none does."""
    if steps := _STEPS[format_of(db) - 1 :]:
        for step in steps:
            step(db)
        db.execute(f"PRAGMA user_version = {FORMAT}")


def create_tables(db: sqlite3.Connection) -> None:
    """Make the empty tables of today's format."""
    for statement in _TABLES_OF_FORMAT_2:
        db.execute(statement)
    db.execute("PRAGMA user_version = 2")
    upgrade(db)
