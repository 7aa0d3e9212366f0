"""Gets the plans of one space under a memory limit, by sharding more and by recomputing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, inf
from typing import NamedTuple

from shardtune.planner.predict import Candidate, Predictor
from strategy.space.space import Request, Solved, Space

_ROUNDS = 4
"""How often the solver's limit is adjusted by the true peak of the plan that it gave."""
_HOPELESS = 1.5
"""A plan this far over the limit in the solver's own model is not worth compiling."""
_MAY_GAIN = 1.1
"""By up to this factor a plan may become faster while it is being fitted."""
_ROOMY = 0.9
"""A plan under this share of the limit may have given up more time than it had to."""
_FREE = 1.03
"""Up to this factor in time, keeping the limit counts as costing nothing."""


class Fitted(NamedTuple):
    candidate: Candidate
    is_free: bool
    """Whether it fits, and is about as fast as the best plan without a limit."""


@dataclass(frozen=True)
class Fitter:
    """Finds the fastest plan of one space whose predicted peak is within the limit."""

    space: Space
    predictor: Predictor
    limit: int
    seconds_to_beat: float = inf
    """No more work goes into a plan that will not get under this. It is returned as it is."""

    def fit(self, request: Request, policies: Sequence[str], fewest_layers: int = 0) -> Fitted:
        """The fastest plan that fits under any of these policies for recomputation or, if none
        does, the smallest. The policies come in order of what they save."""
        found: list[Fitted] = []
        for policy in policies:
            rewrites = self.space.recomputing_all(replace(request.rewrites, recompute=policy))
            asked = replace(request, rewrites=rewrites)
            unlimited = solved = self.space.solve(asked, track_memory=True)
            if solved.peak_bytes > _HOPELESS * self.limit:
                solved = self._solve(asked, self.limit)
            if solved.peak_bytes > _HOPELESS * self.limit and policy != policies[-1]:
                continue
            tried = self._shard_to_fit(asked, solved, unlimited)
            solved, candidate = min(tried, key=lambda pair: self.predictor.rating(pair[1]))
            if not found and self._cannot_win(candidate):
                return Fitted(candidate, is_free=False)
            is_unbound = self._fits(candidate) and solved.seconds <= _FREE * unlimited.seconds
            if self._fits(candidate) and max(rewrites.recomputed_layers) > fewest_layers:
                candidate = self._recompute_least(asked, solved, candidate, fewest_layers)
            found.append(
                Fitted(candidate, is_unbound and not any(candidate.plan.rewrites.recomputed_layers))
            )
            if is_unbound:  # Recomputing more could only take longer.
                break
        return min(found, key=lambda each: self.predictor.rating(each.candidate))

    def _fits(self, candidate: Candidate) -> bool:
        return not self.predictor.rating(candidate)[0]

    def _cannot_win(self, candidate: Candidate) -> bool:
        return self.predictor.rating(candidate)[1] > _MAY_GAIN * self.seconds_to_beat

    def _solve(self, request: Request, budget: int) -> Solved:
        return self.space.solve(replace(request, memory_limit=budget), track_memory=True)

    def _shard_to_fit(
        self, request: Request, solved: Solved, unlimited: Solved
    ) -> list[tuple[Solved, Candidate]]:
        """The solver's model of memory is coarse, so its limit is scaled by how far off it was."""
        tried: list[tuple[Solved, Candidate]] = []
        while len(tried) <= _ROUNDS and all(solved.picks != each.picks for each, _ in tried):
            candidate = self.predictor.assess(self.space.plan(solved.picks, request.rewrites))
            tried.append((solved, candidate))
            is_best = solved.seconds <= _FREE * unlimited.seconds
            is_full = candidate.peak_bytes > _ROOMY * self.limit
            if candidate.error or self._cannot_win(candidate):
                break
            if self._fits(candidate) and (is_best or is_full):
                break
            budget = int(solved.peak_bytes * self.limit / candidate.peak_bytes * 0.99)
            solved = self._solve(request, budget)
        return tried

    def _recompute_least(
        self, request: Request, solved: Solved, fitting: Candidate, fewest: int
    ) -> Candidate:
        """With the same shardings, the fewest recomputed layers that still fit, in each stage."""

        def with_layers(counts: Sequence[int]) -> Candidate:
            policy = request.rewrites.recompute if any(counts) or fewest else "none"
            rewrites = replace(request.rewrites, recompute=policy, recomputed_layers=tuple(counts))
            return self.predictor.assess(self.space.plan(solved.picks, rewrites))

        most = request.rewrites.recomputed_layers
        brackets = [
            _Bracket(self.limit, min(fewest, n), n, f.peak, is_even=fitting.plan.is_folded)
            for n, f in zip(most, fitting.footprints, strict=True)
        ]
        while not all(bracket.is_closed for bracket in brackets):
            counts = [bracket.guess() for bracket in brackets]
            if (candidate := with_layers(counts)).error:
                break
            excess, seconds = self.predictor.rating(candidate)
            if excess and seconds > self.seconds_to_beat:  # Recomputing more only takes longer.
                return fitting
            for bracket, count, footprint in zip(
                brackets, counts, candidate.footprints, strict=True
            ):
                bracket.note(count, footprint.peak)
            fitting = candidate if self._fits(candidate) else fitting
        counts = [bracket.enough for bracket in brackets]
        if tuple(counts) != fitting.plan.rewrites.recomputed_layers:
            return min(fitting, with_layers(counts), key=self.predictor.rating)
        return fitting


@dataclass
class _Bracket:
    """Closes in on the fewest recomputed layers with which one stage fits."""

    limit: int
    least: int
    """No smaller count can fit."""
    enough: int
    peak_with_enough: int
    peak_below_least: int | None = None
    tries: int = 0
    is_even: bool = False
    """Every layer is known to save as much as the next, so interpolation needs no second try."""

    @property
    def is_closed(self) -> bool:
        if self.is_even and self.peak_below_least is not None:
            return self._between(self._share_needed()) >= self.enough
        return self.least >= self.enough

    def guess(self) -> int:
        """The peak falls about evenly with each layer, so interpolation needs few tries. It may
        level off, and so every third try halves the range instead."""
        if self.is_closed:
            return self.enough
        if self.peak_below_least is None:
            return self.least
        share = self._share_needed() if self.tries % 3 or self.is_even else 0.5
        return min(self._between(share), self.enough - 1)

    def _share_needed(self) -> float:
        assert self.peak_below_least is not None
        over, under = self.peak_below_least, self.peak_with_enough
        return (over - self.limit) / (over - under)

    def _between(self, share: float) -> int:
        return self.least - 1 + ceil((self.enough - self.least + 1) * share)

    def note(self, count: int, peak: int) -> None:
        self.tries += 1
        if peak <= self.limit:
            self.enough, self.peak_with_enough = count, peak
        else:
            self.least, self.peak_below_least = count + 1, peak
