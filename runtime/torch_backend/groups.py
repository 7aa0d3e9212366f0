"""The process groups that a job's collectives and its transfers between stages use, and the
collectives of code that runs outside a graph. Those use shared memory wherever they can."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from opgraph.ir.box import group_of
from opgraph.ir.job import Job
from opgraph.ops.collectives import COLLECTIVES, STAGE_SEND
from opgraph.ops.head_loss import HEAD_LOSS
from runtime.torch_backend import host_links

_MADE: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()
"""For each default process group, its subgroups by their ranks."""
_LINKS: WeakKeyDictionary[Any, dict[tuple[int, int], Any]] = WeakKeyDictionary()
"""For each default process group, its one-way groups by their source and target."""


def _world_timeout() -> timedelta:
    """PyTorch gives a new group its backend's default instead."""
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def _new_group(ranks: Sequence[int]) -> Any:
    """It must have the world's backend. After `init_process_group(device_id=...)`, the ranks that
    are outside a new group call `ncclCommSplit`, and wait until its members have called it too."""
    return dist.new_group(list(ranks), _world_timeout())


def new_host_group() -> Any:
    """A Gloo group for messages between the hosts' processes. It has all ranks, so that none of
    them calls `ncclCommSplit`. Every rank must call this."""
    return dist.new_group(timeout=_world_timeout(), backend="gloo")


def process_group(ranks: Sequence[int]) -> Any:
    """The group of these ranks. The first time, every rank of the world must ask for it."""
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    made = _MADE.setdefault(dist.group.WORLD, {})
    if tuple(ranks) not in made:
        made[tuple(ranks)] = _new_group(ranks)
    return made[tuple(ranks)]


def all_reduce(own: torch.Tensor, reduction: str, ranks: Sequence[int]) -> torch.Tensor:
    if len(ranks) < 2:
        return own
    if host_links.are_linked(ranks, own.device):
        return host_links.all_reduce(own, reduction, list(ranks))
    total = own.clone()
    dist.all_reduce(total, getattr(dist.ReduceOp, reduction.upper()), process_group(ranks))
    return total


def all_to_all(out: torch.Tensor, x: torch.Tensor, received: list[int], sent: list[int]) -> None:
    """Exchange so many rows with each rank of the world."""
    if host_links.are_linked(ranks := range(len(sent)), x.device):
        host_links.all_to_all(out, x, received, sent, ranks)
    else:
        dist.all_to_all_single(out, x, received, sent)


def all_gather(own: torch.Tensor) -> torch.Tensor:
    """A matrix with the vector of each rank of the world as a row."""
    size = dist.get_world_size()
    of_ranks, counts = own.new_empty(size * len(own)), [len(own)] * size
    if host_links.are_linked(range(size), own.device):
        host_links.all_to_all(of_ranks, own.repeat(size), counts, counts, range(size))
    else:
        dist.all_gather_single(of_ranks, own)
    return of_ranks.view(size, -1)


def link_group(source: int, target: int) -> Any:
    """The group that carries what one rank sends to another, and nothing else."""
    return _LINKS[dist.group.WORLD][source, target]


def _create_link(source: int, target: int, device: torch.device) -> None:
    """NCCL connects two ranks during their first message, which therefore blocks both. Here all
    ranks go through the links in the same order, so that cannot deadlock."""
    links = _LINKS.setdefault(dist.group.WORLD, {})
    if (source, target) not in links:
        links[source, target] = group = _new_group(sorted((source, target)))
        if dist.get_rank() == source:
            dist.send(torch.zeros(1, device=device), target, group)
        elif dist.get_rank() == target:
            dist.recv(torch.zeros(1, device=device), source, group)


def create_groups(job: Job, device: torch.device) -> None:
    """Every rank of the world calls this before the job runs, also one that the job leaves idle."""
    if device.type == "cpu" and job.program.devices > 1:
        host_links.connect_host()
    for number, stage in enumerate(job.stages):
        mesh, size = stage.program.mesh, stage.program.devices
        nodes = stage.program.graph.nodes
        among = (node.attrs["axes"] for node in nodes if node.op in (*COLLECTIVES, HEAD_LOSS))
        for axes in sorted(set(among)):
            for members in sorted({tuple(group_of(mesh, axes, rank)) for rank in range(size)}):
                if len(members) > 1:
                    process_group([number * size + member for member in members])
        for peer in sorted({node.attrs["peer"] for node in nodes if node.op is STAGE_SEND}):
            for rank in range(size):
                _create_link(rank + number * size, rank + peer * size, device)
