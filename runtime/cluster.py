"""Connects to Ray: to one that is already there, or to a private one on loopback.

A plain `ray.init()` asks the cloud metadata addresses where it runs, and listens on every
interface. The private Ray does neither, and writes nothing to the user's home.
"""

from __future__ import annotations

import atexit
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from runtime.host import usable_cores


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def loopback_settings() -> Iterator[Mapping[str, str]]:
    """Put in force the settings that keep Ray on this machine.

    Yields more variables, which Ray's own processes need but this one must not keep.
    """
    with ExitStack() as stack:
        # Short, because Ray's socket paths go below it and must stay under about 100 bytes.
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="shardtune-", dir="/tmp", ignore_cleanup_errors=True)
        )
        # While this file exists, Ray does not ask the metadata addresses.
        (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        tokens = AuthenticationTokenLoader.instance()
        stack.callback(tokens.reset_cache)
        stack.enter_context(_environment(settings))
        tokens.reset_cache()
        # Ray reads two of the settings when it is imported, which may have happened long ago.
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, False)
        yield {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}


class _Connection:
    """This process's one connection to Ray, kept for as long as any pool uses it."""

    def __init__(self) -> None:
        self.private = False
        self._users = 0
        self._undo = ExitStack()

    def acquire(self, devices: int, address: str | None) -> None:
        if not ray.is_initialized():
            self._undo.close()
            self._users = 0
            try:
                self._connect(devices, address or os.environ.get("RAY_ADDRESS"))
            except BaseException:
                self._undo.close()
                raise
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._users == 0:
            self._undo.close()

    def _connect(self, devices: int, address: str | None) -> None:
        atexit.register(self._undo.close)
        self._undo.callback(atexit.unregister, self._undo.close)
        if address and address != "local":
            self._undo.callback(ray.shutdown)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        for_children = self._undo.enter_context(loopback_settings())
        self._undo.callback(setattr, self, "private", False)
        self._undo.callback(ray.shutdown, wait_for_processes=True)
        self.private = True
        with _environment(for_children):
            ray.init(
                "local",
                num_cpus=min(devices, usable_cores()),
                num_gpus=0,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )


CONNECTION = _Connection()
