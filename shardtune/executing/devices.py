"""Starts groups of devices."""

from __future__ import annotations

import os
import sys

from opgraph.errors import OptionError
from runtime.group import DeviceGroup
from runtime.system.host import usable_cores

_MOST_ON_A_CLUSTER = 256
_MOST_ON_FEW_CORES = 16


def check_device_count(devices: int, address: str | None) -> None:
    """Refuse at once more devices than could run. Each is a process."""
    ray = sys.modules.get("ray")
    if address or os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()):
        most, where = _MOST_ON_A_CLUSTER, "a cluster"
    else:
        most, where = max(_MOST_ON_FEW_CORES, usable_cores()), "this machine"
    if devices > most:
        raise OptionError(
            f"cannot run {devices} devices on {where}: the limit is {most}. "
            "Use fewer, or plan for them with --cluster FILE.toml --predict-only."
        )


def start_group(
    devices: int, address: str | None, transport: str, index: int = 0, groups: int = 1
) -> DeviceGroup:
    """Number `index` of `groups` groups that run side by side."""
    from runtime.ray_backend.pool import RayPool

    return DeviceGroup(RayPool(devices, address, transport, index, groups))
