"""Starts and ends the private Ray. Only this module uses Ray's private APIs.

A plain `ray.init()` asks the cloud metadata addresses where it runs, and listens on every
interface. The private Ray does neither, and writes nothing to the user's home.
"""

from __future__ import annotations

import logging
import os
import secrets
import signal
import site
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants, utils, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from opgraph.deadline import check_deadline
from opgraph.errors import ClusterFault
from runtime.ray_backend.processes import RayProcesses
from runtime.system.cleanup import removing
from runtime.system.environment import environment
from runtime.system.host import usable_cores

_ATTEMPTS = 3
"""Ray gives its processes fixed times to start, which a busy machine can miss."""
_NO_MONITORING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": str(24 * 3_600_000),
}
"""Nothing reads the private Ray's metrics or forwards its logs. Collecting them takes turns on the
devices' cores, and while one device is held up, its peers wait too."""

logger = logging.getLogger(__name__)


def _reread_authentication() -> None:
    """Ray keeps the mode and the token that it first saw in the environment."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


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
            # At Ray's default of 15, a device gets a thirtieth of a core that others want.
            "RAY_worker_niceness": "0",
            "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),  # Ray would leave its own
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        stack.callback(_reread_authentication)
        stack.enter_context(environment(settings))
        _reread_authentication()
        # Ray reads two of the settings when it is imported, which may have happened long ago.
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.enter_context(patch.object(ray_constants, name, False))
        yield {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}


def start_private_ray(devices: int, gpus: bool) -> ExitStack:
    """Start Ray and connect to it. Closing the result ends it, and every process of it."""
    for attempt in range(1, _ATTEMPTS + 1):
        check_deadline()
        try:
            return _start(devices, gpus)
        except Exception as error:  # Ray raises a bare Exception when its start times out
            logger.debug("Ray did not start", exc_info=True)
            reason = str(error).split(". ")[0].strip(". \n") or type(error).__name__
            if attempt < _ATTEMPTS:
                logger.warning("Ray did not start, and is tried again: %s.", reason)
    raise ClusterFault(
        f"Ray did not start in {_ATTEMPTS} attempts: {reason}. If the machine is busy or short of "
        "memory, try again later. --predict-only needs no Ray."
    )


def _start(devices: int, gpus: bool) -> ExitStack:
    with ExitStack() as stack:
        for_children = stack.enter_context(loopback_settings())
        processes = RayProcesses(for_children["HOME"], stack.enter_context(removing([])))
        stack.callback(_shut_down, processes)
        with (
            environment({**for_children, **_NO_MONITORING}),
            patch.object(Node, "start_log_monitor", lambda node: None),
            processes.watching(),
            _deaf_to_sigterm(),
        ):
            ray.init(
                "local",
                num_cpus=min(devices, usable_cores()),
                num_gpus=None if gpus else 0,  # None: all that are visible
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        return stack.pop_all()


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Leave SIGTERM to the driver: Ray installs no handler, and its processes block the signal.

    `timeout` and batch schedulers send it to every process at once. If Ray's head obeyed, the
    driver would wait a minute for its answer. The driver still gets the signal in this block,
    through the thread that watches Ray's processes.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        with patch.object(utils, "set_sigterm_handler", lambda handler: None):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _shut_down(processes: RayProcesses) -> None:
    """Disconnect, then kill. Ray itself would send SIGTERM, and knows nothing of a failed start."""
    try:
        if node := worker._global_node:
            reap = node.kill_all_processes

            def kill_at_once(**_: object) -> None:
                processes.kill()
                reap(check_alive=False, allow_graceful=False, wait=True)

            node.kill_all_processes = kill_at_once
        ray.shutdown()
    finally:
        processes.kill()
        processes.reap()
