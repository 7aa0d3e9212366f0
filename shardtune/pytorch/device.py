"""Chooses the device of each rank."""

from __future__ import annotations

import logging
import os
import socket

import torch
import torch.distributed as dist

from opgraph.errors import OptionError
from shardtune.pytorch.world import World

logger = logging.getLogger(__name__)


def choose_device(given: torch.device | str | None, world: World) -> torch.device:
    """Every rank must call this. A GPU also becomes the current one, which NCCL needs."""
    backends = dist.get_backend_config() if world.joined else ""
    with world.together():
        device = torch.device(_default_kind(backends, world) if given is None else given)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise OptionError(f"`device` is {device}, but PyTorch {torch.__version__} sees no GPU.")
        if world.size > 1 and f"{device.type}:" not in backends:
            raise OptionError(
                f"the ranks are to run on {device}, but their process group serves only "
                f"{backends}. Its backend must be 'gloo' for CPUs, and 'nccl' for GPUs."
            )
    if device.type != "cuda":
        # As a tensor on it would report it, so that the two compare equal.
        return torch.empty(0, device=device).device
    index = _own_gpu(device.index, world)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _default_kind(backends: str, world: World) -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if not world.joined or "nccl" in backends:
        return "cuda"
    if world.rank == 0:
        logger.warning(
            "the ranks run on CPUs though there is a GPU, because their process group has no NCCL. "
            "Give init_process_group the backend 'nccl', or give parallelize device='cpu'."
        )
    return "cpu"


def _own_gpu(asked: int | None, world: World) -> int:
    """The GPU that was asked for. Otherwise the current one if no two ranks have the same, since
    somebody has then chosen them, and otherwise that of `LOCAL_RANK`."""
    bound = dist.group.WORLD.bound_device_id if world.joined else None  # type: ignore[union-attr]
    if asked is None and bound:
        asked = bound.index
    index = torch.cuda.current_device() if asked is None else asked
    if not _sharing(index, world):
        return index
    hosts = world.gather(socket.gethostname())
    if asked is None:
        local_rank = int(os.environ.get("LOCAL_RANK", hosts[: world.rank].count(hosts[world.rank])))
        index = local_rank % torch.cuda.device_count()
    if sharing := _sharing(index, world):
        first, second = sharing
        raise OptionError(
            f"ranks {first} and {second} would use the same GPU of {hosts[first]}, which NCCL "
            "refuses. Start at most one rank for each GPU, and leave out `device`."
        )
    return index


def _sharing(index: int, world: World) -> tuple[int, int] | None:
    """Two ranks that have the same GPU. Its number may differ between them, but not its UUID."""
    with world.together() as report:
        if index >= torch.cuda.device_count():
            raise OptionError(
                f"there is no cuda:{index}: PyTorch sees {torch.cuda.device_count()}."
            )
        report.own = str(torch.cuda.get_device_properties(index).uuid)
    for rank, gpu in enumerate(report.of_ranks):
        if report.of_ranks.index(gpu) < rank:
            return report.of_ranks.index(gpu), rank
    return None
