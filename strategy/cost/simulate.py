"""Plays a job's actions with predicted node times, for the time of a step.

One rank stands for each stage, so the work does not grow with the number of devices. A stage's
kernels and collectives take its time in turn. What it sends to another stage travels meanwhile,
one message at a time on each link, and a stage that needs a message waits until it has arrived.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from opgraph.ir.graph import Node
from opgraph.ir.job import Action, Job, Stage
from opgraph.ops.collectives import COLLECTIVES, STAGE_RECEIVE, STAGE_SEND, STAGE_TRANSFERS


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


class _Run(NamedTuple):
    """Consecutive nodes within a stage, or else one transfer between stages."""

    seconds: float
    comm: float
    transfer: Node | None = None


def simulate(job: Job, node_seconds: Sequence[float]) -> Simulation:
    """`node_seconds` has the time of each node of the job's program, over all micro-batches.

    For a StageReceive, that is the time that its messages are under way.
    """
    seconds = {
        node: total / job.repeats(node)
        for node, total in zip(job.program.graph.nodes, node_seconds, strict=True)
    }
    network = _Network(seconds)
    players = [_Player(stage, seconds, network) for stage in job.stages]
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
    )


class _Network:
    """The messages between stages. One is known by its channel and its micro-batch."""

    def __init__(self, seconds: Mapping[Node, float]) -> None:
        self._flights = {n.attrs["channel"]: seconds[n] for n in seconds if n.op is STAGE_RECEIVE}
        self._link_free: dict[tuple[Stage, int], float] = defaultdict(float)
        self.arrivals: dict[tuple[int, int], float] = {}

    def send(self, stage: Stage, node: Node, micro_batch: int, now: float) -> None:
        link, channel = (stage, node.attrs["peer"]), node.attrs["channel"]
        self._link_free[link] = max(now, self._link_free[link]) + self._flights[channel]
        self.arrivals[channel, micro_batch] = self._link_free[link]


class _Player:
    """One stage's progress through its actions."""

    def __init__(self, stage: Stage, seconds: Mapping[Node, float], network: _Network) -> None:
        self._stage, self._seconds, self._network = stage, seconds, network
        self.now = self.busy = self.comm = 0.0
        self.timeline: list[Interval] = []

    def play(self) -> Iterator[bool]:
        """Yields True whenever it needs a message that has not been sent yet."""
        sections: dict[Action, list[_Run]] = {}
        for action in self._stage.actions:
            if (section := action._replace(micro_batch=0)) not in sections:
                sections[section] = list(self._runs(self._stage.nodes(action)))
            start = None
            for seconds, comm, transfer in sections[section]:
                if transfer and transfer.op is STAGE_RECEIVE:
                    message = transfer.attrs["channel"], action.micro_batch
                    while message not in self._network.arrivals:
                        yield True
                    self.now = max(self.now, self._network.arrivals[message])
                    continue
                start = self.now if start is None else start
                self.now, self.busy = self.now + seconds, self.busy + seconds
                self.comm += comm
                if transfer:
                    self._network.send(self._stage, transfer, action.micro_batch, self.now)
            if start is not None:
                self.timeline.append(Interval(action, start, self.now))

    def _runs(self, nodes: Sequence[Node]) -> Iterator[_Run]:
        seconds = self._seconds
        for transfers, group in groupby(nodes, key=lambda node: node.op in STAGE_TRANSFERS):
            run = list(group)
            if transfers:
                copying = [seconds[node] * (node.op is STAGE_SEND) for node in run]
                yield from map(_Run, copying, copying, run)
            else:
                comm = sum(seconds[node] for node in run if node.op in COLLECTIVES)
                yield _Run(sum(map(seconds.__getitem__, run)), comm)
