"""Device actors in a placement group: starting, calling, supervising and ending them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from opgraph.errors import ClusterError, Error
from runtime.actor import DeviceActor, Whereabouts
from runtime.cluster import CONNECTION
from runtime.group import DeviceFault, DeviceLost
from runtime.shared_memory import link_bytes
from runtime.transport import PeerLost

_PLACEMENT_SECONDS = 20.0
_START_SECONDS = 120.0
_PING_SECONDS = 0.5
SILENCE_SECONDS = 20.0
"""A device that answers no ping for this long counts as hung."""
_TOKEN_CPU = 0.001
"""What a device reserves of the private Ray, where devices may outnumber cores."""


class RayPool:
    def __init__(
        self, size: int, address: str | None = None, transport: str = "auto", lanes: int = 1
    ) -> None:
        """`lanes` pools of this size share the cores."""
        self._lanes = lanes
        self.size, self._transport = size, transport
        self.threads, self.devices_per_core = 1, 1.0
        self.hosts: list[str] = []
        self.processor, self.memory, self.link_bytes = "", 0, 0
        self._aborted = False
        self._actors: list[Any] = []
        self._group: Any = None
        CONNECTION.acquire(size * lanes, address)
        self._open = True
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        pairs = zip(self._actors, arguments, strict=False)
        return self._gather([actor.call.remote(method, *each) for actor, each in pairs])

    def restart(self) -> None:
        self._stop()
        self._start()

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        if self._open:
            self._open = False
            if ray.is_initialized():
                self._stop()
            CONNECTION.release()

    def _reserve(self) -> float:
        """Reserve a CPU for each device, on as few hosts as possible."""
        cpus = _TOKEN_CPU if CONNECTION.private else 1
        self._group = placement_group([{"CPU": cpus}] * self.size, strategy="PACK")
        total = ray.cluster_resources().get("CPU", 0)
        if not self._group.wait(_PLACEMENT_SECONDS):
            free = ray.available_resources().get("CPU", 0)
            raise ClusterError(
                f"{self.size} devices need {self.size} CPUs, but the cluster has {total:g}, of "
                f"which {free:g} are free. Use fewer devices, or add CPUs."
            )
        return cpus

    def _start(self) -> None:
        cpus = self._reserve()
        # Ranks go host by host, so that the mesh's inner axes stay on shared memory.
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        self._actors = [
            DeviceActor.options(  # type: ignore[attr-defined]
                num_cpus=cpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            ).remote(rank)
            for rank, bundle in enumerate(sorted(nodes, key=lambda bundle: (nodes[bundle], bundle)))
        ]
        asked = [actor.whereabouts.remote() for actor in self._actors]
        self._connect(self._gather(asked, silence=_START_SECONDS))

    def _connect(self, places: Sequence[Whereabouts]) -> None:
        self.hosts, self.processor = [place.host for place in places], places[0].processor
        crowd = Counter(self.hosts * (self._lanes if CONNECTION.private else 1))
        self.memory = min(place.memory // crowd[place.host] for place in places)
        self.devices_per_core = max(1.0, *(crowd[place.host] / place.cores for place in places))
        own_core = self.devices_per_core == 1
        # On a shared cluster a device has reserved one CPU, and the others are not ours.
        self.threads = max(1, places[0].cores // crowd.total()) if CONNECTION.private else 1
        shared = self._transport == "auto"
        neighbours = [
            [
                peer
                for peer, other in enumerate(self.hosts)
                if shared and other == host and peer != rank
            ]
            for rank, host in enumerate(self.hosts)
        ]
        actors = list(enumerate(self._actors))
        rings = self._gather(
            [actor.open_rings.remote(neighbours[rank], own_core) for rank, actor in actors]
        )
        self.link_bytes = max(
            (link_bytes(ring) for each in rings for ring in each.values()), default=0
        )
        to_peers = [{peer: rings[peer][rank] for peer in neighbours[rank]} for rank, _ in actors]
        self._gather(
            [
                a.connect.remote(self._actors, to_peers[rank], own_core, self.threads)
                for rank, a in actors
            ]
        )

    def _stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._group is not None:
            remove_placement_group(self._group)
        self._actors, self._group = [], None

    def _gather(self, calls: list[Any], silence: float = SILENCE_SECONDS) -> list[Any]:
        """The results, or the first fault, since the others may be waiting for that device."""
        waiting, results = list(calls), {}
        pings: dict[Any, tuple[Any, float]] = {}
        while waiting:
            if self._aborted:
                raise DeviceFault("the search was stopped")
            done, waiting = ray.wait(waiting, timeout=_PING_SECONDS)
            for call in done:
                results[call] = _result(call, calls.index(call))
            if not done:
                self._check_pulse(pings, silence)
        return [results[call] for call in calls]

    def _check_pulse(self, pings: dict[Any, tuple[Any, float]], silence: float) -> None:
        for rank, actor in enumerate(self._actors):
            if rank in pings and not ray.wait([pings[rank][0]], timeout=0)[0]:
                if time.monotonic() - pings[rank][1] > silence:
                    raise DeviceLost(f"device {rank} has not answered for {silence:.0f} s")
            else:
                pings[rank] = actor.ping.remote(), time.monotonic()


def _result(call: Any, rank: int) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        if isinstance(cause, Error):
            raise cause from None
        lost = isinstance(cause, PeerLost | MemoryError)
        message = f"device {rank}: {type(cause).__name__}: {cause}"
        raise (DeviceLost if lost else DeviceFault)(message) from error
    except ray.exceptions.RayError as error:
        raise DeviceLost(f"device {rank} was lost: {type(error).__name__}") from error
