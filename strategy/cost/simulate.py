"""Plays a job's actions with predicted node times, for the time of a step.

One rank stands for each stage, so the work does not grow with the number of devices. A stage has a
stream for computation, and one for communication along each mesh axis. A collective holds up the
computation until it ends, unless a later Wait node does that instead. Where the two overlap, they
slow each other by the link's `contention`.

What a stage sends to another travels meanwhile, one message at a time on each link, and a stage
that needs a message waits until it has arrived. Each section is played node by node only once, so
more micro-batches cost little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Node
from opgraph.ir.job import Action, Job
from opgraph.ops.collectives import (
    AMONG_RANKS,
    STAGE_RECEIVE,
    STAGE_SEND,
    WAIT,
    awaited,
)
from strategy.cost.collectives import widest_group
from strategy.cost.hardware import Hardware
from strategy.layouts.layout import Axes, Mesh

_COLLECTIVES = frozenset(AMONG_RANKS)
_NETWORK = "network"
_FREE = 0.0, 0.0
"""The state of a stream that has had no collective."""


class Deadlock(Exception):
    """Stages wait for each other for ever: a bug in whatever made the job."""


class Interval(NamedTuple):
    action: Action
    start: float
    """When its first kernel starts, after waiting for its operands."""
    end: float


@dataclass(frozen=True)
class Simulation:
    """Times are in seconds."""

    step: float
    exposed_comm: float
    """Spent in communication and not in computing, on the stage where that is longest."""
    idle: float
    """Spent waiting for other stages, on average over the stages."""
    timeline: tuple[tuple[Interval, ...], ...]
    """For each stage, when it runs each action."""
    busy: tuple[float, ...]
    """For each stage, the time in which it does not wait for another."""


class Transfer(NamedTuple):
    """One end of the messages on a channel between two stages."""

    channel: Hashable
    target: int | None = None
    """The stage to which they are sent. None at the end that receives them."""
    seconds: float = 0.0
    """For how long each is under way."""


class Run(NamedTuple):
    """The nodes of a section up to a transfer between stages, or up to the section's end."""

    seconds: float
    comm: float
    is_empty: bool
    transfer: Transfer | None = None


def simulate(
    job: Job, node_seconds: Sequence[float], hardware: Hardware | None = None
) -> Simulation:
    """`node_seconds` has the time of each node of the job's program, over all micro-batches.

    For a StageReceive, that is the time that its messages are under way. Without `hardware`, all
    devices are on one host.
    """
    seconds = {
        node: total / job.repeats(node)
        for node, total in zip(job.program.graph.nodes, node_seconds, strict=True)
    }
    flights = {n.attrs["channel"]: seconds[n] for n in seconds if n.op is STAGE_RECEIVE}
    hardware = hardware or Hardware(devices_per_host=job.devices)
    streams = Streams(job.stages[0].program.mesh, job.devices, hardware)
    sections: dict[int, list[Run]] = {}

    def runs(stage: int, action: Action) -> list[Run]:
        nodes = job.stages[stage].nodes(action)
        if id(nodes) not in sections:
            sections[id(nodes)] = list(_runs(streams, nodes, seconds, flights))
        return sections[id(nodes)]

    return play([stage.actions for stage in job.stages], runs, hardware.overlaps)


def play(
    actions: Sequence[Sequence[Action]],
    runs: Callable[[int, Action], Sequence[Run]],
    overlaps: bool,
) -> Simulation:
    """The step in which each stage goes through its `actions`, given what each consists of."""
    arrivals: dict[Hashable, float] = {}
    players = [_Player(arrivals, overlaps) for _ in actions]
    playing = [each.play(actions[n], partial(runs, n)) for n, each in enumerate(players)]
    while playing:
        check_deadline()
        sent = len(arrivals)
        waiting = [each for each in playing if next(each, False)]
        if len(waiting) == len(playing) and len(arrivals) == sent:
            raise Deadlock(f"{len(waiting)} stages wait for messages that are never sent")
        playing = waiting
    step, busy = max(each.now for each in players), tuple(each.busy for each in players)
    return Simulation(
        step,
        max(each.comm for each in players),
        max(0.0, step - sum(busy) / len(busy)),
        tuple(tuple(each.timeline) for each in players),
        busy,
    )


