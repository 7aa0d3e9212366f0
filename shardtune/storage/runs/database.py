"""Access to the SQLite file of a run. Reading never changes the file, whatever state it is in."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from opgraph.errors import RunError, RunFault
from shardtune.storage.runs.migrations import FORMAT, format_of, upgrade

_WAIT_SECONDS = 60
"""How long to wait for another process to finish its transaction."""
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,  # a table or a column is missing
    sqlite3.SQLITE_CONSTRAINT,
)


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """`mode` is SQLite's: `ro`, `rw`, or `rwc`, which may create the file."""
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", _WAIT_SECONDS, uri=True)


def newer_format(where: str, version: object) -> RunError:
    return RunError(
        f"'{where}' has format {version}, and this shardtune reads formats up to {FORMAT}. "
        "Upgrade shardtune."
    )


class Database:
    """A run's database, always seen in today's format.

    A file that would have to change before it can be read, because its format is older or a killed
    writer left a transaction to roll back, is read through a temporary copy.
    """

    def __init__(self, path: Path, location: str) -> None:
        """`location` is the run, as errors show it."""
        self.path, self._name = path, f"{path.name} in '{location}'"
        if not path.is_file():
            raise RunError(f"{self._name} is missing.")
        self._copy: Path | None = None
        with self.reading() as db:
            version, page = format_of(db), db.execute("PRAGMA page_size").fetchone()[0]
            # SQLite notices whole pages that are missing, but pads a last page that is cut.
            if version < 1 or (self._copy or path).stat().st_size % page:
                raise self._damaged()
        if version > FORMAT:
            raise newer_format(location, version)
        if version < FORMAT:
            with self._reporting():
                self._copy = self._copy or self._snapshot()
            with self._transaction(self._copy, "rw") as db:
                upgrade(db)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A read transaction. Within it, data that cannot be decoded is reported as damage."""
        with self._reporting():
            if not self._copy and self._is_interrupted():
                self._copy = self._rolled_back()
        with self._transaction(self._copy or self.path, "ro") as db:
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A write transaction: a kill leaves all of it or nothing. Call `make_writable` first."""
        self._copy = None
        with self._transaction(self.path, "rw") as db:
            yield db

    def check(self) -> None:
        """Read every page, so that a damaged file is refused before anything is written."""
        with self.reading() as db:
            if db.execute("PRAGMA quick_check").fetchall() != [("ok",)]:
                raise self._damaged()

    def make_writable(self) -> None:
        """Bring the file itself up to date. Only the holder of the run's lock may do that."""
        with self.writing() as db:
            upgrade(db)

    def _is_interrupted(self) -> bool:
        try:
            with closing(connect(self.path, "ro")) as db:
                format_of(db)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            return True
        return False

    def _temporary_file(self) -> Path:
        folder = tempfile.mkdtemp(prefix="shardtune-study-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder, self.path.name)

    def _snapshot(self) -> Path:
        copy = self._temporary_file()
        with closing(connect(self.path, "ro")) as old, closing(connect(copy, "rwc")) as new:
            old.backup(new)
        return copy

    def _rolled_back(self) -> Path:
        copy = self._temporary_file()
        with suppress(FileNotFoundError):  # a new writer has just rolled it back
            shutil.copyfile(f"{self.path}-journal", f"{copy}-journal")
        shutil.copyfile(self.path, copy)
        with closing(connect(copy, "rw")) as db:
            format_of(db)  # SQLite rolls back on the first read
        return copy

    @contextmanager
    def _transaction(self, path: Path, mode: str) -> Iterator[sqlite3.Connection]:
        with self._reporting(), closing(connect(path, mode)) as db, db:
            db.execute("BEGIN" if mode == "ro" else "BEGIN IMMEDIATE")
            yield db

    def _damaged(self) -> RunError:
        return RunError(
            f"{self._name} is damaged, or is not a shardtune study. Restore it from a copy, or "
            "search again with another --out."
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            # Text that is not UTF-8 is an error of Python's module, which has no code.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                raise self._damaged() from error
            raise RunFault(f"cannot use {self._name}: {error}.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise self._damaged() from error
