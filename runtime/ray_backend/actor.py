"""A device as a Ray actor, and its links to its peers."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray
from ray import cloudpickle
from threadpoolctl import threadpool_limits

from runtime.collectives.flat import Endpoint
from runtime.execution.device import Device
from runtime.execution.protocol import DeviceProtocol
from runtime.system.allocator import keep_freed_memory, release_idle_memory
from runtime.system.cleanup import removing
from runtime.system.host import (
    free_memory,
    pin_to,
    process_allowance,
    processor,
    total_memory,
    usable_cores,
)
from runtime.transport.link import Link, MailLink
from runtime.transport.shared_memory import Address, Ring, SharedLink, slot_bytes
from runtime.transport.tcp import TcpLink
from runtime.transport.tcp_server import LOOPBACK, HostAndPort, TcpServer


class HostInfo(NamedTuple):
    host: str
    cores: int
    processor: str
    memory: int
    free_memory: int
    """Of the host, or of the device's GPU."""
    allowance: int
    """What this process may still take, if it has a cap of its own."""


class _RayPost:
    """Sends through Ray's object transport, by calling the peer's `deliver`."""

    def __init__(self, sender: int, peer: Any) -> None:
        self._sender, self._peer = sender, peer
        self._last: deque[ray.ObjectRef] = deque(maxlen=1)

    def __call__(self, number: int, array: np.ndarray) -> None:
        # Ray has copied the array when this call returns, so its buffer may be reused.
        self._last.append(
            self._peer.deliver.remote(self._sender, number, np.asarray(array, order="C"))
        )

    def alive(self) -> bool:
        try:
            ray.get(self._peer.ping.remote(), timeout=1)
        except ray.exceptions.GetTimeoutError:
            return True
        except ray.exceptions.RayActorError:
            return False
        return True


class BaseActor:
    """What the actors of all backends do. One thread takes the steps, and others answer pings."""

    _device: DeviceProtocol

    def __init__(self, rank: int, cores: Sequence[int]) -> None:
        if cores:
            pin_to(cores)
        keep_freed_memory()
        self._rank = rank
        self._operators: object = None
        """PyTorch forgets a custom operator unless something refers to its definition."""

    def host_info(self) -> HostInfo:
        return HostInfo(
            ray.get_runtime_context().get_node_id(),
            usable_cores(),
            processor(),
            total_memory(),
            free_memory(),
            process_allowance(),
        )

    def ping(self) -> None:
        pass

    @ray.method(concurrency_group="steps")
    def define_operators(self, definitions: bytes) -> None:
        """Register the PyTorch operators that the driver has pickled for a job."""
        self._operators = cloudpickle.loads(definitions)

    @ray.method(concurrency_group="steps")
    def call(self, method: str, *arguments: Any) -> Any:
        """Run the device's method of this name, which is one of `DeviceProtocol`'s."""
        result = getattr(self._device, method)(*arguments)
        if method in ("load", "store", "feed", "drop_record", "profile"):
            release_idle_memory()
        return result


@ray.remote(max_concurrency=3, concurrency_groups={"steps": 1})  # type: ignore[call-overload]
class DeviceActor(BaseActor):
    """The numpy device. The threads that answer pings also receive its mail."""

    def __init__(self, rank: int, cores: Sequence[int]) -> None:
        super().__init__(rank, cores)
        self._cleaner = ExitStack()
        self._rings: dict[int, Ring] = {}
        self._links: dict[int, Link] = {}

    def slot_bytes(self, devices: int) -> int:
        return slot_bytes(devices)

    def open_rings(self, neighbours: Sequence[int], size: int) -> dict[int, Address]:
        addresses = {peer: Address.fresh(size) for peer in neighbours}
        if files := [file for address in addresses.values() for file in address.files]:
            self._cleaner.enter_context(removing(files))
        self._rings = {peer: Ring(address, create=True) for peer, address in addresses.items()}
        return addresses

    def listen(self, peers: Sequence[int], secret: bytes, on_one_host: bool) -> HostAndPort:
        """Admit these peers over TCP, on loopback unless the group spans several hosts."""
        host = LOOPBACK if on_one_host else ray.util.get_node_ip_address()
        self._server = TcpServer(host, self._rank, peers, secret)
        return self._server.address

    def connect(
        self,
        actors: Sequence[Any],
        hosts: Sequence[str],
        rings: Mapping[int, Address],
        listeners: Mapping[int, HostAndPort],
        has_own_core: bool,
        threads: int,
    ) -> None:
        """A peer that is in neither `rings` nor `listeners` is reached through Ray."""
        threadpool_limits(threads)
        self._device = Device(Endpoint(self._rank, self._links, hosts))
        for peer, actor in enumerate(actors):
            if peer in rings:
                outgoing = Ring(rings[peer], create=False)
                outgoing.unlink()  # both of its ends are attached now
                alive = partial(psutil.pid_exists, rings[peer].pid)
                self._links[peer] = SharedLink(
                    peer, self._rings[peer], outgoing, has_own_core, alive
                )
            elif peer in listeners:
                self._links[peer] = TcpLink(peer, self._server, listeners[peer])
            elif peer != self._rank:
                post = _RayPost(self._rank, actor)
                self._links[peer] = MailLink(peer, post, post.alive)

    def dismiss_cleaner(self) -> None:
        """Once every peer has connected."""
        self._cleaner.close()

    def deliver(self, sender: int, number: int, array: np.ndarray) -> None:
        link = self._links[sender]
        assert isinstance(link, MailLink)
        link.deliver(number, array)
