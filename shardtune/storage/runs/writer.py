"""Writes a run folder, and protects one that holds another search."""

from __future__ import annotations

import errno
import json
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from opgraph.errors import RunError, RunFault
from opgraph.serialize import Json, graph_to_json
from shardtune.common.files import PathLike, is_uri, user_path, write_atomically
from shardtune.storage.location import locate, reporting
from shardtune.storage.locks import exclusive
from shardtune.storage.runs.database import Database, connect
from shardtune.storage.runs.identity import differences
from shardtune.storage.runs.migrations import FORMAT, create_tables
from shardtune.storage.runs.optuna_study import OptunaCopy, open_study
from shardtune.storage.runs.reader import (
    BEST_PLAN,
    DESCRIPTION,
    RESULTS,
    STUDY,
    RunFolder,
    frame_of,
)
from shardtune.storage.runs.results import ranked
from shardtune.storage.runs.trials import RETIMED, RETIMING, STOPPED, History, Record
from shardtune.storage.runs.working_copy import WorkingCopy, working_copy
from strategy.plan import Plan, plan_to_json

logger = logging.getLogger(__name__)


def _is_full_disk(error: BaseException | None) -> bool:
    """Optuna and SQLAlchemy each wrap SQLite's error in one of their own."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return error is not None and _is_full_disk(error.__cause__)


def _create_database(path: Path) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    open_study(draft)
    with closing(connect(draft, "rw")) as db:
        create_tables(db)
    draft.replace(path)


class RunWriter:
    """The one writer of a run. A kill at any moment leaves every file whole.

    Making one only reads and checks the folder. Nothing is written until `begin`.
    """

    def __init__(self, path: Path, description: Json, copy: WorkingCopy | None = None) -> None:
        """For a run at a URI, `path` is the folder of `copy`."""
        self.path, self.description, self._copy = path, description, copy
        self.name = str(copy.stored) if copy else str(path)
        self.history: History | None = None
        self.records: list[Record] = []
        self._retimed: Json = {}
        self._best: int | None = None
        self._begun = False
        if (path / DESCRIPTION).exists():
            self._resume(self.folder())
        else:
            self._check_unused()

    def folder(self) -> RunFolder:
        """A reader of the run as it stands."""
        return RunFolder(self.path, self.name)

    def _resume(self, stored: RunFolder) -> None:
        if changes := differences(stored.identity, self.description["identity"]):
            raise RunError(
                f"'{self.name}' holds another search: {'; '.join(changes)}. "
                "Choose another --out, or repeat the earlier options to continue it."
            )
        model = stored.description["model"] | self.description["model"]
        self.description = stored.description | {"model": model}
        self.history = stored.history
        self.history.database.check()
        self.records, self._retimed = self.history.records(), self.history.note(RETIMED) or {}

    def _check_unused(self) -> None:
        """A search that was killed as it began may have left a database without trials."""
        name, copy = self.name, self._copy
        files = copy.stored.names() if copy else [file.name for file in self.path.iterdir()]
        if any(not file.startswith(".") and file != STUDY for file in files):
            raise RunError(f"'{name}' is not empty and is not a run folder. Choose another --out.")
        if STUDY in files and History(self._open_database()).records():
            raise RunError(f"'{name}' has trials but no {DESCRIPTION}. Choose another --out.")

    def _open_database(self) -> Database:
        return Database(self.path / STUDY, self.name)

    def begin(self, **facts: object) -> None:
        """Make the folder a run, or bring the files of an older or interrupted one up to date."""
        if self.history:
            for draft in self.path.glob(".*.tmp"):
                draft.unlink()
        else:
            _create_database(self.path / STUDY)
            self.history = History(self._open_database())
        self.description |= {**facts, "format": FORMAT}
        # The new format is stated first, so that an older shardtune never opens a newer database.
        write_atomically(self.path / DESCRIPTION, json.dumps(self.description, indent=2).encode())
        self.history.database.make_writable()
        self._begun = True
        self._optuna = OptunaCopy(self.path / STUDY)
        self._publish()

    def add(self, record: Record, plan: Plan, operators: Json) -> None:
        assert self.history
        self.history.append(record, plan, operators)
        self.records.append(record)
        self._publish()

    def revise(self, columns: dict[int, Json]) -> None:
        """Replace the timings of trials that were timed again."""
        assert self.history
        for trial, each in columns.items():
            self._retimed.setdefault(str(trial), {}).update(each)
        self.history.set_note(RETIMED, self._retimed)
        self._publish()

    def settle(self, winner: int, tied: Sequence[int], doubt: str = "") -> None:
        """Note that the fastest of the trials so far have raced, and how that ended."""
        assert self.history
        outcome = {"winner": int(winner), "tied": list(map(int, tied)), "doubt": doubt}
        self.history.set_note(RETIMING, {"trials": len(self.records)} | outcome)
        self._publish()

    def stop(self, reason: str) -> None:
        """Note that the search has seen no use in more trials."""
        assert self.history
        self.history.set_note(STOPPED, {"trials": len(self.records), "reason": reason})

    @property
    def has_stopped(self) -> bool:
        stopped = self.history.note(STOPPED) if self.history else None
        return bool(stopped and stopped["trials"] == len(self.records))

    @property
    def is_settled(self) -> bool:
        """Whether no trial was timed, or none was added since a race that left no doubt."""
        retiming = self.history.note(RETIMING) if self.history else None
        timed = any(record.row["status"] == "ok" for record in self.records)
        is_current = retiming and retiming["trials"] == len(self.records)
        return not timed or bool(retiming and is_current and not retiming.get("doubt"))

    def _publish(self) -> None:
        """Write everything that follows from the record, and upload the run."""
        assert self.history
        self._optuna.update(self.records)
        self.results = frame_of(self.records, self.history)
        write_atomically(self.path / RESULTS, self.results.to_parquet(index=False))
        best = next(iter(ranked(self.results)["trial"]), None)
        if best is not None and best != self._best:
            plan = self.history.plan(best)
            head = {"format": FORMAT, "trial": best, "status": self.records[best].row["status"]}
            data = head | plan_to_json(plan) | {"graph": graph_to_json(plan.graph)}
            write_atomically(self.path / BEST_PLAN, json.dumps(data).encode())
            self._best = best
        if self._copy:
            self._copy.upload()

    def finish(self) -> None:
        if self._copy and self._begun:
            self._copy.finish()


@contextmanager
def writing(location: PathLike, description: Json) -> Iterator[RunWriter]:
    """Lock a run folder, and check that it is new or holds this very search."""
    with ExitStack() as stack:
        stored = locate(location)
        with reporting("write to", stored):
            confirm = stack.enter_context(exclusive(stored, "search", "choose another --out"))
        copy = stack.enter_context(working_copy(stored, confirm)) if is_uri(location) else None
        path = copy.path if copy else user_path(location)
        writer = RunWriter(path, {"format": FORMAT} | description, copy)
        try:
            yield writer
        except BaseException as error:
            try:
                writer.finish()
            except RunError as failure:  # it must not hide why the search ended
                logger.error("%s", failure)
            if not _is_full_disk(error):
                raise
            raise RunFault(
                f"the disk of '{path}' is full. The finished trials are kept: make room, and "
                "the same command continues."
            ) from error
        writer.finish()
