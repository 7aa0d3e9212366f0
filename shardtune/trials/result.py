"""What became of one trial."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from runtime.execution.protocol import StepProfile
from shardtune.planner.predict import Prediction
from shardtune.planner.study import Proposal
from shardtune.trials.timing.steps import Steps


class Status(StrEnum):
    """The values are those of the `status` column, which docs/reference/results.md lists."""

    OK = "ok"
    PREDICTED = "predicted"
    OVER_MEMORY = "over_memory"
    MISMATCH = "mismatch"
    FAILED = "failed"


@dataclass(frozen=True)
class Measured:
    """What the devices reported about a plan that they ran."""

    steps: Steps
    profiles: Sequence[StepProfile]
    """A typical step, for each rank."""
    max_error: float
    """The largest difference from the reference."""
    float64_error: float | None = None
    """The same in float64, which is checked only if `max_error` is above the tolerance."""
    precision_error: float | None = None
    """Under mixed precision, how far rounding takes the results from the reference."""

    @property
    def peak_bytes(self) -> int:
        return max(profile.peak_bytes for profile in self.profiles)


@dataclass(frozen=True)
class TrialResult:
    """How a trial ended and, if its plan ran, what was measured."""

    status: Status
    error: str | None = None
    """Why the plan cannot be chosen."""
    measured: Measured | None = None
    """None if the plan was not run, or failed while it ran."""


@dataclass(frozen=True)
class StartedTrial:
    """What is known of a trial before it runs."""

    proposal: Proposal
    predicted: Prediction
    """It is kept because the cost model learns while the trial runs."""
    devices_per_core: float = 1.0
    """Of the group of devices that runs it."""
