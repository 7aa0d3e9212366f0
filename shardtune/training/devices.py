"""Starts groups of devices."""

from __future__ import annotations

import os
import sys
import weakref
from importlib.util import find_spec

import numpy as np

from opgraph.errors import OptionError
from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.inputs import bind_sizes
from opgraph.ir.graph import Graph
from opgraph.serialize import Json
from runtime.group import NUMPY, Backend, DeviceGroup, assemble
from runtime.system.host import usable_cores
from shardtune.common.extras import needing_torch

_MOST_ON_A_CLUSTER = 256
_MOST_ON_FEW_CORES = 16


def joins_a_cluster(address: str | None) -> bool:
    """If not, the devices will be on this machine."""
    ray = sys.modules.get("ray")
    address = address or os.environ.get("RAY_ADDRESS")
    return bool((address and address != "local") or (ray and ray.is_initialized()))


def check_device_count(devices: int, address: str | None, backend: Backend = NUMPY) -> None:
    """Refuse at once devices that could not run. Each is a process."""
    if backend.library == "torch":
        with needing_torch("--backend torch"):
            if not find_spec("torch"):  # importing it would take seconds
                raise ModuleNotFoundError(name="torch")
    if joins_a_cluster(address):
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


class Devices:
    """The devices of a stored run. They start when they are first needed, so that bad input is
    refused without them, and end when this object is closed or dropped."""

    def __init__(self, identity: Json, address: str | None) -> None:
        self._identity, self._address = identity, address
        self.group: DeviceGroup | None = None

    def started(self) -> DeviceGroup:
        if not self.group:
            count, transport = self._identity["devices"], self._identity["transport"]
            backend = Backend(self._identity["backend"], self._identity["accelerator"])
            check_device_count(count, self._address, backend)
            self.group = start_group(count, self._address, transport, backend=backend)
            weakref.finalize(self, self.group.close)
        self.group.ensure_started()
        return self.group

    def close(self) -> None:
        if self.group:
            self.group.close()
        self.group = None


def outputs_of(group: DeviceGroup, step: Graph, batch: Arrays) -> dict[str, np.ndarray]:
    """Take one step with the job that the group holds, which was compiled from `step`."""
    [(outputs, _)] = group.run(batch, bind_sizes(step.inputs, batch))
    return {name: assemble(shards) for name, shards in outputs.items()}
