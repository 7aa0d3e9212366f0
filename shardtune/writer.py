"""Writes a run folder, and protects one that holds another search."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from opgraph.errors import RunError
from opgraph.serialize import Json, graph_to_json
from shardtune.files import write_atomically
from shardtune.folder import BEST_PLAN, DESCRIPTION, FORMAT, RESULTS, STUDY, RunFolder, frame_of
from shardtune.results import ranked
from strategy.history import History, Record
from strategy.plan import Plan, plan_to_json


def _flatten(data: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in data.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


class RunWriter:
    """The one writer of a run. A kill at any moment leaves every file whole."""

    def __init__(self, path: Path, description: Json) -> None:
        self.path, self.description = path, description
        self.history: History | None = None
        self.records: list[Record] = []
        self.retimed: Json = {}
        """Columns that replace those of a trial's row, by its number as text."""
        self._best: int | None = None
        if (path / DESCRIPTION).exists():
            stored = RunFolder(path)
            self._check_same(stored.description)
            self.description = stored.description | {"model": description["model"]}
            self.history = stored.history
            self.records, self.retimed = self.history.records(), self.history.note("retimed") or {}
        elif any(not file.name.startswith(".") and file.name != STUDY for file in path.iterdir()):
            raise RunError(f"'{path}' is not empty and is not a run folder. Choose another --out.")
        elif (path / STUDY).exists() and History(path / STUDY).records():
            raise RunError(f"'{path}' has trials but no {DESCRIPTION}. Choose another --out.")

    def _check_same(self, stored: Json) -> None:
        old, new = (_flatten(each["identity"]) for each in (stored, self.description))
        hashes = {"model": "the model or its weights", "inputs": "the inputs"}
        changes = [
            f"{hashes[key]} changed"
            if key in hashes
            else f"{key} was {old.get(key)}, now {new.get(key)}"
            for key in {**old, **new}
            if old.get(key) != new.get(key)
        ]
        if changes:
            raise RunError(
                f"'{self.path}' holds another search: {'; '.join(changes)}. "
                "Choose another --out, or repeat the earlier options to continue it."
            )

    def begin(self, **facts: object) -> None:
        """Make the folder a run, or bring an interrupted one's files up to date."""
        self.history = self.history or History.create(self.path / STUDY)
        self.description |= facts
        write_atomically(self.path / DESCRIPTION, json.dumps(self.description, indent=2).encode())
        self._publish()

    def add(self, record: Record, plan: Plan, operators: Json) -> None:
        assert self.history
        self.history.append(record, plan, operators)
        self.records.append(record)
        self._publish()

    def revise(self, columns: dict[int, Json]) -> None:
        """Replace the timings of trials that were timed again."""
        assert self.history
        self.retimed |= {str(trial): each | {"retimed": True} for trial, each in columns.items()}
        self.history.set_note("retimed", self.retimed)
        self._publish()

    def _publish(self) -> None:
        assert self.history
        self.results = frame_of(self.records, self.retimed)
        write_atomically(self.path / RESULTS, self.results.to_parquet(index=False))
        best = next(iter(ranked(self.results)["trial"]), None)
        if best is not None and best != self._best:
            plan = self.history.plan(best)
            head = {"format": FORMAT, "trial": best, "status": self.records[best].row["status"]}
            data = head | plan_to_json(plan) | {"graph": graph_to_json(plan.graph)}
            write_atomically(self.path / BEST_PLAN, json.dumps(data).encode())
            self._best = best


@contextmanager
def writing(path: Path, description: Json) -> Iterator[RunWriter]:
    """Lock a run folder, and check that it is new or holds this very search."""
    lock = FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise RunError(
            f"another search is writing '{path}'. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise RunError(f"cannot write to '{path}': {error.strerror}.") from error
    try:
        for draft in path.glob(".*.tmp") if (path / DESCRIPTION).exists() else ():
            draft.unlink()
        yield RunWriter(path, json.loads(json.dumps(description)))
    finally:
        lock.release()
