"""Connects to Ray: to one that is already there, or to a private one on loopback.

A plain `ray.init()` asks the cloud metadata addresses where it runs, and listens on every
interface. The private Ray does neither, and writes nothing to the user's home.
"""

from __future__ import annotations

import atexit
import logging
import os
import secrets
import signal
import site
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
import ray
from ray._private import ray_constants
from ray._private.grpc_utils import init_grpc_channel
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from opgraph.errors import ClusterError
from runtime.ray_backend.agents import reporting_agents
from runtime.system.host import usable_cores
from runtime.system.janitor import removing

_CONNECT_SECONDS = 5.0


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
        scratch = f"/tmp/shardtune-{secrets.token_hex(4)}"
        stack.enter_context(removing([Path(scratch)]))
        Path(scratch).mkdir(mode=0o700)
        # While this file exists, Ray does not ask the metadata addresses.
        (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback only
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_TMPDIR": scratch,
            "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),  # Ray would leave its own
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


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler of SIGTERM when it starts, and again when it ends."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    advice = "Give the HOST:PORT that `ray start --head` printed."
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise ClusterError(f"'{address}' is not the address of a Ray head. {advice}") from None
    except OSError as error:
        raise ClusterError(
            f"cannot reach a Ray cluster at {address}: {error.strerror or error}. {advice}"
        ) from error
    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ready = grpc.channel_ready_future(channel)
        try:
            ready.result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            ready.cancel()
            raise ClusterError(f"what listens at {address} is not a Ray head. {advice}") from None


def _join(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    try:
        with _environment({"RAY_gcs_server_port_wait_time_s": "1"}):  # one attempt, not twenty
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError as error:
        raise ClusterError(
            f"the Ray cluster at {address} needs a token, and it is missing or wrong. Set "
            "RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the token that the cluster started with."
        ) from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ClusterError(
            f"cannot join a Ray cluster at {address}: {' '.join(str(error).split()).rstrip('.')}. "
            "Check that this is its head, and that it runs this version of Ray and of Python."
        ) from error


def _shut_down() -> None:
    with _keeping_sigterm():
        ray.shutdown(wait_for_processes=True)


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
                with _keeping_sigterm():
                    self._connect(devices, address or os.environ.get("RAY_ADDRESS"))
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

    def _connect(self, devices: int, address: str | None) -> None:
        atexit.register(self._undo.close)
        self._undo.callback(atexit.unregister, self._undo.close)
        if address and address != "local":
            self._undo.callback(_shut_down)
            _join(address)
            return
        for_children = self._undo.enter_context(loopback_settings())
        end_if_killed = self._undo.enter_context(removing([]))
        self._undo.callback(setattr, self, "private", False)
        self._undo.callback(_shut_down)
        self.private = True
        with _environment(for_children), reporting_agents(end_if_killed):
            ray.init(
                "local",
                num_cpus=min(devices, usable_cores()),
                num_gpus=0,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )


CONNECTION = _Connection()
