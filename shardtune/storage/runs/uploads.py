"""The local copy on which a search works when its run is at a URI, and its uploads."""

from __future__ import annotations

import logging
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from opgraph.errors import RunError, RunFault
from runtime.system.janitor import removing
from shardtune.storage.runs.reader import DESCRIPTION, STUDY
from shardtune.storage.runs.remote import RemoteFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkingCopy:
    path: Path
    remote: RemoteFolder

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
                f"the run could not be uploaded to '{self.remote.name}': "
                f"{str(error).rstrip('.') or 'interrupted'}. It is kept in '{kept}'. "
                "Copy those files to the URI, or give that folder as --out."
            ) from error

    def _upload(self) -> None:
        """Upload study.db first, so that no other file describes a trial that it lacks."""
        first = [self.path / STUDY, self.path / DESCRIPTION]
        others = set(self.path.glob("[!.]*")) - {*first, self.path / f"{STUDY}-journal"}
        self.remote.upload(first + sorted(others))


@contextmanager
def working_copy(uri: str) -> Iterator[WorkingCopy]:
    """Take the run's lease and download it. The copy is removed at the end, even after a kill."""
    remote = RemoteFolder(uri)
    path = Path(tempfile.gettempdir(), f"shardtune-run-{secrets.token_hex(8)}")
    with remote.leased(), removing([path]):
        path.mkdir(mode=0o700)
        remote.download(path, [DESCRIPTION, STUDY])
        yield WorkingCopy(path, remote)
