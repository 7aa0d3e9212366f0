"""A run folder behind a `pyarrow.fs` URI. SQLite needs a local file, so work is done on a copy."""

from __future__ import annotations

import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import ArrowException, fs

from opgraph.errors import RunError, RunFault
from shardtune.common.files import PathLike

_LEASE = ".lease"
_RENEWAL_SECONDS = 2.0
_LAPSE_SECONDS = 15.0
"""A lease that is not renewed for this long was a dead writer's."""

logger = logging.getLogger(__name__)


def is_uri(location: PathLike) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-zA-Z][\w+.-]*://", location))


def _without_password(text: str) -> str:
    return re.sub(r"://[^\s:@/]*:[^\s@]*@", "://", text)


class RemoteFolder:
    def __init__(self, uri: str) -> None:
        self.name = _without_password(uri)
        """The URI as it may be shown."""
        with self._reporting("open"):
            self._system, root = fs.FileSystem.from_uri(uri)
        self._root = root.rstrip("/")
        self.local = Path(self._root) if self._system.type_name == "local" else None
        """The folder itself, for a `file:` URI."""
        self._token = secrets.token_hex(16).encode()
        self._uploaded: dict[str, tuple[int, ...]] = {}

    def names(self) -> list[str]:
        with self._reporting("read"):
            found = self._system.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        return [each.base_name for each in found]

    def download(self, folder: Path, names: Sequence[str]) -> None:
        """Those of these files that exist."""
        for name in names:
            with self._reporting("read"), suppress(FileNotFoundError):
                path = f"{self._root}/{name}"
                with self._system.open_input_stream(path) as old, (folder / name).open("wb") as new:
                    shutil.copyfileobj(old, new, 16 << 20)

    def upload(self, files: Sequence[Path]) -> None:
        """In this order, those that have changed. Raises OSError if the store fails."""
        try:
            self._upload(files)
        except (OSError, ArrowException) as error:
            raise OSError(_without_password(str(error))) from None

    def _upload(self, files: Sequence[Path]) -> None:
        if not self._holds_lease():
            raise RunFault(f"another search has taken over '{self.name}', so this one stops.")
        for file in files:
            status = file.stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
            if self._uploaded.get(file.name) != version:
                self._write(file.name, file.read_bytes())
                self._uploaded[file.name] = version

    @contextmanager
    def leased(self) -> Iterator[None]:
        """Be the only writer. Object stores have no locks, so a writer keeps changing a file.

        No clocks are compared. If two take the lease at once, one finds out before it uploads.
        """
        with self._reporting("write to"):
            self._system.create_dir(self._root)
            self._wait_for_lapse()
            self._write(_LEASE, self._token)
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[done], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError):  # it lapses anyway
                if self._holds_lease():
                    self._system.delete_file(f"{self._root}/{_LEASE}")

    def _wait_for_lapse(self) -> None:
        first, deadline = self._lease(), time.monotonic() + _LAPSE_SECONDS
        if first:
            logger.warning("waiting to see whether another search is writing '%s'.", self.name)
        while (lease := self._lease()) and time.monotonic() < deadline:
            if lease != first:
                raise RunError(
                    f"another search is writing '{self.name}'. Wait, or choose another --out."
                )
            time.sleep(_RENEWAL_SECONDS / 4)

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(OSError):  # the next upload reports it
                if self._holds_lease():
                    self._write(_LEASE, b"%s %d" % (self._token, time.time_ns()))

    def _holds_lease(self) -> bool:
        return self._lease().startswith(self._token)

    def _lease(self) -> bytes:
        try:
            with self._system.open_input_stream(f"{self._root}/{_LEASE}") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def _write(self, name: str, data: bytes) -> None:
        """An object appears whole or not at all. On a file system, that takes a rename."""
        path = f"{self._root}/{name}"
        is_object = self._system.type_name in ("s3", "gcs")
        draft = path if is_object else f"{self._root}/.{name}.tmp"
        with self._system.open_output_stream(draft) as file:
            file.write(data)
        if not is_object:
            self._system.move(draft, path)

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            raise RunError(
                f"cannot {action} '{self.name}': {_without_password(str(error)).rstrip('.')}. "
                "Check the URI and the credentials."
            ) from None