class Streams:
    """Plays the kernels and collectives of a section.

    Overlapping work is slowed alike on both sides, so the order of events is that of a clock
    without contention. The real time is longer by `contention` times the overlap: a collective is
    charged for all of its length when it starts, and the time spent waiting for it is refunded.
    """

    def __init__(self, mesh: Mesh, devices: int, hardware: Hardware) -> None:
        self.hardware, self._mesh, self._devices = hardware, mesh, devices
        self._streams = cache(self._streams_of)
        self._clock = 0.0
        self._latest: dict[Hashable, tuple[float, float]] = {}
        """For each stream, when its latest collective ends, and that collective's contention."""
        self._under_way: dict[Hashable, tuple[float, float]] = {}
        self._real = self._comm = 0.0

    def compute(self, seconds: float) -> None:
        self._clock += seconds
        self._real += seconds

    def communicate(self, axes: Axes, seconds: float) -> None:
        """A collective that holds up the computation."""
        for stream in self._streams(axes):
            self._wait_until(*self._latest.get(stream, _FREE))
        self.compute(seconds)
        self._comm += seconds

    def start(self, name: Hashable, axes: Axes, seconds: float) -> None:
        """A collective in the background, until `wait` is called with its name."""
        if not self.hardware.overlaps:
            self.communicate(axes, seconds)
            return
        streams = self._streams(axes)
        start = max(self._clock, *(self._latest.get(each, _FREE)[0] for each in streams))
        contention = self.hardware.contention(_NETWORK in streams)
        self._under_way[name] = start + seconds, contention
        self._latest |= dict.fromkeys(streams, self._under_way[name])
        self._real += contention * seconds

    def wait(self, name: Hashable) -> None:
        self._wait_until(*self._under_way.pop(name, _FREE))

    def run(self, is_empty: bool, transfer: Transfer | None = None) -> Run:
        """What was played since the last call."""
        run = Run(self._real, self._comm, is_empty, transfer)
        self._real = self._comm = 0.0
        return run

    def _streams_of(self, axes: Axes) -> tuple[Hashable, ...]:
        """Collectives between hosts share the network, whatever their axes."""
        group = widest_group(self._mesh, axes, self._devices, self.hardware.devices_per_domain)
        return (*axes, _NETWORK) if group.hosts > 1 else axes

    def _wait_until(self, end: float, contention: float) -> None:
        if (blocked := end - self._clock) > 0:
            self._clock = end
            self._real += (1 - contention) * blocked
            self._comm += blocked


def _runs(
    streams: Streams,
    nodes: Sequence[Node],
    seconds: Mapping[Node, float],
    flights: Mapping[int, float],
) -> Iterator[Run]:
    background, is_empty = awaited(nodes), True
    for node in nodes:
        if node.op is STAGE_RECEIVE:
            yield streams.run(is_empty, Transfer(node.attrs["channel"]))
        elif node.op is STAGE_SEND:
            streams.communicate((), seconds[node])
            channel = node.attrs["channel"]
            yield streams.run(False, Transfer(channel, node.attrs["peer"], flights[channel]))
        elif node.op in _COLLECTIVES and node.outputs[0].name in background:
            streams.start(node.outputs[0].name, node.attrs["axes"], seconds[node])
        elif node.op in _COLLECTIVES:
            streams.communicate(node.attrs["axes"], seconds[node])
        else:
            if node.op is WAIT:
                streams.wait(node.inputs[0].name)
            streams.compute(seconds[node])
        is_empty = node.op in (STAGE_RECEIVE, STAGE_SEND)
    yield streams.run(is_empty)


class _Player:
    """One stage's progress through its actions."""

    def __init__(self, arrivals: dict[Hashable, float], overlaps: bool) -> None:
        """`arrivals` has the messages of all stages, by their channel and their micro-batch."""
        self._arrivals, self._overlaps = arrivals, overlaps
        self._link_free: dict[int, float] = defaultdict(float)
        self.now = self.busy = self.comm = 0.0
        self.timeline: list[Interval] = []

    def play(
        self, actions: Sequence[Action], runs: Callable[[Action], Sequence[Run]]
    ) -> Iterator[bool]:
        """Yields True whenever it needs a message that has not been sent yet."""
        for action in actions:
            start = None
            for seconds, comm, is_empty, transfer in runs(action):
                start = self.now if start is None and not is_empty else start
                self._spend(seconds, comm)
                if transfer is None:
                    continue
                message = transfer.channel, action.micro_batch
                if transfer.target is None:
                    while message not in self._arrivals:
                        yield True
                    self.now = max(self.now, self._arrivals[message])
                    continue
                arrival = max(self.now, self._link_free[transfer.target]) + transfer.seconds
                self._arrivals[message] = self._link_free[transfer.target] = arrival
                if not self._overlaps:
                    self._spend(arrival - self.now, arrival - self.now)
            if start is not None:
                self.timeline.append(Interval(action, start, self.now))

    def _spend(self, seconds: float, comm: float) -> None:
        self.now += seconds
        self.busy += seconds
        self.comm += comm
