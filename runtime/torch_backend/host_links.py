"""Collectives through shared memory, for CPU ranks on one host.

Gloo sends over sockets even within a host, from threads that take the cores away from the kernels.
These collectives are those of the numpy devices. Unlike Gloo's, they have ended when they return.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import psutil
import torch
import torch.distributed as dist

from opgraph.errors import ClusterError
from opgraph.ir.box import Box
from runtime.collectives import flat
from runtime.system.cleanup import removing
from runtime.system.host import usable_cores
from runtime.torch_backend.tensors import one_operator, to_numpy
from runtime.transport.link import Link
from runtime.transport.shared_memory import Address, Ring, SharedLink, slot_bytes

_ENDPOINTS: WeakKeyDictionary[Any, flat.Endpoint] = WeakKeyDictionary()
"""For each default process group, this rank's links to the others on its host."""


def _of_ranks(own: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _host() -> object:
    """Equal for processes that see the same files, processes and network. None if Linux's /proc
    does not tell."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = [Path("/proc/self/ns", kind).readlink() for kind in ("mnt", "pid", "net")]
        return socket.gethostname(), boot, os.getuid(), spaces
    return None


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def connect_host() -> None:
    """Link this rank to the others on its host. The first time, every rank must call this. If
    any lacks the shared memory for that, all stay with Gloo."""
    if dist.group.WORLD in _ENDPOINTS:
        return
    rank, hosts = dist.get_rank(), _of_ranks(host := _host())
    peers = [peer for peer, each in enumerate(hosts) if host and each == host and peer != rank]
    size = 0
    with suppress(ClusterError):
        size = slot_bytes(len(peers) + 1)
    size = min(_of_ranks(size))
    _ENDPOINTS[dist.group.WORLD] = flat.Endpoint(rank, _links(rank, peers, size) if size else {})


def _links(rank: int, peers: Sequence[int], size: int) -> dict[int, Link]:
    addresses = {peer: Address.fresh(size) for peer in peers}
    links: dict[int, Link] = {}
    with removing(file for address in addresses.values() for file in address.files):
        rings = None
        with suppress(OSError):
            rings = {peer: Ring(address, create=True) for peer, address in addresses.items()}
        offered = _of_ranks(None if rings is None else addresses)
        for peer, ring in (rings or {}).items() if None not in offered else ():
            address = offered[peer][rank]
            has_own_core, alive = usable_cores() > len(peers), partial(_is_running, address.pid)
            links[peer] = SharedLink(peer, ring, Ring(address, create=False), has_own_core, alive)
        _of_ranks(None)  # The files may go once every rank has attached.
    return links


def are_linked(ranks: Sequence[int], device: torch.device) -> bool:
    """Whether these ranks, of which this is one, can use the collectives below."""
    is_possible = device.type == "cpu" and dist.is_initialized()
    endpoint = _ENDPOINTS.get(dist.group.WORLD) if is_possible else None
    return bool(endpoint and all(n == endpoint.rank or n in endpoint.links for n in ranks))


@one_operator(lambda x, *settings: x.new_empty(x.shape))
def all_reduce(x: torch.Tensor, reduction: str, ranks: list[int]) -> torch.Tensor:
    out = x.new_empty(x.shape)
    with np.errstate(all="ignore"):
        flat.all_reduce(_ENDPOINTS[dist.group.WORLD], ranks, reduction, to_numpy(x), to_numpy(out))
    return out


@one_operator(lambda x, shape, *settings: x.new_empty(shape))
def exchange(
    x: torch.Tensor, shape: list[int], ranges: list[int], reduction: str, ranks: list[int]
) -> torch.Tensor:
    """Any other collective. `ranges` has the starts and then the extents of the box that each rank
    has, and then of those that they want. `reduction` is empty if the boxes hold no terms."""
    out, rows = x.new_empty(shape), np.reshape(ranges, (2 * len(ranks), 2, -1)).tolist()
    boxes = [Box((), tuple(starts), tuple(extents)) for starts, extents in rows]
    arrays, have, want = (to_numpy(x), to_numpy(out)), boxes[: len(ranks)], boxes[len(ranks) :]
    with np.errstate(all="ignore"):
        flat.exchange(_ENDPOINTS[dist.group.WORLD], ranks, reduction, *arrays, have, want)
    return out


def all_to_all(
    out: torch.Tensor, x: torch.Tensor, received: list[int], sent: list[int], ranks: Sequence[int]
) -> torch.Tensor:
    """Like PyTorch's `all_to_all_single`, whose counts are of rows."""
    flat.all_to_all(_ENDPOINTS[dist.group.WORLD], ranks, to_numpy(x), to_numpy(out), sent, received)
    return out
