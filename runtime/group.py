"""The driver's side of a group of devices: placing shards, running, timing and collecting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol, Self, TypeVar, TypeVarTuple

import numpy as np

from opgraph.evaluate import Arrays
from opgraph.ir.box import Box, coordinates
from opgraph.ir.dims import concrete
from opgraph.ir.dtypes import stored_as
from opgraph.ir.graph import Weight
from opgraph.ir.job import Job
from opgraph.ir.program import Program
from runtime.execution.protocol import DeviceProtocol, StepProfile

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_BATCH_BYTES = 64 << 20
"""Weights travel in batches of about this size, so that the object store can be small."""


class DeviceFault(RuntimeError):
    """A device raised, died or hung. The group must be restarted before it is used again."""


class DeviceLost(DeviceFault):
    """The fault was the device's or its host's, and says nothing of the plan."""


class Pool(Protocol):
    """A fixed number of devices, connected to each other."""

    size: int
    threads: int
    """BLAS threads of each device."""
    devices_per_core: float
    hosts: list[str]
    """The host of each rank."""
    processor: str
    memory: int
    """Each device's share of its host's bytes."""
    link_bytes: int
    """The shared memory that a device maps for each peer on its host."""

    def call(
        self, method: Callable[[DeviceProtocol, *Args], Result], arguments: Sequence[tuple[*Args]]
    ) -> list[Result]:
        """Call a method on the first `len(arguments)` ranks at once, each with its own arguments.

        `method` is one of the protocol's, such as `DeviceProtocol.run`. Each device runs its own
        method of that name.
        """

    def restart(self) -> None: ...

    def abort(self) -> None:
        """Make calls fail, those under way too. Any thread may call this."""

    def close(self) -> None: ...


Shards = list[tuple[Box, np.ndarray]]
"""One tensor, as every rank holds it."""


@dataclass(frozen=True)
class Measurement:
    steps: tuple[float, ...]
    """Each step's seconds on its slowest device."""
    compute: float
    comm: float
    """Median seconds per step, on the device where they are largest."""

    @property
    def median(self) -> float:
        return float(np.median(self.steps))

    @property
    def spread(self) -> float:
        return float(np.subtract(*np.percentile(self.steps, [75, 25])))


def summarize(timings: np.ndarray) -> Measurement:
    """`timings` is indexed by rank, step, and (seconds, of which communication)."""
    total, comm = timings[..., 0], timings[..., 1]
    parts = (float(np.median(part, axis=1).max()) for part in (total - comm, comm))
    return Measurement(tuple(total.max(axis=0).tolist()), *parts)


def assemble(shards: Shards) -> np.ndarray:
    box, array = shards[0]
    whole = np.empty(concrete(box.global_shape, {}), array.dtype)
    for box, array in dict(shards).items():
        box.select(whole)[...] = box.select(array, box)
    return whole


