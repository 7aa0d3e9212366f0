"""How the devices of a group find each other and become the ranks of `torch.distributed`.

Devices on one host meet in a private file and talk over loopback, so nothing can be reached from
outside. Across hosts, rank 0 serves a store on its host's address, and on no other.
"""

from __future__ import annotations

import os
import secrets
import socket
import tempfile
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from opgraph.errors import ClusterError
from runtime.system.cleanup import removing

Address = str | tuple[str, int]
"""A file, or a host and a port."""

_LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(days=1)
"""A step may take any time. It is the driver that notices a device that has died or hangs."""


def _interface(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    raise ClusterError(
        f"no network interface has this host's address, {address}. Name one in "
        "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME where Ray is started."
    )


class Rendezvous:
    """One device's side of the rendezvous. It must be kept for as long as the device runs."""

    def __init__(self, host: str | None) -> None:
        """`host` is this host's address, or None if all the devices are on this host."""
        self._host, self._held = host, ExitStack()
        self._listener: int | None = None

    def open(self) -> Address:
        """Rank 0 calls this, and every rank then joins what it gives."""
        if self._host is None:
            folder = Path(tempfile.gettempdir(), f"shardtune-store-{secrets.token_hex(8)}")
            self._held.enter_context(removing([folder]))
            folder.mkdir(mode=0o700)
            return str(folder / "store")
        # Left to itself, a TCPStore listens on every interface.
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        port = listener.getsockname()[1]
        self._listener = listener.detach()
        return self._host, port

    def join(self, address: Address, rank: int, size: int, device: torch.device) -> None:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if self._host is None or variable not in os.environ:
                os.environ[variable] = _interface(self._host or _LOOPBACK)
        store: dist.Store
        if isinstance(address, str):
            store = dist.FileStore(address, size)
        else:
            store = dist.TCPStore(*address, size, rank == 0, master_listen_fd=self._listener)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            timeout=_TIMEOUT,
            world_size=size,
            rank=rank,
            store=store,
            device_id=device if on_gpu else None,  # NCCL then connects now, and not during a step
        )
