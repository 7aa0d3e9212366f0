"""Starts groups of devices."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

from opgraph.errors import OptionError
from runtime.group import NUMPY, Backend, DeviceGroup
from runtime.system.host import usable_cores
from shardtune.common.extras import needing_torch

_MOST_ON_A_CLUSTER = 256
_MOST_ON_FEW_CORES = 16


def check_device_count(devices: int, address: str | None, backend: Backend = NUMPY) -> None:
    """Refuse at once devices that could not run. Each is a process."""
    if backend.library == "torch":
        with needing_torch("--backend torch"):
            if not find_spec("torch"):  # importing it would take seconds
                raise ModuleNotFoundError(name="torch")
    ray = sys.modules.get("ray")
    address = address or os.environ.get("RAY_ADDRESS")
    if (address and address != "local") or (ray and ray.is_initialized()):
        most, where = _MOST_ON_A_CLUSTER, "a cluster"
    else:
        most, where = max(_MOST_ON_FEW_CORES, usable_cores()), "this machine"
        if backend.has_gpus:
            _check_gpus(devices)
    if devices > most:
        raise OptionError(
            f"cannot run {devices} devices on {where}: the limit is {most}. "
            "Use fewer, or plan for them with --cluster FILE.toml --predict-only."
        )


def _check_gpus(devices: int) -> None:
    import torch

    if (found := torch.cuda.device_count()) < devices:
        why = "" if torch.version.cuda else f" PyTorch {torch.__version__} is built without CUDA."
        raise OptionError(
            f"--accelerator cuda needs a GPU for each device, so {devices} in all, but PyTorch "
            f"sees {found} on this machine.{why} Use a cluster with --address, or plan for "
            "absent GPUs with --cluster and --predict-only."
        )


def start_group(
    devices: int,
    address: str | None,
    transport: str,
    index: int = 0,
    groups: int = 1,
    backend: Backend = NUMPY,
) -> DeviceGroup:
    """Number `index` of `groups` groups that run side by side."""
    from runtime.ray_backend.pool import RayPool

    return DeviceGroup(RayPool(devices, address, transport, index, groups, backend))
