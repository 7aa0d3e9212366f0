"""What the user's options and the product's limits leave to the search."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from strategy.cost.hardware import MAX_CHUNK_RUNS, MAX_MICRO_BATCHES, MAX_STAGES
from strategy.layouts.layout import Layout
from strategy.layouts.splits import Strategy
from strategy.recipe import Recipe


def over_limit(stages: int, chunks: int, micro_batches: int) -> str | None:
    """Why a step is too long to plan, if it is."""
    if stages > MAX_STAGES:
        return f"it has {stages} stages, but the limit is {MAX_STAGES}"
    most = min(MAX_MICRO_BATCHES, MAX_CHUNK_RUNS // chunks)
    if micro_batches > most:
        where = f" for a pipeline of {chunks} parts" if most < MAX_MICRO_BATCHES else ""
        return f"a step would have {micro_batches} micro-batches, but the limit is {most}{where}"
    return None


@dataclass(frozen=True)
class Bounds:
    """What shapes the search space."""

    devices: int
    passes: Mapping[str, bool | None] = field(default_factory=dict)
    """The optional passes that apply to the model: on, off, or None for the search to decide."""
    pins: Mapping[str, Strategy] = field(default_factory=dict)
    memory_limit: int | None = None
    device_profile: str = "cpu"
    expressible: Callable[[Layout], bool] | None = None
    """If given, only layouts that it accepts are used."""
    micro_batches: int | None = None
    recompute: str | None = None
    stages: int | None = None
    schedule: str | None = None
    """For these four, None leaves the choice to the search."""
    backend: str = "numpy"
    recipes: Sequence[Recipe] = ()
    """The user's, which are the first trials."""
    framework: str | None = None
    """If given, all plans are recipes that this framework can follow, with this `optimizer`."""
    optimizer: str = ""
    is_measured: bool = False
    """Plans will be run, so their prices only say which are worth a trial."""

    @property
    def recipes_only(self) -> bool:
        return self.framework is not None
