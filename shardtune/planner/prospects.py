"""Whether an untried plan may beat the best one that was tried.

A kernel call that trials have timed is predicted well, and any other less well. So a plan is given
the benefit of the doubt on its untimed calls only. One that is made of the best plan's own calls
gets none, and is worth a trial only if it is predicted to be faster.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate

_DOUBT = 0.12
"""By this share, the calls that were never timed may be faster than predicted."""
_LEAST_GAIN = 0.015
"""A smaller gain could not be told from noise."""


class Prospects:
    """Both plans are judged by today's predictions, so the machine's drift does not matter."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._best: Candidate | None = None

    def add_tried(self, candidate: Candidate) -> None:
        self._best = min(self._best or candidate, candidate, key=self._planner.rating)

    def at_best(self, candidate: Candidate) -> tuple[float, float]:
        """Its bytes above the memory limit, and the least seconds that it is likely to take."""
        excess, seconds = self._planner.rating(candidate)
        corrections = self._planner.cost.corrections
        untimed = corrections.untimed_share(candidate.costs) if corrections.has_timed_calls else 0
        return excess, seconds * (1 - _DOUBT * untimed)

    def may_win(self, candidate: Candidate) -> bool:
        """Until a plan fits, every plan may win."""
        if self._best is None:
            return True
        return self.at_best(candidate) < (
            0,
            self._planner.rating(self._best)[1] * (1 - _LEAST_GAIN),
        )

    def why_none_may_win(self, candidates: Sequence[Candidate]) -> str:
        assert self._best
        excess, seconds = min(map(self._planner.rating, candidates))
        said = f"none of {len(candidates)} more plans"
        if excess:
            return f"{said} was predicted to fit in memory"
        share = seconds / (self._planner.rating(self._best)[1] or 1)
        return (
            f"{said} was likely to be {_LEAST_GAIN:.1%} faster than the best so far. The fastest "
            f"of them was predicted to take {share:.2f} of its time"
        )
