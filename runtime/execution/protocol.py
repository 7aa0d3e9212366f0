"""What the driver may ask of a device, whatever library the device computes with."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opgraph.evaluation.evaluate import Arrays, Results
from opgraph.ir.job import Job
from runtime.execution.executor import Timing
from runtime.execution.tasks import Read, Task

_PROFILED_STEPS = 5


class StepProfile(NamedTuple):
    """One device's account of a step."""

    node_seconds: list[float]
    received_bytes: int
    peak_bytes: int
    """Weights, state, the links' buffers, and all that was allocated to bind and to take a step."""
    weight_bytes: dict[str, int]


def typical_node_seconds(steps: Iterable[Sequence[float] | np.ndarray]) -> list[float]:
    """Each node's median over the fastest steps, which are the least disturbed."""
    return np.median(np.array(sorted(steps, key=np.sum)[:_PROFILED_STEPS]), axis=0).tolist()


class DeviceProtocol(Protocol):
    """All arrays are numpy arrays, and are this rank's shards.

    `run`, `record`, `time` and `profile` communicate, so call them on all of a job's ranks at once.
    """

    def load(self, job: Job, keep: Collection[str], spill: bool) -> None:
        """Switch to `job`. Of the weights, only those in `keep` stay.

        All devices are called at once, also those that the job leaves idle. With `spill`, a numpy
        device maps the job's values from temporary files, so that they need not fit in memory.
        """

    def store(self, weights: Mapping[str, np.ndarray | Read]) -> None:
        """Keep copies of these weights, or read them."""

    def set_aside(self) -> None:
        """Put the weights out of reach of `load`, and hold none."""

    def take_back(self) -> None:
        """Drop the weights, and hold those that were set aside. A job must be loaded next."""

    def feed(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        """Set the batch of the following steps, and the dynamic sizes that it has."""

    def run(
        self, inputs: Arrays, sizes: Mapping[str, int], steps: int, with_gradients: bool
    ) -> list[Results]:
        """Feed a batch and take `steps` steps. Gives the outputs of each, and maybe gradients."""

    def record(self, inputs: Arrays, sizes: Mapping[str, int]) -> None:
        """Feed a batch, take a step, and keep outputs and gradients for tasks. Large ones go to a
        temporary file."""

    def drop_record(self) -> None: ...

    def state(self, names: Collection[str]) -> Arrays:
        """These weights, as the steps so far have left them."""

    def perform(self, tasks: Sequence[Task]) -> list[Any]:
        """The result of each task. Tasks do not communicate."""

    def time(self, steps: int) -> list[Timing]:
        """Time steps on the last batch. All ranks begin each step together."""

    def profile(self, steps: int) -> StepProfile:
        """Measure the peak of memory on the last batch, and each node's time over at least this
        many steps. Steps that `time` has just taken may count among them."""
