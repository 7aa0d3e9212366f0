"""One device: its weights, its program, and the steps that it takes. It knows nothing of Ray."""

from __future__ import annotations

import time
import tracemalloc
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from opgraph.evaluation.evaluate import Arrays, Results
from opgraph.ir.job import Job
from opgraph.ir.sources import Allocate
from opgraph.ops.collectives import awaited
from runtime.collectives.flat import Endpoint, barrier
from runtime.execution.executor import Executable, Timing, aligned_array
from runtime.execution.holdings import Holdings
from runtime.execution.protocol import StepProfile, typical_node_seconds
from runtime.execution.tasks import Read
from runtime.system.preemption import preemption_clock
from runtime.system.slowdown import SlowdownMeter
from runtime.system.spool import Allocator
from runtime.transport.link import Call

_STEPS_KEPT = 15


class Device(Holdings[np.ndarray]):
    """The device that computes with numpy kernels."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._job: Job | None = None
        self._executable: Executable | None = None
        self._barrier: list[Call] = []
        self._meter = SlowdownMeter()
        self._overlaps = False
        """Whether collectives run in the background, so that a timed step hides their times."""
        self._allocate: Allocate = aligned_array
        self._node_seconds: deque[np.ndarray] = deque(maxlen=_STEPS_KEPT)
        """Of the latest timed steps that no profile has used."""

    def load(self, job: Job, keep: Collection[str], spill: bool) -> None:
        self._executable, self._allocate = None, Allocator(0) if spill else aligned_array
        self._weights = {name: self._weights[name] for name in keep}
        self._job = job if self._endpoint.rank < job.devices else None
        self._overlaps = any(awaited(stage.program.graph.nodes) for stage in job.stages)
        self._barrier = barrier(self._endpoint, job.devices) if self._job else []

    def store(self, weights: Mapping[str, np.ndarray | Read]) -> None:
        """Copied, so that the object store can let go and the kernel can use huge pages."""
        for name, each in weights.items():
            if isinstance(each, Read):
                self._weights[name] = each.array(self._allocate)
            else:
                self._weights[name] = self._allocate(each.shape, each.dtype)
                self._weights[name][...] = each

    def feed(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        assert self._job
        if self._executable is None or self._executable.sizes != sizes:
            self._executable = None  # free its arena first
            self._node_seconds.clear()
            self._executable = Executable(
                self._job, self._endpoint, sizes, self._weights, self._allocate
            )
        self._executable.feed(inputs)

    def run(
        self, inputs: Arrays, sizes: Mapping[str, int], steps: int, with_gradients: bool
    ) -> list[Results]:
        self.feed(inputs, sizes)
        with np.errstate(all="ignore"):
            return [self._bound.step_for_results(with_gradients) for _ in range(steps)]

    def record(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        self.feed(inputs, sizes)
        with np.errstate(all="ignore"):
            self._bound.step_showing(self._keep, with_gradients=True)

    def state(self, names: Collection[str]) -> Arrays:
        return {name: self._weights[name] for name in names}

    def time(self, steps: int) -> list[Timing]:
        timings, executable = [], self._bound
        slow_before = self._lost_share()
        with np.errstate(all="ignore"), preemption_clock() as preempted:
            for _ in range(steps):
                self._synchronize()
                before = preempted()
                executable.step()
                lost = max(0.0, preempted() - before)
                timings.append(executable.last_timing()._replace(lost_seconds=lost))
                if not self._overlaps:
                    self._node_seconds.append(executable.last_node_seconds())
        share = min(slow_before, self._lost_share())
        return [timing.slowed_by(share) for timing in timings]

    def _lost_share(self) -> float:
        self._synchronize()
        return self._meter.lost_share(self._bound.job.devices)

    def profile(self, steps: int) -> StepProfile:
        executable = self._bound
        with np.errstate(all="ignore"):
            transient = self._traced_step()
            for _ in range(steps - len(self._node_seconds)):
                self._synchronize()
                (executable.step_without_overlap if self._overlaps else executable.step)()
                self._node_seconds.append(executable.last_node_seconds())
        node_seconds = typical_node_seconds(self._node_seconds)
        self._node_seconds.clear()
        weights = {name: array.nbytes for name, array in self._weights.items()}
        peers = [
            link for rank, link in self._endpoint.links.items() if rank < executable.job.devices
        ]
        buffers = sum(link.buffer_bytes for link in peers)
        peak = sum(weights.values()) + buffers + executable.allocated_bytes + transient
        return StepProfile(node_seconds, executable.received_bytes, peak, weights)

    def _as_array(self, tensor: np.ndarray, index: Any) -> np.ndarray:
        return tensor[index]

    def _traced_step(self) -> int:
        """The most memory that a step has allocated at any time."""
        tracemalloc.start()
        try:
            self._bound.step()
            peak = tracemalloc.get_traced_memory()[1]
            # Some Pythons crash if tracing stops while another thread waits to record
            # an allocation (CPython issue 128679). So peers finish, and waiting threads go first.
            self._synchronize()
            time.sleep(0.001)
            return peak
        finally:
            tracemalloc.stop()

    @property
    def _bound(self) -> Executable:
        assert self._executable, "feed the device first"
        return self._executable

    def _synchronize(self) -> None:
        for call in self._barrier:
            call()
