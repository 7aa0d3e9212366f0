"""The ranks of the user's own process group, as a pool of devices.

A pool usually has one driver. Here every rank is its own driver and runs the same code: a call runs
on each rank with that rank's arguments, and all get all the results, so they stay in step.
"""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from runtime.group import Backend
from runtime.system.host import (
    free_memory,
    process_allowance,
    processor,
    room_in,
    total_memory,
    usable_cores,
)
from runtime.torch_backend.device import TorchDevice
from shardtune.pytorch.world import World


class _Facts(NamedTuple):
    """What one rank finds where it runs."""

    host: str
    processor: str
    cores: int
    memory: int
    free: int


def _facts(device: torch.device) -> _Facts:
    if device.type == "cuda":
        gpu, (free, total) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return _Facts(socket.gethostname(), gpu, usable_cores(), total, free + unused)
    free = min(free_memory(), process_allowance())
    return _Facts(socket.gethostname(), processor(), usable_cores(), total_memory(), free)


class RanksPool:
    """Every rank must make one, and make the same calls on it."""

    link_bytes = 0

    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._place = world, device
        self.size, self.backend = world.size, Backend("torch", device.type)
        self.threads = torch.get_num_threads()
        ranks = world.gather(_facts(device))
        self.hosts, self.processor = [each.host for each in ranks], ranks[0].processor
        # Ranks on CPUs share their host's memory and cores, while each has a GPU to itself.
        sharing = dict.fromkeys(self.hosts, 1) if self.backend.has_gpus else Counter(self.hosts)
        self.devices_per_core = max(1.0, *(sharing[each.host] / each.cores for each in ranks))
        self.memory = min(each.memory // sharing[each.host] for each in ranks)
        self.room = room_in(min(each.free // sharing[each.host] for each in ranks))
        self._device: TorchDevice | None = None

    def call(self, method: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        rank, result = self._world.rank, None
        self._device = self._device or TorchDevice(self._place)
        if rank < len(arguments):
            result = getattr(self._device, method.__name__)(*arguments[rank])
        return self._world.gather(result)[: len(arguments)]

    def restart(self) -> None:
        self._device = None

    def abort(self) -> None:
        """Nothing runs in the background, so there is nothing to stop."""

    def close(self) -> None:
        self._device = None
