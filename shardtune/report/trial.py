"""One trial of a stored run, with all that is worked out to describe it."""

from __future__ import annotations

from functools import cached_property

import pandas as pd

from opgraph.serialize import Json
from shardtune.report.axes import purposes_of_axes
from shardtune.report.explain import Module, explain, modules_of
from shardtune.report.sentence import PlanWords
from shardtune.report.split_words import SplitWords
from shardtune.report.stages import stage_rows
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import adding_up


class TrialView:
    """Each part is worked out once, when it is first asked for: a large plan takes a while."""

    def __init__(self, run: RunFolder, number: int) -> None:
        self.run, self.number = run, number
        self.row, self.plan = run.results.iloc[number], run.priced_plan(number)
        self.operators = run.history.operators(number)
        self.source = "measured" if "measured" in self.operators else "predicted"
        self.step_ms: float = self.row["step_ms" if self.source == "measured" else "predicted_ms"]
        self.outline: Json | None = self.operators.get("outline")
        """See `trials/outline.py`. A trial of the first release has none."""

    @cached_property
    def words(self) -> PlanWords:
        per_host = self.run.hardware.get("devices_per_host")
        purposes = purposes_of_axes(self.plan, self._modules, self._split_words)
        return PlanWords(self.plan, purposes, per_host or self.plan.devices)

    @cached_property
    def stages(self) -> list[dict[str, str]]:
        """Empty unless the plan is a pipeline."""
        if not (self.plan.rewrites.is_pipelined and self.outline):
            return []
        return stage_rows(self.plan, self._modules, self.outline)

    def modules(self, source: str | None = None) -> dict[str, Module]:
        """In the order in which they run, with `measured` or `predicted` times that add up to
        the step's."""
        source = source or self.source
        step_ms = self.row["step_ms" if source == "measured" else "predicted_ms"]
        times = adding_up(self.operators[source], 0 if pd.isna(step_ms) else step_ms)
        return self.modules_with(times)

    def modules_with(self, times: Json) -> dict[str, Module]:
        """The same with these `compute` and `comm` times of the plan's nodes."""
        return explain(self.plan, times, self._modules, self._split_words)

    @cached_property
    def _modules(self) -> dict[str, str]:
        return modules_of(self.plan.graph)

    @cached_property
    def _split_words(self) -> SplitWords:
        return SplitWords(self.plan, self.run.identity["dims"])
