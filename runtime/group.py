"""The driver's side of a group of devices: placing shards, running, timing and collecting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Protocol, Self, TypeVar, TypeVarTuple

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.box import Box, coordinates
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Weight
from opgraph.ir.job import Job
from opgraph.ir.program import Program
from opgraph.ir.region import Region
from opgraph.ir.sources import Pieced
from runtime.dispatch import Dispatcher, OnDevice
from runtime.execution.protocol import DeviceProtocol, StepProfile
from runtime.execution.tasks import WEIGHTS, Read

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class DeviceFault(RuntimeError):
    """A device raised, died or hung. The group must be restarted before it is used again."""


class DeviceLost(DeviceFault):
    """The fault was the device's or its host's, and says nothing of the plan."""


@dataclass(frozen=True)
class Backend:
    """What devices compute with, and on."""

    library: str = "numpy"
    """`numpy` or `torch`."""
    accelerator: str = "cpu"
    """`cpu` or `cuda`."""

    @property
    def has_gpus(self) -> bool:
        return self.accelerator == "cuda"


NUMPY = Backend()


class Pool(Protocol):
    """A fixed number of devices, connected to each other."""

    size: int
    backend: Backend
    threads: int
    """BLAS threads of each device."""
    devices_per_core: float
    hosts: list[str]
    """The host of each rank."""
    processor: str
    memory: int
    """Each device's share of its host's bytes, or its GPU's."""
    room: int
    """The bytes that a job may take on each device: what was free at the start, less a margin."""
    link_bytes: int
    """The most memory that a device sets aside for talking to one peer."""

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
    idle: float = 0.0
    """The median seconds in which a device waits for other stages, on average over the devices."""

    @property
    def median(self) -> float:
        return float(np.median(self.steps))

    @property
    def spread(self) -> float:
        return float(np.subtract(*np.percentile(self.steps, [75, 25])))


def summarize(timings: np.ndarray) -> Measurement:
    """`timings` is indexed by rank, by step, and by the fields of a `Timing`."""
    total, comm, waiting, _ = np.moveaxis(timings, -1, 0)
    parts = (float(np.median(part, axis=1).max()) for part in (total - comm - waiting, comm))
    # A stage that has finished is idle until the last one has.
    idle = (waiting + total.max(axis=0) - total).mean(axis=0) * waiting.any()
    compute, comm_seconds = parts
    return Measurement(
        tuple(total.max(axis=0).tolist()), compute, comm_seconds, float(np.median(idle))
    )


def assemble(shards: Shards) -> np.ndarray:
    box, array = shards[0]
    whole = np.empty(concrete(box.global_shape, {}), array.dtype)
    for box, array in dict(shards).items():
        box.select(whole)[...] = box.select(array, box)
    return whole


_Loaded = list[dict[str, tuple | None]]
"""Each rank's weights, with what they were read from, or None if no other job can use them."""


