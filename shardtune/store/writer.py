"""Writes a run folder, and protects one that holds another search."""

from __future__ import annotations

import errno
import json
import logging
import os
import secrets
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from opgraph.errors import OptionError, RunError, RunFault
from opgraph.serialize import Json, graph_to_json
from runtime.system.janitor import removing
from shardtune.common.files import PathLike, user_path, write_atomically
from shardtune.store.identity import differences
from shardtune.store.reader import (
    BEST_PLAN,
    DESCRIPTION,
    FORMAT,
    RESULTS,
    STUDY,
    RunFolder,
    frame_of,
)
from shardtune.store.remote import RemoteFolder, is_uri
from shardtune.store.results import ranked
from shardtune.store.trials import History, Record
from strategy.plan import Plan, plan_to_json

logger = logging.getLogger(__name__)


def _is_full_disk(error: BaseException | None) -> bool:
    """Optuna and SQLAlchemy each wrap SQLite's error in one of their own."""
    if isinstance(error, sqlite3.Error):
        return error.sqlite_errorcode == sqlite3.SQLITE_FULL
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return error is not None and _is_full_disk(error.__cause__)


class RunWriter:
    """The one writer of a run. A kill at any moment leaves every file whole."""

    def __init__(self, path: Path, description: Json, remote: RemoteFolder | None = None) -> None:
        """With a `remote`, `path` is its local copy."""
        self.path, self.description, self._remote = path, description, remote
        self.name = name = remote.name if remote else str(path)
        self.history: History | None = None
        self.records: list[Record] = []
        self.retimed: Json = {}
        """Columns that replace those of a trial's row, by its number as text."""
        self._best: int | None = None
        self._begun = False
        if (path / DESCRIPTION).exists():
            stored = RunFolder(path, name)
            self._check_same(stored.description)
            self.description = stored.description | {"model": description["model"]}
            self.history = stored.history
            self.records, self.retimed = self.history.records(), self.history.note("retimed") or {}
            for draft in path.glob(".*.tmp"):
                draft.unlink()
            return
        files = remote.names() if remote else [file.name for file in path.iterdir()]
        if any(not file.startswith(".") and file != STUDY for file in files):
            raise RunError(f"'{name}' is not empty and is not a run folder. Choose another --out.")
        if (path / STUDY).exists() and History(path / STUDY).records():
            raise RunError(f"'{name}' has trials but no {DESCRIPTION}. Choose another --out.")

    def _check_same(self, stored: Json) -> None:
        if changes := differences(stored["identity"], self.description["identity"]):
            raise RunError(
                f"'{self.name}' holds another search: {'; '.join(changes)}. "
                "Choose another --out, or repeat the earlier options to continue it."
            )

    def begin(self, **facts: object) -> None:
        """Make the folder a run, or bring an interrupted one's files up to date."""
        self.history = self.history or History.create(self.path / STUDY)
        self.description |= facts
        self._begun = True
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
        for trial, each in columns.items():
            self.retimed.setdefault(str(trial), {}).update(each)
        self.history.set_note("retimed", self.retimed)
        self._publish()

    def settle(self, winner: int) -> None:
        """Note who won when the leaders of the trials so far were timed again."""
        assert self.history
        self.history.set_note("contest", {"trials": len(self.records), "winner": int(winner)})

    @property
    def is_settled(self) -> bool:
        """Whether there are no leaders left to time again."""
        contest = self.history.note("contest") if self.history else None
        timed = any(record.row["status"] == "ok" for record in self.records)
        return not timed or bool(contest and contest["trials"] == len(self.records))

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
        try:
            self._upload()
        except OSError as error:
            logger.warning("the run could not be uploaded, and will be tried again: %s", error)

    def finish(self) -> None:
        """Upload what is left. If that fails, the local copy is the only record, so it is kept."""
        try:
            if self._begun:
                self._upload()
        except (OSError, RunError, KeyboardInterrupt) as error:
            kept = self.path.rename(f"{self.path}-kept")
            raise RunFault(
                f"the run could not be uploaded to '{self.name}': "
                f"{str(error).rstrip('.') or 'interrupted'}. It is kept in '{kept}'. "
                "Copy those files to the URI, or give that folder as --out."
            ) from error

    def _upload(self) -> None:
        """The record goes first, so that nothing that is up is ahead of it."""
        if self._remote:
            first = [self.path / STUDY, self.path / DESCRIPTION]
            self._remote.upload(first + sorted(set(self.path.glob("[!.]*")) - set(first)))


def check_outlives_job(out: PathLike | None) -> None:
    """A Ray job runs in a temporary copy of its working folder."""
    lasting = out is not None and (is_uri(out) or user_path(out).is_absolute())
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not lasting:
        raise OptionError(
            "inside a Ray job, a run in a relative folder would vanish with the job. Give --out a "
            "URI such as s3://bucket/run, or an absolute path on a disk that outlives the job."
        )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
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
        yield
    finally:
        lock.release()


@contextmanager
def writing(location: PathLike, description: Json) -> Iterator[RunWriter]:
    """Lock a run folder, and check that it is new or holds this very search."""
    remote = RemoteFolder(str(location)) if is_uri(location) else None
    copy = Path(tempfile.gettempdir(), f"shardtune-run-{secrets.token_hex(8)}")
    path = copy if remote else user_path(location)
    with ExitStack() as stack:
        if remote:
            stack.enter_context(remote.leased())
            stack.enter_context(removing([copy]))
            copy.mkdir(mode=0o700)
            remote.download(copy, [DESCRIPTION, STUDY])
        else:
            stack.enter_context(_locked(path))
        writer = RunWriter(path, {"format": FORMAT} | description, remote)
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
