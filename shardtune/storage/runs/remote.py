"""A run folder behind a `pyarrow.fs` URI. SQLite needs a local file, so work is done on a copy."""

from __future__ import annotations

import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import ArrowException, NativeFile, fs

from opgraph.deadline import check_deadline
from opgraph.errors import RunError, RunFault
from shardtune.storage.uris import OBJECT_STORES, without_password

_LEASE = ".lease"
_DRAFT = re.compile(r"\..+\.([0-9a-f]{32})\.tmp")
_RENEWAL_SECONDS = 2.0
_LAPSE_SECONDS = 15.0
"""A lease that is not renewed for this long was a dead writer's."""
_READ_ATTEMPTS = 20

logger = logging.getLogger(__name__)


def _version(file: NativeFile) -> object:
    """What tells this content from any other. An object's metadata include its ETag."""
    return file.size(), file.metadata()


class RemoteFolder:
    """Reads and writes whole files at a URI, and holds the lease that allows one writer."""

    def __init__(self, uri: str) -> None:
        self.name = without_password(uri)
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
            return self._list()

    def _list(self) -> list[str]:
        found = self._system.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        return [each.base_name for each in found]

    def download(self, folder: Path, names: Sequence[str]) -> None:
        """Those of these files that exist. Each is whole, even if a search is replacing it."""
        for name in names:
            with self._reporting("read"), suppress(FileNotFoundError):
                (folder / name).write_bytes(self._read(name))

    def upload(self, files: Sequence[Path]) -> None:
        """In this order, those that have changed. Raises OSError if the store fails."""
        try:
            self._upload(files)
        except (OSError, ArrowException) as error:
            raise OSError(without_password(str(error))) from None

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
            if self._system.type_name not in OBJECT_STORES:
                self._system.create_dir(self._root)
            self._wait_for_lapse()
            self._write(_LEASE, self._token)
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[done], daemon=True)
        renewer.start()
        try:
            self._remove_drafts()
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
            check_deadline()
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
            return self._read(_LEASE)
        except FileNotFoundError:
            return b""

    def _read(self, name: str) -> bytes:
        """An object's size and its bytes come in separate requests, so it can change between them.

        Raises FileNotFoundError if it does not exist.
        """
        for _ in range(_READ_ATTEMPTS):
            with self._open(name) as file:
                version = _version(file)
                try:
                    data = file.read()
                except OSError:
                    if self._still_has(name, version):
                        raise
                    continue
            if self._still_has(name, version):
                return data
        raise OSError(f"{name} changed each time that it was read")

    def _open(self, name: str) -> NativeFile:
        try:
            return self._system.open_input_file(f"{self._root}/{name}")
        except OSError as error:
            # To credentials that may list only a prefix, S3 reports a missing object as forbidden.
            if isinstance(error, FileNotFoundError) or name in self._list():
                raise
            raise FileNotFoundError(name) from error

    def _still_has(self, name: str, version: object) -> bool:
        with self._open(name) as file:
            return _version(file) == version

    def _write(self, name: str, data: bytes) -> None:
        """Write a draft, then put it in place, since closing an interrupted stream commits it."""
        path, draft = f"{self._root}/{name}", f"{self._root}/.{name}.{self._token.decode()}.tmp"
        with self._system.open_output_stream(draft) as file:
            file.write(data)
        if self._system.type_name not in OBJECT_STORES:
            with suppress(NotImplementedError):
                self._system.move(draft, path)
                return
        self._system.copy_file(draft, path)  # an object store replaces an object in one step
        with suppress(OSError):  # the next search removes it
            self._system.delete_file(draft)

    def _remove_drafts(self) -> None:
        """Remove what earlier writers left when they were killed."""
        with suppress(OSError):
            for name in self._list():
                if (draft := _DRAFT.fullmatch(name)) and draft[1] != self._token.decode():
                    self._system.delete_file(f"{self._root}/{name}")

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            raise RunError(
                f"cannot {action} '{self.name}': {without_password(str(error)).rstrip('.')}. "
                "Check the URI and the credentials."
            ) from None
