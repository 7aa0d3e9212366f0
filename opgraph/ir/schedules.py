"""Schedules: the order in which each stage of a pipeline runs its micro-batches.

Chunk c belongs to stage `c % stages`. Every schedule runs the forward sections in one order and
the backward sections in another. They differ in how many forward sections come before the first
backward one, and that is how many a stage must keep the activations of.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

from opgraph.ir.graph import Section
from opgraph.ir.job import Action

_WARM_UP: dict[str, Callable[[int, int, int], float]] = {
    "gpipe": lambda stage, stages, chunks: float("inf"),
    "1f1b": lambda stage, stages, chunks: stages - stage - 1,
    "interleaved": lambda stage, stages, chunks: 2 * (stages - stage - 1) + chunks - stages,
}
"""The forward sections that a stage runs before it starts to alternate."""
SCHEDULES = tuple(_WARM_UP)


@lru_cache(maxsize=16)
def schedule(
    name: str, stages: int, chunks: int, micro_batches: int
) -> tuple[tuple[Action, ...], ...]:
    """The actions of each stage. Only `interleaved` takes more chunks than stages."""
    if chunks == micro_batches == 1:
        return ((Action(), Action(Section.UPDATE)),)
    return tuple(_actions(name, stage, stages, chunks, micro_batches) for stage in range(stages))


def _actions(
    name: str, stage: int, stages: int, chunks: int, micro_batches: int
) -> tuple[Action, ...]:
    """Micro-batches go through a stage's chunks in rounds of `stages`.

    The last round is filled up, and the extra actions are then left out. That cannot deadlock,
    since no remaining action waits for more than it did.
    """
    own = range(stage, chunks, stages)
    forward, backward = (
        [
            Action(section, micro_batch, chunk)
            for first in range(0, micro_batches, stages)
            for chunk in order
            for micro_batch in range(first, first + stages)
        ]
        for section, order in ((Section.FORWARD, own), (Section.BACKWARD, own[::-1]))
    )
    ahead = int(min(_WARM_UP[name](stage, stages, chunks), len(forward)))
    alternating = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    ordered = forward[:ahead] + alternating + backward[len(forward) - ahead :]
    return (
        Action(Section.SETUP, 0, stage),
        *(action for action in ordered if action.micro_batch < micro_batches),
        Action(Section.FINISH, 0, stage),
        Action(Section.UPDATE, 0, stage),
    )


def in_flight(actions: Sequence[Action]) -> int:
    """The most forward sections whose backward section has not run yet."""
    steps = {Section.FORWARD: 1, Section.BACKWARD: -1}
    return max(1, *accumulate(steps.get(action.section, 0) for action in actions))
