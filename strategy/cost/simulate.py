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
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Node
from opgraph.ir.job import Action, Job, Stage
from opgraph.ops.collectives import (
    COLLECTIVES,
    STAGE_RECEIVE,
    STAGE_SEND,
    WAIT,
    awaited,
)
from strategy.cost.collectives import widest_group
from strategy.cost.hardware import Hardware
from strategy.cost.unfolding import unfolded
from strategy.layouts.layout import Axes

_COLLECTIVES = frozenset(COLLECTIVES)
_COMMUNICATING = _COLLECTIVES | {STAGE_SEND}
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
    hidden_comm: float = 0.0
    """Spent in collectives while computing, on the stage where that is longest."""


class _Run(NamedTuple):
    """The nodes of a section up to a transfer between stages, or up to the section's end."""

    seconds: float
    comm: float
    hidden: float
    is_empty: bool
    transfer: Node | None = None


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
    network = _Network(seconds)
    hardware = hardware or Hardware(devices_per_host=job.devices)
    players = [
        _Player(stage, _Streams(job, seconds, hardware), network, hardware.overlaps)
        for stage in job.stages
    ]
    playing = [player.play() for player in players]
    while playing:
        sent = len(network.arrivals)
        waiting = [each for each in playing if next(each, False)]
        if len(waiting) == len(playing) and len(network.arrivals) == sent:
            raise Deadlock(f"{len(waiting)} stages wait for messages that are never sent")
        playing = waiting
    step, busy = max(each.now for each in players), tuple(each.busy for each in players)
    return Simulation(
        step,
        max(each.comm for each in players),
        max(0.0, step - sum(busy) / len(busy)),
        tuple(tuple(each.timeline) for each in players),
        busy,
        max(each.hidden for each in players),
    )


class _Network:
    """The messages between stages. One is known by its channel and its micro-batch."""

    def __init__(self, seconds: Mapping[Node, float]) -> None:
        self._flights = {n.attrs["channel"]: seconds[n] for n in seconds if n.op is STAGE_RECEIVE}
        self._link_free: dict[tuple[Stage, int], float] = defaultdict(float)
        self.arrivals: dict[tuple[int, int], float] = {}

    def send(self, stage: Stage, node: Node, micro_batch: int, now: float) -> float:
        """Returns when the message arrives."""
        link, channel = (stage, node.attrs["peer"]), node.attrs["channel"]
        self._link_free[link] = max(now, self._link_free[link]) + self._flights[channel]
        self.arrivals[channel, micro_batch] = self._link_free[link]
        return self._link_free[link]


class _Streams:
    """Plays the sections of one stage.

    Overlapping work is slowed alike on both sides, so the order of events is that of a clock
    without contention. The real time is longer by `contention` times the overlap: a collective is
    charged for all of its length when it starts, and the time spent waiting for it is refunded.
    """

    def __init__(self, job: Job, seconds: Mapping[Node, float], hardware: Hardware) -> None:
        self._job, self._seconds, self._hardware = job, seconds, hardware
        self._clock = 0.0
        self._latest: dict[Hashable, tuple[float, float]] = {}
        """For each stream, when its latest collective ends, and that collective's contention."""
        self._real = self._comm = self._hidden = 0.0

    def runs(self, nodes: Sequence[Node]) -> Iterator[_Run]:
        background = awaited(nodes) if self._hardware.overlaps else set()
        ends: dict[str, tuple[float, float]] = {}
        is_empty = True
        for node in nodes:
            op, seconds = node.op, self._seconds[node]
            if op is STAGE_RECEIVE:
                yield self._run(is_empty, node)
                is_empty = True
                continue
            is_empty = False
            if op in _COLLECTIVES and node.outputs[0].name in background:
                ends[node.outputs[0].name] = self._start(node.attrs["axes"], seconds)
                continue
            if op in _COLLECTIVES and background:
                for stream in self._streams(node.attrs["axes"]):
                    self._wait(*self._latest.get(stream, _FREE))
            elif op is WAIT and background:
                self._wait(*ends.get(node.inputs[0].name, _FREE))
            self._clock += seconds
            self._real += seconds
            if op in _COMMUNICATING:
                self._comm += seconds
            if op is STAGE_SEND:
                yield self._run(is_empty, node)
                is_empty = True
        yield self._run(is_empty, None)

    def _run(self, is_empty: bool, transfer: Node | None) -> _Run:
        run = _Run(self._real, self._comm, self._hidden, is_empty, transfer)
        self._real = self._comm = self._hidden = 0.0
        return run

    def _streams(self, axes: Axes) -> tuple[Hashable, ...]:
        """Collectives between hosts share the network, whatever their axes."""
        mesh, per_host = self._job.stages[0].program.mesh, self._hardware.devices_per_host
        is_far = widest_group(mesh, axes, self._job.devices, per_host).hosts > 1
        return (*axes, _NETWORK) if is_far else axes

    def _start(self, axes: Axes, seconds: float) -> tuple[float, float]:
        streams = self._streams(axes)
        start = max(self._clock, *(self._latest.get(each, _FREE)[0] for each in streams))
        contention = self._hardware.contention(_NETWORK in streams)
        self._latest |= dict.fromkeys(streams, (start + seconds, contention))
        self._real += contention * seconds
        self._hidden += seconds
        return start + seconds, contention

    def _wait(self, end: float, contention: float) -> None:
        if (blocked := end - self._clock) > 0:
            self._clock = end
            self._real += (1 - contention) * blocked
            self._comm += blocked
            self._hidden -= blocked


class _Player:
    """One stage's progress through its actions."""

    def __init__(self, stage: Stage, streams: _Streams, network: _Network, overlaps: bool) -> None:
        self._stage, self._streams, self._network = stage, streams, network
        self._overlaps = overlaps
        self.now = self.busy = self.comm = self.hidden = 0.0
        self.timeline: list[Interval] = []

    def play(self) -> Iterator[bool]:
        """Yields True whenever it needs a message that has not been sent yet."""
        sections: dict[int, list[_Run]] = {}
        for action in self._stage.actions:
            check_deadline()
            if id(nodes := self._stage.nodes(action)) not in sections:
                sections[id(nodes)] = list(self._streams.runs(unfolded(nodes)))
            start = None
            for seconds, comm, hidden, is_empty, transfer in sections[id(nodes)]:
                start = self.now if start is None and not is_empty else start
                self._spend(seconds, comm)
                self.hidden += hidden
                if transfer is None:
                    continue
                if transfer.op is STAGE_SEND:
                    arrival = self._network.send(
                        self._stage, transfer, action.micro_batch, self.now
                    )
                    if not self._overlaps:
                        self._spend(arrival - self.now, arrival - self.now)
                    continue
                message = transfer.attrs["channel"], action.micro_batch
                while message not in self._network.arrivals:
                    yield True
                self.now = max(self.now, self._network.arrivals[message])
            if start is not None:
                self.timeline.append(Interval(action, start, self.now))

    def _spend(self, seconds: float, comm: float) -> None:
        self.now += seconds
        self.busy += seconds
        self.comm += comm
