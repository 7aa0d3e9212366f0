"""Brings a plan within the memory limit, by recomputing and by letting the solver shard more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

from opgraph.errors import StrategyError
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.recompute import POLICIES
from shardtune.planner.bounds import Bounds, over_limit
from shardtune.planner.estimate import Estimate
from shardtune.planner.predict import Predictor
from shardtune.planner.table import Table
from strategy.plan import Rewrites
from strategy.space.cutting import Blocks
from strategy.space.space import Request, Space

_ROUNDS = 3
"""How often the solver's limit is corrected. Its own model of memory is off by a steady factor."""
_ROOMY = 0.9
"""A plan under this share of the limit may have given up more time than it had to."""


class MemoryLimit:
    """Without a limit everything fits, and this only arranges pipelines."""

    def __init__(self, bounds: Bounds, predictor: Predictor, is_training: bool) -> None:
        self._bounds, self._predictor, self._is_training = bounds, predictor, is_training
        self.headroom = 0.0
        """The share of the limit that plans leave free, since measured peaks are higher."""

    @property
    def aim(self) -> float:
        """The bytes within which plans are made to fit."""
        return (self._bounds.memory_limit or inf) * (1 - self.headroom)

    def leaves_room(self, estimate: Estimate) -> bool:
        return estimate.peak_bytes < _ROOMY * self.aim

    def policies(self) -> Sequence[str]:
        """Those for recomputation that plans may have, from the one that saves least."""
        if self._bounds.recompute or not (self._bounds.memory_limit and self._is_training):
            return [self._bounds.recompute or "none"]
        return ["none", *POLICIES]

    def fitted(self, plain: Estimate, policy: str, alike: bool = False) -> Estimate:
        """With as few recomputed layers as the memory limit needs. Unless stages must be `alike`,
        the cuts then move to even out what that adds."""
        if not self._bounds.memory_limit:
            return plain.recomputing(policy)
        fewest = int(bool(self._bounds.recompute))
        first = plain.fitted(policy, self.aim, fewest, alike)
        if alike or not (first.rewrites.is_pipelined and any(first.rewrites.recomputed_layers)):
            return first
        second = first.balanced().fitted(policy, self.aim, fewest, alike)
        return min(first, second, key=lambda each: (self._excess(each), each.least_seconds))

    def _excess(self, estimate: Estimate) -> float:
        return max(0, estimate.peak_bytes - self.aim) if self._bounds.memory_limit else 0

    def rating(self, estimate: Estimate) -> tuple[float, float]:
        return self._excess(estimate), estimate.simulation.step

    def _arrangements(
        self, table: Table, rewrites: Rewrites, keeps_schedule: bool
    ) -> Iterator[Estimate]:
        """A table's blocks under each schedule and each policy that is left open."""
        is_open = rewrites.is_pipelined and not (self._bounds.schedule or keeps_schedule)
        for schedule in SCHEDULES if is_open else [rewrites.schedule]:
            each = replace(rewrites, schedule=schedule, recompute="none", recomputed_layers=())
            is_too_long = over_limit(each.stages, each.chunks, each.micro_batches)
            if each.chunks > len(table.blocks.sequence) or is_too_long:
                continue
            plain = Estimate(table, each).balanced()
            for policy in self.policies() if rewrites.recompute == "none" else [rewrites.recompute]:
                if policy == "none" or any(table.layers_of(policy)) or self._bounds.recompute:
                    yield (estimate := self.fitted(plain, policy))
                    if not (self._excess(estimate) or any(estimate.rewrites.recomputed_layers)):
                        break

    def best(
        self, space: Space, blocks: Blocks, request: Request, keeps_schedule: bool
    ) -> Estimate:
        """The solver's best plan that fits or, if none does, its smallest."""
        rewrites = request.rewrites
        tried: dict[tuple[int, ...], Estimate] = {}

        def arranged(picks: Sequence[int]) -> Estimate:
            if tuple(picks) not in tried:
                table = Table(space, picks, rewrites, blocks, self._predictor)
                found = list(self._arrangements(table, rewrites, keeps_schedule))
                if not found:
                    raise StrategyError(f"the model cannot be cut into {rewrites.chunks} parts.")
                tried[tuple(picks)] = min(found, key=self.rating)
            return tried[tuple(picks)]

        first = arranged(space.solve(request, track_memory=False).picks)
        if not (
            self._excess(first)
            or sum(first.rewrites.recomputed_layers) > bool(self._bounds.recompute)
        ):
            return first
        policies = self.policies() if rewrites.recompute == "none" else [rewrites.recompute]
        cuts = () if space.repeats else first.plan.rewrites.cuts
        for policy in dict.fromkeys([policies[0], policies[-1]]):
            full = replace(first.rewrites, recompute=policy, cuts=cuts)
            asked = replace(request, rewrites=space.recomputing_all(full))
            solved = space.solve(asked, track_memory=True)
            for turn in range(_ROUNDS):
                peak = (
                    replace(first, table=arranged(solved.picks).table)
                    .recomputing(policy)
                    .peak_bytes
                )
                if peak <= self.aim and (not turn or peak > _ROOMY * self.aim):
                    break
                # A hundredth less, so that the next round does not end just above the limit again.
                budget = int(0.99 * solved.peak_bytes * self.aim / peak)
                solved = space.solve(replace(asked, memory_limit=budget), track_memory=True)
                if solved.peak_bytes > budget and policy != policies[-1]:
                    break
                arranged(solved.picks)
        return min(tried.values(), key=self.rating)
