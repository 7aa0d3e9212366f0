"""The device of `--backend torch`: it takes steps with the graphs that `parallelize` runs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from opgraph.evaluation.evaluate import Arrays, Results
from opgraph.ir.job import Job
from opgraph.ops.collectives import AMONG_RANKS, STAGE_RECEIVE, STAGE_SEND
from runtime.execution.executor import Timing
from runtime.execution.holdings import Holdings
from runtime.execution.protocol import StepProfile, typical_node_seconds
from runtime.execution.tasks import Read
from runtime.system.preemption import preemption_clock
from runtime.system.slowdown import SlowdownMeter
from runtime.torch_backend.checks import without_tf32
from runtime.torch_backend.collectives import received_bytes
from runtime.torch_backend.groups import create_groups, process_group
from runtime.torch_backend.peak_memory import peak_bytes
from runtime.torch_backend.runner import Runner, StepResults, Tensors
from runtime.torch_backend.stopwatch import Stopwatch
from runtime.torch_backend.tensors import from_numpy, to_numpy, torch_dtype
from runtime.transport.link import PeerLost

_HEADINGS = {**dict.fromkeys((*AMONG_RANKS, STAGE_SEND), "comm"), STAGE_RECEIVE: "idle"}
_TIMED_SEED = 0
"""Steps that are measured let a GPU's kernels draw dropout masks, as `parallelize` does."""
_CONNECTION_LOST = ("gloo/transport", "by peer")
"""Gloo raises a plain RuntimeError when a peer has gone."""


@contextmanager
def _naming_faults() -> Iterator[None]:
    """Tell the driver of the faults that say nothing about the plan."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from error
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or any(x in str(error) for x in _CONNECTION_LOST):
            raise PeerLost(str(error)) from error
        raise


def _copies(tensors: Tensors) -> Arrays:
    return {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}


class TorchDevice(Holdings[torch.Tensor]):
    """One rank of `torch.distributed`, which must have been initialised, on a CPU or a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._rank = device, dist.get_rank()
        self._inputs: Tensors = {}
        self._sizes: Mapping[str, int] = {}
        self._loaded: _Loaded | None = None
        self._meter = SlowdownMeter()

    @_naming_faults()
    def load(self, job: Job, keep: Collection[str], spill: bool) -> None:
        self._loaded, self._inputs = None, {}
        self._weights = {name: self._weights[name] for name in keep}
        create_groups(job, self._device)
        ranks = process_group(range(job.devices))
        if self._rank < job.devices:
            self._loaded = _Loaded(job, self._rank, self._device, ranks)

    @_naming_faults()
    def store(self, weights: Mapping[str, np.ndarray | Read]) -> None:
        for name, each in weights.items():
            array = each.array() if isinstance(each, Read) else each
            self._weights[name] = from_numpy(array).to(self._device)

    @_naming_faults()
    def feed(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._inputs = {
            value.name: from_numpy(inputs[value.name]).to(self._device, torch_dtype(value.dtype))
            for value in self._current.runner.program.graph.inputs
        }

    @_naming_faults()
    def run(
        self, inputs: Arrays, sizes: Mapping[str, int], steps: int, with_gradients: bool
    ) -> list[Results]:
        self.feed(inputs, sizes)
        with without_tf32(self._device):
            taken = (self._step(with_gradients=with_gradients) for _ in range(steps))
            return [Results(_copies(each.outputs), {}, _copies(each.gradients)) for each in taken]

    @_naming_faults()
    def record(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        self.feed(inputs, sizes)
        with without_tf32(self._device):
            results = self._step(with_gradients=True)
        for kind, tensors in (("outputs", results.outputs), ("gradients", results.gradients)):
            for name, tensor in tensors.items():
                self._keep(kind, name, to_numpy(tensor))

    def state(self, names: Collection[str]) -> Arrays:
        return {name: to_numpy(self._weights[name]) for name in names}

    @_naming_faults()
    def time(self, steps: int) -> list[Timing]:
        timings, slow_before = [], self._lost_share()
        for _ in range(steps):
            spent, lost = self._timed_step(self._current.by_heading)
            timings.append(Timing(sum(spent.values()), spent["comm"], spent["idle"], lost))
        share = min(slow_before, self._lost_share())
        return [timing.slowed_by(share) for timing in timings]

    def _lost_share(self) -> float:
        if self._device.type == "cuda":  # The speed of a core says little about a GPU's.
            return 0.0
        self._synchronize()
        return self._meter.lost_share(self._current.job.devices)

    @_naming_faults()
    def profile(self, steps: int) -> StepProfile:
        loaded = self._current
        tensors = chain(self._weights.values(), self._inputs.values())
        peak = peak_bytes(partial(self._step, seed=_TIMED_SEED), tensors, self._device)
        timed = [self._timed_step(loaded.by_node)[0] for _ in range(steps)]
        own = set(loaded.runner.program.graph.nodes)
        names = [node.name if node in own else "" for node in loaded.job.program.graph.nodes]
        return StepProfile(
            typical_node_seconds([each[name] if name else 0.0 for name in names] for each in timed),
            received_bytes(loaded.job, self._rank, self._sizes),
            peak,
            {name: tensor.nbytes for name, tensor in self._weights.items()},
        )

    def _as_array(self, tensor: torch.Tensor, index: Any) -> np.ndarray:
        return to_numpy(tensor[index])

    @property
    def _current(self) -> _Loaded:
        assert self._loaded, "load a job first"
        return self._loaded

    def _synchronize(self) -> None:
        """Wait for the job's other devices, so that all begin together."""
        dist.all_reduce(torch.zeros(1, device=self._device), group=self._current.ranks)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _timed_step(self, stopwatch: Stopwatch) -> tuple[dict[Hashable, float], float]:
        """The seconds under each label, and those for which the device was preempted."""
        # Emitting is not part of a step.
        for call in self._current.runner.calls(self._sizes, seed=_TIMED_SEED):
            stopwatch.instrument(call.emitted.module)
        with preemption_clock() as preempted:
            self._synchronize()
            before = preempted()
            spent = stopwatch.time(partial(self._step, stopwatch, seed=_TIMED_SEED))
            return spent, max(0.0, preempted() - before)

    def _step(
        self,
        stopwatch: Stopwatch | None = None,
        with_gradients: bool = False,
        seed: int | None = None,
    ) -> StepResults:
        """The step is handed the weights that it updates, so that each is freed as it dies."""
        runner = self._current.runner
        arguments = self._inputs | self._weights
        for name in runner.program.graph.updates:
            del self._weights[name]
        instrument = stopwatch.instrument if stopwatch else None
        results = runner.step(arguments, self._sizes, with_gradients, instrument, seed)
        self._weights |= {name: new.contiguous() for name, new in results.updates.items()}
        if fault := results.fault:
            raise fault
        return results._replace(updates={})


class _Loaded:
    """A job, and what one rank needs to run and to time it."""

    def __init__(self, job: Job, rank: int, device: torch.device, ranks: object) -> None:
        self.job, self.runner = job, Runner(job, rank, device)
        self.ranks = ranks
        """The job's ranks as a process group."""
        headings = {node.name: _HEADINGS.get(node.op) for node in self.runner.program.graph.nodes}
        self.by_heading = Stopwatch(device, headings.get)
        self.by_node = Stopwatch(device, str, blocking=True)
