"""Times the leading plans afresh, in turns, since the least of many noisy timings is biased."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from opgraph.ir.program import Program
from opgraph.serialize import Json
from runtime.group import DeviceGroup, summarize
from shardtune.searching.measure import steps_within, timing_columns
from shardtune.workload.workload import Workload

LEADERS = 4
_CLOSE = 1.15
"""A plan within this factor of the fastest might be the faster one."""
_MEETINGS = 3
_ROUNDS = 3
_ROUND_SECONDS = 0.15

Times = Mapping[int, float]
"""Milliseconds per step, by trial."""


class Meeting(NamedTuple):
    winner: int
    columns: dict[int, Json]
    """To replace those of the rows, by trial."""


def contest(
    known: Times, favourites: Sequence[int], meet: Callable[[Times], dict[int, Json]]
) -> Iterator[Meeting]:
    """`meet` times some plans in turns.

    The fastest plans meet the cost model's `favourites`, which may have been timed at a bad moment.
    While that leaves other plans ahead of the winner, it meets those. The figures of a meeting are
    kept or dropped together, since they compare only with each other.
    """
    times = dict(known)
    top, *close = (t for t in sorted(times, key=known.__getitem__) if _is_close(t, known))
    picks = list(dict.fromkeys([top, *favourites, *close]))[:LEADERS]
    for _ in range(_MEETINGS):
        fresh = meet({trial: times[trial] for trial in picks})
        if not fresh:
            return
        after = times | {trial: each["step_ms"] for trial, each in fresh.items()}
        winner = min(fresh, key=after.__getitem__)
        ahead = [t for t in sorted(after, key=after.__getitem__) if after[t] < after[winner]]
        slowed = median(after[trial] / times[trial] for trial in fresh) > _CLOSE
        if ahead and slowed and times[winner] == min(times.values()):
            # The order is confirmed. These figures would only put it behind slower plans.
            yield Meeting(winner, {})
            return
        yield Meeting(winner, fresh)
        if not ahead:
            return
        times, picks = after, [winner, *ahead][: 2 * LEADERS]


def _is_close(trial: int, times: Times) -> bool:
    return times[trial] <= _CLOSE * min(times.values())


def set_up(group: DeviceGroup, workload: Workload, program: Program) -> None:
    assert workload.inputs is not None
    group.load(program, workload.step.weights)
    group.feed(workload.inputs, workload.step.sizes)


def time_in_turns(
    group: DeviceGroup,
    workload: Workload,
    program_of: Callable[[int], Program],
    deadline: float,
    leaders: Times,
) -> dict[int, Json]:
    """Empty if there is no time for one whole round."""
    programs = {trial: program_of(trial) for trial in leaders}
    rounds: list[dict[int, np.ndarray]] = []
    while len(rounds) < _ROUNDS:
        turn = {}
        for trial, ms in leaders.items():
            steps = steps_within(_ROUND_SECONDS, ms / 1e3, 1)
            if time.monotonic() + (steps + 2) * ms / 1e3 > deadline:
                break
            set_up(group, workload, programs[trial])
            turn[trial] = group.time(steps + 1)[:, 1:]
        if len(turn) < len(leaders):
            break
        rounds.append(turn)
    return {
        trial: timing_columns(summarize(np.concatenate([turn[trial] for turn in rounds], axis=1)))
        | {"retimed": True}
        for trial in (leaders if rounds else ())
    }
