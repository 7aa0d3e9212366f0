"""Sends tensors between the stages of a pipeline, with `isend` and `irecv`.

Under most schedules two stages send to each other at the same moment, so a send never waits. NCCL
runs a group's operations one after another and has no tags. So each direction between two ranks has
a process group of its own, and its messages are received in the order in which they were sent.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from opgraph.ir.dims import Shape, concrete
from opgraph.ir.job import MICRO, Job, Message
from opgraph.ops.collectives import STAGE_RECEIVE, STAGE_SEND
from runtime.torch_backend.groups import link_group
from runtime.torch_backend.tensors import as_bytes, torch_dtype


class _Expected(NamedTuple):
    """A message that another stage will send to this one."""

    channel: int
    micro_batch: int
    shape: Shape
    dtype: torch.dtype
    acknowledges: int
    """How many of this stage's messages the other has received by the time that it sends this."""


class _Transfer(NamedTuple):
    tensor: torch.Tensor
    work: Any
    """None for an empty tensor, which does not travel."""

    def wait(self) -> torch.Tensor:
        if self.work:
            self.work.wait()
        return self.tensor


def _expected(job: Job, source: int, target: int) -> list[_Expected]:
    counts = {message: count for count, message in enumerate(job.messages(target, source), 1)}
    stage, received, expected = job.stages[source], 0, []
    for action in stage.actions:
        for node in stage.nodes(action):
            if node.op is STAGE_RECEIVE and node.attrs["peer"] == target:
                received = max(received, counts[Message(node.attrs["channel"], action.micro_batch)])
            elif node.op is STAGE_SEND and node.attrs["peer"] == target:
                (value,) = node.inputs
                message = node.attrs["channel"], action.micro_batch
                dtype = torch_dtype(value.dtype)
                expected.append(_Expected(*message, value.shape, dtype, received))
    return expected


class StageLink:
    """One rank's messages to and from the rank that has its coordinates in another stage.

    A tensor that was sent is held until a later message from the peer shows that it has arrived.
    Waiting for it any sooner could deadlock, and Gloo cannot tell whether a send has ended.
    """

    def __init__(
        self, rank: int, peer: int, expected: list[_Expected], device: torch.device
    ) -> None:
        self._rank, self._peer, self._expected, self._device = rank, peer, expected, device
        # Gloo moves nothing until the receive is posted. On a GPU, one that is posted early would
        # keep a kernel spinning.
        self._posts_early = device.type == "cpu"
        self._sending: deque[_Transfer] = deque()
        self._posted: _Transfer | None = None
        self._arrived: dict[int, deque[torch.Tensor]] = defaultdict(deque)
        self._sent = self._received = 0
        self._sizes: Mapping[str, int] = {}

    def begin_step(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has the step's dynamic sizes and the rank's coordinates."""
        self._sizes = sizes
        self._sent = self._received = 0
        self._post_early()

    def send(self, tensor: torch.Tensor) -> None:
        """The tensor must not be written to afterwards."""
        tensor, group = tensor.contiguous(), link_group(self._rank, self._peer)
        work = dist.isend(as_bytes(tensor), self._peer, group) if tensor.numel() else None
        self._sending.append(_Transfer(tensor, work))
        self._sent += 1

    def receive(self, channel: int) -> torch.Tensor:
        """The channel's next tensor. Whatever was sent ahead of it is received first, and kept."""
        while not self._arrived[channel]:
            message = self._expected[self._received]
            self._arrived[message.channel].append((self._posted or self._post()).wait())
            self._posted, self._received = None, self._received + 1
            self._wait_for_sends(message.acknowledges)
            self._post_early()
        return self._arrived[channel].popleft()

    def end_step(self) -> None:
        self._wait_for_sends(self._sent)

    def _wait_for_sends(self, count: int) -> None:
        """Wait for the first `count` sends of the step."""
        while self._sent - len(self._sending) < count:
            self._sending.popleft().wait()

    def _post_early(self) -> None:
        if self._posts_early and self._received < len(self._expected):
            self._posted = self._post()

    def _post(self) -> _Transfer:
        message, group = self._expected[self._received], link_group(self._peer, self._rank)
        shape = concrete(message.shape, {**self._sizes, MICRO: message.micro_batch})
        tensor = torch.empty(shape, dtype=message.dtype, device=self._device)
        work = dist.irecv(as_bytes(tensor), self._peer, group) if tensor.numel() else None
        return _Transfer(tensor, work)


def stage_links(job: Job, number: int, rank: int, device: torch.device) -> dict[int, StageLink]:
    """The links of `rank`, which is in stage `number`, by the number of the other stage."""
    program = job.stages[number].program
    peers = {n.attrs["peer"] for n in program.graph.nodes if n.op in (STAGE_SEND, STAGE_RECEIVE)}
    return {
        peer: StageLink(
            rank,
            rank + (peer - number) * program.devices,
            _expected(job, peer, number),
            device,
        )
        for peer in peers
    }
