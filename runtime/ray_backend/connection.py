"""This process's connection to Ray: to a cluster that is already there, or to a private one."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import ray

from opgraph.errors import ClusterError
from runtime.ray_backend.joining import check_has_no_secret, join

PRIVATE_RAY_VERSIONS = ("2.52", "2.57", "2.61")
"""Those that were seen to stay on loopback, with tests/slow/test_ray_versions.py."""


def _check_version() -> None:
    if ".".join(ray.__version__.split(".")[:2]) not in PRIVATE_RAY_VERSIONS:
        raise ClusterError(
            f"Ray {ray.__version__} is not known to stay on this machine, so shardtune does not "
            f"start it. Install one of Ray {', '.join(PRIVATE_RAY_VERSIONS)}, or start a cluster "
            "yourself and give --address."
        )


class _Stdout:
    """Stands in for `sys.stdout`, and sends what Ray's own threads print there to stderr."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        from_ray = threading.current_thread().name.startswith("ray_")
        return (sys.stderr if from_ray else self.stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def _ray_printing_to_stderr() -> Iterator[None]:
    """Ray prints the cluster's warnings to stdout, and has no option against it."""
    sys.stdout = stand_in = _Stdout(sys.stdout)
    try:
        yield
    finally:
        if sys.stdout is stand_in:
            sys.stdout = stand_in.stream


class _Connection:
    """This process's one connection to Ray, kept for as long as any pool uses it."""

    def __init__(self) -> None:
        self.private = False
        self._users = 0
        self._undo = ExitStack()

    def acquire(self, devices: int, address: str | None, gpus: bool = False) -> None:
        """A private Ray that this starts offers the machine's GPUs only with `gpus`."""
        check_has_no_secret(address, "--address")
        if not ray.is_initialized():
            self._undo.close()
            self._users = 0
            try:
                self._connect(devices, address, gpus)
            except BaseException:
                self._undo.close()
                raise
        elif self.private and address not in (None, "", "local"):
            raise ClusterError(
                f"cannot join {address} while this process uses a private Ray. Close the runs "
                "that hold devices first, with run.close()."
            )
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._users == 0:
            self._undo.close()

    def _connect(self, devices: int, given: str | None, gpus: bool) -> None:
        self._undo.enter_context(_ray_printing_to_stderr())
        address = given or os.environ.get("RAY_ADDRESS")
        if address and address != "local":
            self._undo.enter_context(join(address, "--address" if given else "RAY_ADDRESS"))
        else:
            _check_version()
            # Imported here, so that joining a cluster depends on none of Ray's private APIs.
            from runtime.ray_backend.private import start_private_ray

            self._undo.enter_context(start_private_ray(devices, gpus))
            self._undo.callback(setattr, self, "private", False)
            self.private = True
        atexit.register(self._undo.close)  # last, so that it runs before Ray's own handlers
        self._undo.callback(atexit.unregister, self._undo.close)


CONNECTION = _Connection()
