"""Raises the errors of training steps on a GPU, without making the host wait for any of them.

The host queues a step long before the GPU has seen its data, so it cannot know yet whether an index
was out of range. The ranks therefore agree on that among their GPUs. If one was, the step gives NaN
for its loss, leaves the buffers as they were, and has gradients of zero. The first call that finds
the step finished raises its error on all ranks, and so does anything that saves the weights.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from opgraph.errors import InputError
from runtime.torch_backend.checks import Checked
from shardtune.pytorch.world import World


class LateFaults:
    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._device = world, device
        self._pending: deque[tuple[Any, Checked]] = deque()
        """Each step's checks, with the event after which their ranges are in the host's memory."""

    def note(self, checked: Checked) -> torch.Tensor:
        """Whether a check failed on any rank, as a tensor on the GPU. Every rank must call this."""
        failed = checked.failed(self._device).to(torch.uint8)
        if self._world.size > 1:
            dist.all_reduce(failed, dist.ReduceOp.MAX)
        if checked.checks:
            seen = torch.stack([*checked.ranges])
            copy = torch.empty(seen.shape, dtype=seen.dtype, device="cpu", pin_memory=True)
            copy.copy_(seen, non_blocking=True)
            event: Any = torch.cuda.Event()
            event.record(torch.cuda.current_stream(self._device))
            self._pending.append((event, Checked(checked.checks, copy.unbind())))
        return failed.bool()

    def has_arrived(self) -> bool:
        """Whether a step that failed on this rank has finished. It never waits."""
        while self._pending and self._pending[0][0].query():
            if self._pending[0][1].fault():
                return True
            self._pending.popleft()
        return False

    def settle(self) -> None:
        """Wait for all steps, and raise the error of the first that failed. Every rank must call
        this."""
        if self._device.type != "cuda":
            return
        pending, self._pending = self._pending, deque()
        with self._world.together():
            for event, checked in pending:
                event.synchronize()
                if fault := checked.fault():
                    raise InputError(
                        f"{fault} That was in an earlier step, which gave gradients of zero."
                    )
