"""Memory over time, as a linear function of the labels that are taken."""

from dataclasses import dataclass, replace

import numpy as np

from strategy.solver.cost_graph import CostGraph
from strategy.solver.problem import Memory
from strategy.solver.substitution import Substitution


@dataclass(frozen=True)
class Usage:
    """Taking `labels[i]` holds `amounts[i]` from step `starts[i]` to before step `ends[i]`.

    The steps are only those moments at which a peak can occur: the last before a release.
    """

    offsets: np.ndarray
    labels: np.ndarray
    amounts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    steps: int
    limit: float

    @staticmethod
    def of(memory: Memory, graph: CostGraph) -> "Usage":
        """One entry per label of `graph`, in order."""
        starts, ends = np.array(memory.intervals, np.int64).T
        live = starts < ends
        opened = np.unique(starts[live])
        moments = np.unique(opened[np.searchsorted(opened, ends[live]) - 1])
        starts = np.searchsorted(moments, starts)
        ends = np.where(live, np.searchsorted(moments, ends), starts)
        return Usage(
            offsets=graph.offsets,
            labels=np.arange(graph.offsets[-1]),
            amounts=np.concatenate(memory.usages).astype(float),
            starts=starts.repeat(graph.sizes),
            ends=ends.repeat(graph.sizes),
            steps=max(1, len(moments)),
            limit=memory.limit,
        )

    @staticmethod
    def none(graph: CostGraph) -> "Usage":
        nothing = np.zeros(0, int)
        return Usage(graph.offsets, nothing, np.zeros(0), nothing, nothing, steps=1, limit=0)

    def through(self, substitution: Substitution) -> "Usage":
        """The same usage in terms of the inner graph. Needs one entry per outer label."""
        outer, inner = substitution.labels
        matters = (self.starts[outer] < self.ends[outer]) & (self.amounts[outer] != 0)
        outer = outer[matters]
        return replace(
            self,
            offsets=substitution.inner.offsets,
            labels=inner[matters],
            amounts=self.amounts[outer],
            starts=self.starts[outer],
            ends=self.ends[outer],
        )

    def load(self, choices: np.ndarray) -> np.ndarray:
        """The memory in use at each step."""
        taken = np.zeros(self.offsets[-1], bool)
        taken[self.offsets[:-1] + choices] = True
        entries = np.flatnonzero(taken[self.labels])
        amounts = self.amounts[entries]
        change = np.bincount(self.starts[entries], amounts, self.steps + 1)
        change -= np.bincount(self.ends[entries], amounts, self.steps + 1)
        return change[:-1].cumsum()

    def charges(self, prices: np.ndarray) -> np.ndarray:
        """What each label pays, given a price per unit of memory at each step."""
        paid = np.concatenate([[0], prices.cumsum()])
        rates = paid[self.ends] - paid[self.starts]
        return np.bincount(self.labels, self.amounts * rates, self.offsets[-1])

    def during(self, steps: np.ndarray) -> np.ndarray:
        """What each label holds at some step of a mask. For one step, that is held all at once."""
        passed = np.concatenate([[0], steps.cumsum()])
        live = passed[self.ends] > passed[self.starts]
        return np.bincount(self.labels[live], self.amounts[live], self.offsets[-1])


def fitting_choices(usage: Usage, graph: CostGraph) -> tuple[CostGraph, float]:
    """Forbid the choices that overflow even when all else is at its least.

    Returns also the limit used: when that least is itself too much, it replaces the limit.
    """
    least = np.minimum.reduceat(usage.amounts, usage.offsets[:-1])
    floor = usage.load(np.array([amounts.argmin() for amounts in graph.split(usage.amounts)]))
    limit = max(usage.limit, floor.max())
    starts, ends = usage.starts[usage.offsets[:-1]], usage.ends[usage.offsets[:-1]]
    spans, span_of = np.unique(starts * (usage.steps + 1) + ends, return_inverse=True)
    bounds = np.column_stack(np.divmod(spans, usage.steps + 1)).ravel()
    highest = np.maximum.reduceat(np.append(floor, 0), bounds)[::2][span_of]
    most = np.where(starts < ends, least + limit - highest, np.inf)
    return graph.charged(np.where(usage.amounts > most.repeat(graph.sizes), np.inf, 0)), limit
