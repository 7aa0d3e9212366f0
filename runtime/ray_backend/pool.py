"""Device actors in a placement group: starting, calling, supervising and ending them."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from opgraph.deadline import check_deadline
from opgraph.errors import ClusterError, ClusterFault, Error
from opgraph.ir.job import Job
from opgraph.ops.torch_call import users_targets
from runtime.execution.protocol import DeviceProtocol
from runtime.group import NUMPY, Args, Backend, DeviceFault, DeviceLost, Result
from runtime.ray_backend.actor import DeviceActor, HostInfo
from runtime.ray_backend.connection import CONNECTION
from runtime.ray_backend.torch_actor import TorchDeviceActor
from runtime.system.host import room_in, share_of_cores, usable_cores
from runtime.transport import tcp
from runtime.transport.link import PeerLost
from runtime.transport.shared_memory import Address, link_bytes
from runtime.transport.tcp_server import HostAndPort

_PLACEMENT_SECONDS = 15.0
_REPLACEMENT_SECONDS = 120.0
"""After a fault. Ray has to notice that a host has gone, and another may have to start."""
_START_SECONDS = 120.0
_PING_SECONDS = 0.5
SILENCE_SECONDS = 20.0
"""A device that answers no ping for this long counts as hung."""
_TOKEN_CPU = 0.001
"""What a device reserves of the private Ray, where devices may outnumber cores."""


class RayPool:
    """The `Pool` whose devices are Ray actors. It notices a device that dies or hangs."""

    def __init__(
        self,
        size: int,
        address: str | None = None,
        transport: str = "auto",
        index: int = 0,
        pools: int = 1,
        backend: Backend = NUMPY,
    ) -> None:
        """This pool is number `index` of `pools` that run side by side."""
        self._index, self._pools = index, pools
        self.size, self._transport, self.backend = size, transport, backend
        self.threads, self.devices_per_core = 1, 1.0
        self.hosts: list[str] = []
        self.processor, self.memory, self.room, self.link_bytes = "", 0, 0, 0
        self._aborted = False
        self._actors: list[Any] = []
        self._group: Any = None
        CONNECTION.acquire(size * pools, address, backend.has_gpus)
        self._open = True
        try:
            is_sure = CONNECTION.private and not backend.has_gpus
            self._start(_START_SECONDS if is_sure else _PLACEMENT_SECONDS)
        except DeviceFault as fault:
            cause, private = (
                f"the devices did not start: {str(fault).rstrip('.')}.",
                CONNECTION.private,
            )
            self.close()
            if private:
                raise ClusterFault(
                    f"{cause} The machine may be busy or short of memory."
                ) from fault
            advice = "Every node needs shardtune, installed or shipped with the job."
            raise ClusterError(f"{cause} {advice}") from fault
        except BaseException:
            self.close()
            raise

    def call(
        self, method: Callable[[DeviceProtocol, *Args], Result], arguments: Sequence[tuple[*Args]]
    ) -> list[Result]:
        if method is DeviceProtocol.load:
            self._define_operators(cast(Any, arguments[0])[0])
        pairs = zip(self._actors, arguments, strict=False)
        return self._gather([actor.call.remote(method.__name__, *each) for actor, each in pairs])

    def _define_operators(self, job: Job) -> None:
        targets = users_targets(node for stage in job.stages for node in stage.program.graph.nodes)
        if targets:
            from runtime.ray_backend.custom_operators import definitions  # it imports torch

            pickled = definitions(sorted(targets))
            self._gather([actor.define_operators.remote(pickled) for actor in self._actors])

    def restart(self) -> None:
        self._stop()
        try:
            self._start(_REPLACEMENT_SECONDS)
        except ClusterError as error:
            raise ClusterFault(*error.args) from error

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        if self._open:
            self._open = False
            if ray.is_initialized():
                self._stop()
            CONNECTION.release()

    def _reserve(self, patience: float) -> float:
        """Reserve a CPU, and any GPU, for each device, on as few hosts as possible."""
        cpus = _TOKEN_CPU if CONNECTION.private else 1
        bundle = {"CPU": cpus, "GPU": 1} if self.backend.has_gpus else {"CPU": cpus}
        self._group = placement_group([bundle] * self.size, strategy="PACK")
        deadline = time.monotonic() + patience
        while not self._group.wait(1):
            self._check_not_stopped()
            if time.monotonic() > deadline:
                raise ClusterError(self._shortage())
        return cpus

    def _shortage(self) -> str:
        available = ray.available_resources()
        kind = "GPU" if self.backend.has_gpus and available.get("GPU", 0) < self.size else "CPU"
        total = ray.cluster_resources().get(kind, 0)
        free = available.get(kind, 0) + self._index * self.size
        advice = f"Use fewer devices, or add {kind}s."
        if CONNECTION.private and kind == "GPU":
            advice = "Close the runs that hold devices first, with run.close()."
        groups = f"{self._pools} groups of " if self._pools > 1 else ""
        return (
            f"{groups}{self.size} devices need {self.size * self._pools} {kind}s, but the cluster "
            f"has {total:g}, of which {free:g} are free. {advice}"
        )

    def _start(self, patience: float) -> None:
        cpus = self._reserve(patience)
        # Ranks go host by host, so that the mesh's inner axes stay on shared memory.
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        is_torch = self.backend.library == "torch"
        kind: Any = TorchDeviceActor if is_torch else DeviceActor
        self._actors = [
            kind.options(
                num_cpus=cpus,
                num_gpus=int(self.backend.has_gpus),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            ).remote(rank, self._cores(rank))
            for rank, bundle in enumerate(sorted(nodes, key=lambda bundle: (nodes[bundle], bundle)))
        ]
        asked = [actor.host_info.remote() for actor in self._actors]
        self._describe(self._gather(asked, starting=True))
        if is_torch:
            self._connect_torch()
        else:
            self._connect()

    def _cores(self, rank: int) -> list[int]:
        """Nothing is pinned on a shared cluster, where other tenants' cores are not known."""
        if not CONNECTION.private:
            return []
        return share_of_cores(self._index, self._pools, rank, self.size)

    def _describe(self, places: Sequence[HostInfo]) -> None:
        self.hosts, self.processor = [place.host for place in places], places[0].processor
        crowd = Counter(self.hosts * (self._pools if CONNECTION.private else 1))
        self.memory = min(place.memory // crowd[place.host] for place in places)
        free = min(min(each.free_memory // crowd[each.host], each.allowance) for each in places)
        if CONNECTION.private:
            cores = usable_cores() // self._pools or usable_cores() / self._pools
            self.devices_per_core = max(1.0, self.size / cores)
            own = len(self._cores(0)) or usable_cores()  # fewer, if whole cores were left over
            self.threads = max(1, min(own, int(cores) // self.size))
        else:  # a device has reserved one CPU, and the others are not ours
            self.devices_per_core = max(1.0, *(crowd[each.host] / each.cores for each in places))
        if self.backend.has_gpus:  # each has one to itself
            self.memory, self.devices_per_core = min(place.memory for place in places), 1.0
            free = min(place.free_memory for place in places)
        self.room = room_in(free)

    def _connect_torch(self) -> None:
        on_one_host, actors = len(set(self.hosts)) == 1, self._actors
        opened = [actor.open_rendezvous.remote(on_one_host) for actor in actors]
        address = self._gather(opened, starting=True)[0]
        joined = [actor.connect.remote(address, self.size, self.threads) for actor in actors]
        self._gather(joined, starting=True)

    def _connect(self) -> None:
        hosts, own_core = self.hosts, self.devices_per_core == 1
        rings, listeners = self._open_rings(self._peers("shared")), self._listen(self._peers("tcp"))
        sizes = [link_bytes(ring) for each in rings for ring in each.values()]
        self.link_bytes = max([*sizes, tcp.LINK_BYTES if any(listeners) else 0])
        self._each(
            lambda rank, actor: actor.connect.remote(
                self._actors, hosts, rings[rank], listeners[rank], own_core, self.threads
            )
        )
        self._each(lambda rank, actor: actor.dismiss_cleaner.remote())

    def _peers(self, transport: str) -> list[list[int]]:
        """For each rank, the peers that it reaches by this transport."""

        def between(rank: int, peer: int) -> str:
            if self._transport != "auto":
                return self._transport
            return "shared" if self.hosts[rank] == self.hosts[peer] else "tcp"

        ranks = range(self.size)
        return [[p for p in ranks if p != rank and between(rank, p) == transport] for rank in ranks]

    def _open_rings(self, peers: list[list[int]]) -> list[dict[int, Address]]:
        """For each rank, the rings through which it sends to these peers."""
        if not any(peers):
            return [{} for _ in peers]
        # One size for all rings, chosen before any exists: members must cut messages alike.
        size = min(self._each(lambda rank, actor: actor.slot_bytes.remote(len(peers[rank]) + 1)))
        rings = self._each(lambda rank, actor: actor.open_rings.remote(peers[rank], size))
        return [{peer: rings[peer][rank] for peer in each} for rank, each in enumerate(peers)]

    def _listen(self, peers: list[list[int]]) -> list[dict[int, HostAndPort]]:
        """For each rank, where these peers listen. Nothing connects until a job needs it."""
        if not any(peers):
            return [{} for _ in peers]
        secret, on_one_host = secrets.token_bytes(32), len(set(self.hosts)) == 1
        found = self._each(
            lambda rank, actor: actor.listen.remote(peers[rank], secret, on_one_host)
        )
        return [{peer: found[peer] for peer in each} for each in peers]

    def _each(self, call: Callable[[int, Any], Any]) -> list[Any]:
        return self._gather([call(rank, actor) for rank, actor in enumerate(self._actors)])

    def _stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._group is not None:
            remove_placement_group(self._group)
        self._actors, self._group = [], None

    def _gather(self, calls: list[Any], starting: bool = False) -> list[Any]:
        """The results, or the first fault, since the others may be waiting for that device."""
        waiting, results = list(calls), {}
        pings: dict[Any, tuple[Any, float]] = {}
        while waiting:
            self._check_not_stopped()
            done, waiting = ray.wait(waiting, timeout=_PING_SECONDS)
            for call in done:
                results[call] = _result(call, calls.index(call))
            if not done:
                self._check_responsive(pings, _START_SECONDS if starting else SILENCE_SECONDS)
        return [results[call] for call in calls]

    def _check_not_stopped(self) -> None:
        check_deadline()
        if self._aborted:
            raise DeviceFault("the search was stopped")

    def _check_responsive(self, pings: dict[Any, tuple[Any, float]], silence: float) -> None:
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
        failed_to_start = getattr(error, "actor_init_failed", False)
        reason = str(error).strip().splitlines()[-1] if failed_to_start else type(error).__name__
        raise DeviceLost(f"device {rank} was lost: {reason}") from error
