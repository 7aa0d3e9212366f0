"""SQLite needs a local file, so a run at a URI is read and searched through a local copy."""

from __future__ import annotations

import logging
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from opgraph.errors import RunError, RunFault
from runtime.system.cleanup import removing
from shardtune.storage.location import Location, reporting
from shardtune.storage.locks import Confirm

DESCRIPTION, STUDY = "run.json", "study.db"

logger = logging.getLogger(__name__)


def download(stored: Location, path: Path, names: Sequence[str]) -> None:
    """Copy those of these files that exist. Each is whole, even if a search is replacing it."""
    for name in names:
        with reporting("read", stored), suppress(FileNotFoundError):
            (path / name).write_bytes((stored / name).read_all())


@dataclass(frozen=True)
class WorkingCopy:
    path: Path
    stored: Location
    confirm: Confirm
    _uploaded: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def upload(self) -> None:
        """A failure only warns, since the next upload makes up for it."""
        try:
            self._upload()
        except OSError as error:
            logger.warning("the run could not be uploaded, and will be tried again: %s", error)

    def finish(self) -> None:
        """Upload what is left. If that fails, the local copy is the only record, so it is kept."""
        try:
            self._upload()
        except (OSError, RunError, KeyboardInterrupt) as error:
            kept = self.path.rename(f"{self.path}-kept")
            raise RunFault(
                f"the run could not be uploaded to '{self.stored}': "
                f"{str(error).rstrip('.') or 'interrupted'}. It is kept in '{kept}'. "
                "Copy those files to the URI, or give that folder as --out."
            ) from error

    def _upload(self) -> None:
        """Upload study.db first, so that no other file describes a trial that it lacks."""
        self.confirm()
        first = [self.path / STUDY, self.path / DESCRIPTION]
        others = set(self.path.glob("[!.]*")) - {*first, self.path / f"{STUDY}-journal"}
        for file in first + sorted(others):
            status = file.stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
            if self._uploaded.get(file.name) != version:
                (self.stored / file.name).replace(file.read_bytes())
                self._uploaded[file.name] = version


@contextmanager
def working_copy(stored: Location, confirm: Confirm) -> Iterator[WorkingCopy]:
    """Download a run whose lock the caller holds. The copy is removed, even after a kill."""
    path = Path(tempfile.gettempdir(), f"shardtune-run-{secrets.token_hex(8)}")
    with removing([path]):
        path.mkdir(mode=0o700)
        download(stored, path, [DESCRIPTION, STUDY])
        yield WorkingCopy(path, stored, confirm)