class DeviceGroup:
    """Runs jobs on a pool. It cuts whole tensors into shards, and labels results with boxes."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.closed = self._broken = False
        self.job: Job | None = None
        self.dispatcher = Dispatcher(pool.call, pool.size)
        self._loaded: _Loaded = [{} for _ in range(pool.size)]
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
            self.dispatcher = Dispatcher(self.pool.call, self.pool.size)  # hosts may be others
            self._broken = False

    def load(self, job: Job | Program, weights: Mapping[str, Weight], spill: bool = False) -> None:
        """Send a job, and have the devices read those shards of its weights that they lack.

        A bare program is a job that runs it once. Training writes over the weights that it trains,
        so those are read anew each time. `spill` is for a job that may not fit in memory.
        """
        check_deadline()
        self.job = job = job if isinstance(job, Job) else Job.of(job)
        program, self._sizes = job.program, {}
        wanted: list[dict[str, tuple]] = [{} for _ in self._loaded]
        for name, weight in program.graph.weights.items():
            for rank, box in self._holders(name).items():
                wanted[rank][name] = weights[name].source, weight.value.dtype, box
        self._loaded = [
            {name: new[name] for name in new if old.get(name) == new[name]}
            for old, new in zip(self._loaded, wanted, strict=True)
        ]
        self.pool.call(DeviceProtocol.load, [(job, list(kept), spill) for kept in self._loaded])
        self.dispatcher.store(self._missing_shards(weights))
        unfit = program.graph.weights if spill else program.graph.updates
        self._loaded = [{n: None if n in unfit else x[n] for n in x} for x in wanted]

    def switch(self, job: Job) -> None:
        """Go on with the same weights in a job that holds them alike. It need not read them all."""
        if job is not self.job:
            self.job = job
            self.pool.call(DeviceProtocol.load, [(job, list(held), False) for held in self._loaded])

    @contextmanager
    def setting_aside(self) -> Iterator[None]:
        """The block may load other weights. After it, `switch` goes on with those from before."""
        loaded, everyone = self._loaded, [()] * self.pool.size
        self.pool.call(DeviceProtocol.set_aside, everyone)
        self._loaded = [{} for _ in loaded]
        yield
        self.pool.call(DeviceProtocol.take_back, everyone)
        self.job, self._loaded = None, loaded

    def run(
        self, inputs: Arrays, sizes: Mapping[str, int], steps: int = 1, with_gradients: bool = False
    ) -> list[tuple[dict[str, Shards], dict[str, Shards]]]:
        """Take steps on one batch. Gives the outputs and the gradients of each."""
        program = self.program
        ranks = self.pool.call(
            DeviceProtocol.run,
            [(shards, sizes, steps, with_gradients) for shards in self._place(inputs, sizes)],
        )
        return [
            (
                self._collect(program.outputs, [each.outputs for each in step]),
                self._collect(program.gradients, [each.gradients for each in step]),
            )
            for step in zip(*ranks, strict=True)
        ]

    @contextmanager
    def recording(self, inputs: Arrays, sizes: Mapping[str, int]) -> Iterator[None]:
        """Take a step. Within the block the devices hold its outputs and gradients, for tasks."""
        self.pool.call(DeviceProtocol.record, [(x, sizes) for x in self._place(inputs, sizes)])
        yield
        self._everywhere(DeviceProtocol.drop_record)

    def feed(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        self.pool.call(
            DeviceProtocol.feed, [(shards, sizes) for shards in self._place(inputs, sizes)]
        )

    def state(self, names: Sequence[str]) -> dict[str, Shards]:
        """These weights, as the steps so far have left them, on every stage that holds them."""
        held = [[n for n in names if n in program.arguments] for program in self._programs]
        ranks = self.pool.call(DeviceProtocol.state, [(each,) for each in held])
        return self._collect(self.program.arguments, ranks)

    def replicas(self, name: str, kind: str = WEIGHTS) -> dict[Box, list[int]]:
        """The distinct shards of a weight, an output or a gradient, and the ranks with each."""
        found: dict[Box, list[int]] = {}
        for rank, box in self._holders(name, kind).items():
            found.setdefault(box, []).append(rank)
        filled = {box: ranks for box, ranks in found.items() if 0 not in box.extents}
        return filled or dict([found.popitem()])

    def source(self, name: str) -> Pieced:
        """A weight as it is on the devices, from which the driver can fetch any region."""
        pieces = (
            (Region.of(box), OnDevice(self.dispatcher, ranks[0], name))
            for box, ranks in self.replicas(name).items()
        )
        return Pieced(tuple(pieces), self.program.graph.weights[name].value.dtype)

    def time(self, steps: int) -> np.ndarray:
        """Timings of steps on the last batch, for `summarize`."""
        return np.array(self._everywhere(DeviceProtocol.time, steps))

    def profile(self, steps: int = 1) -> list[StepProfile]:
        return self._everywhere(DeviceProtocol.profile, steps)

    @property
    def program(self) -> Program:
        assert self.job, "load a job first"
        return self.job.program

    def _everywhere(
        self, method: Callable[[DeviceProtocol, *Args], Result], *arguments: *Args
    ) -> list[Result]:
        check_deadline()
        return self.pool.call(method, [arguments] * len(self._programs))

    @property
    def _programs(self) -> list[Program]:
        """The program of each rank."""
        assert self.job, "load a job first"
        return [each.program for each in self.job.stages for _ in range(each.program.devices)]

    def _box(self, box: Box, rank: int) -> Box:
        mesh = self.program.mesh
        return box.at({**self._sizes, **coordinates(mesh, rank % prod(mesh))})

    def _holders(self, name: str, kind: str = WEIGHTS) -> dict[int, Box]:
        """The ranks that hold a part of a tensor, and their parts. Inputs count as weights."""
        each = (p.arguments if kind == WEIGHTS else getattr(p, kind) for p in self._programs)
        return {rank: self._box(x[name], rank) for rank, x in enumerate(each) if name in x}

    def _place(self, inputs: Arrays, sizes: Mapping[str, int]) -> list[dict[str, np.ndarray]]:
        self._sizes = sizes
        placed: list[dict[str, np.ndarray]] = [{} for _ in self._programs]
        for value in self.program.graph.inputs:
            for rank, box in self._holders(value.name).items():
                placed[rank][value.name] = box.take(inputs[value.name])
        return placed

    def _collect(self, boxes: Mapping[str, Box], ranks: Sequence[Arrays]) -> dict[str, Shards]:
        found: dict[str, Shards] = {}
        for rank, arrays in enumerate(ranks):
            for name, array in arrays.items():
                found.setdefault(name, []).append((self._box(boxes[name], rank), array))
        return found

    def _missing_shards(self, weights: Mapping[str, Weight]) -> Iterator[tuple[int, str, Read]]:
        for name, local in self.program.graph.weights.items():
            source, shape = weights[name].source, concrete(weights[name].value.shape, {})
            for rank, box in self._holders(name).items():
                if name not in self._loaded[rank]:
                    yield rank, name, Read(source, shape, Region.of(box), local.value.dtype)