class DeviceGroup:
    """Runs jobs on a pool. It cuts whole tensors into shards, and labels results with boxes."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.closed = self._broken = False
        self.job: Job | None = None
        self._loaded: list[dict[str, tuple]] = [{} for _ in range(pool.size)]
        self._sizes: Mapping[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def abort(self) -> None:
        self.closed = True
        self.pool.abort()

    def close(self) -> None:
        self.closed = True
        self.pool.close()

    def mark_broken(self) -> None:
        """After a fault, devices may be waiting for each other, with messages half sent."""
        self._broken = True

    def ensure_started(self) -> None:
        if self._broken:
            self.job, self._loaded = None, [{} for _ in range(self.pool.size)]
            self.pool.restart()
            self._broken = False

    def load(self, job: Job | Program, weights: Mapping[str, Weight]) -> None:
        """Send a job, and those shards of its weights that the devices do not have yet.

        A bare program is a job that runs it once. Training writes over the weights that it trains,
        so those are sent anew each time.
        """
        self.job = job = job if isinstance(job, Job) else Job(job)
        program, self._sizes = job.program, {}
        wanted: list[dict[str, tuple]] = [{} for _ in self._loaded]
        for name, weight in program.graph.weights.items():
            for rank, box in enumerate(self._boxes(program.arguments[name])):
                wanted[rank][name] = weights[name].source, weight.value.dtype, box
        self._loaded = [
            dict(old.items() & new.items()) for old, new in zip(self._loaded, wanted, strict=True)
        ]
        jobs = [job if rank < job.devices else None for rank in range(self.pool.size)]
        self.pool.call(
            DeviceProtocol.load,
            [(p, list(kept)) for p, kept in zip(jobs, self._loaded, strict=True)],
        )
        for batch in self._missing_shards(program, weights):
            self.pool.call(DeviceProtocol.store, [(shards,) for shards in batch])
        trained = program.graph.updates
        self._loaded = [{n: x for n, x in each.items() if n not in trained} for each in wanted]

    def run(
        self, inputs: Arrays, sizes: Mapping[str, int], steps: int = 1, probe: bool = False
    ) -> list[tuple[dict[str, Shards], dict[str, Shards]]]:
        """Take steps on one batch. Gives the outputs and the probes of each."""
        program = self.program
        ranks = self.pool.call(
            DeviceProtocol.run,
            [(shards, sizes, steps, probe) for shards in self._place(inputs, sizes)],
        )
        return [
            (
                self._collect(program.outputs, [each.outputs for each in step]),
                self._collect(program.probes, [each.probes for each in step]),
            )
            for step in zip(*ranks, strict=True)
        ]

    def feed(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        self.pool.call(
            DeviceProtocol.feed, [(shards, sizes) for shards in self._place(inputs, sizes)]
        )

    def state(self, names: Sequence[str]) -> dict[str, Shards]:
        """These weights, as the steps so far have left them."""
        return self._collect(
            self.program.arguments, self._everywhere(DeviceProtocol.state, list(names))
        )

    def time(self, steps: int) -> np.ndarray:
        """Timings of steps on the last batch, for `summarize`."""
        return np.array(self._everywhere(DeviceProtocol.time, steps))

    def profile(self) -> list[StepProfile]:
        return self._everywhere(DeviceProtocol.profile)

    @property
    def program(self) -> Program:
        assert self.job, "load a job first"
        return self.job.program

    def _everywhere(
        self, method: Callable[[DeviceProtocol, *Args], Result], *arguments: *Args
    ) -> list[Result]:
        return self.pool.call(method, [arguments] * self.program.devices)

    def _boxes(self, box: Box) -> list[Box]:
        mesh = self.program.mesh
        return [box.at({**self._sizes, **coordinates(mesh, rank)}) for rank in range(prod(mesh))]

    def _place(self, inputs: Arrays, sizes: Mapping[str, int]) -> list[dict[str, np.ndarray]]:
        self._sizes, program = sizes, self.program
        placed: list[dict[str, np.ndarray]] = [{} for _ in range(program.devices)]
        for value in program.graph.inputs:
            for shards, box in zip(placed, self._boxes(program.arguments[value.name]), strict=True):
                shards[value.name] = box.take(inputs[value.name])
        return placed

    def _collect(self, boxes: Mapping[str, Box], ranks: Sequence[Arrays]) -> dict[str, Shards]:
        return {
            name: list(zip(self._boxes(boxes[name]), (rank[name] for rank in ranks), strict=True))
            for name in ranks[0]
        }

    def _missing_shards(
        self, program: Program, weights: Mapping[str, Weight]
    ) -> Iterator[list[dict[str, np.ndarray]]]:
        batch: list[dict[str, np.ndarray]] = [{} for _ in range(program.devices)]
        for name, weight in program.graph.weights.items():
            lacking = [rank for rank in range(program.devices) if name not in self._loaded[rank]]
            if not lacking:
                continue
            whole, boxes = weights[name].load(), self._boxes(program.arguments[name])
            for rank in lacking:
                batch[rank][name] = stored_as(boxes[rank].take(whole), weight.value.dtype, "C")
            if sum(array.nbytes for shards in batch for array in shards.values()) > _BATCH_BYTES:
                yield batch
                batch = [{} for _ in batch]
        if any(batch):
            yield batch
