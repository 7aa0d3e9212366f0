"""Times the leading plans afresh, in turns, since the least of many noisy timings is biased."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

import numpy as np

from opgraph.program import Program
from opgraph.serialize import Json
from runtime.group import DeviceGroup, summarize
from shardtune.measure import steps_within, timing_columns
from shardtune.workload import Workload

LEADERS = 4
_CLOSE = 1.15
"""A plan within this factor of the fastest might be the faster one."""
_MEETINGS = 3
_ROUNDS = 3
_ROUND_SECONDS = 0.15

Times = Mapping[int, float]
"""Milliseconds per step, by trial."""


def contest(
    known: Times, favourites: Sequence[int], meet: Callable[[Times], dict[int, Json]]
) -> Iterator[dict[int, Json]]:
    """The columns that each meeting changes, by trial. `meet` times some plans in turns.

    The fastest plans meet the cost model's `favourites`, which may have been timed at a bad moment.
    While that leaves a plan on top that has not met the winner, there is another meeting.
    """
    times, met = dict(known), set[int]()
    top, *close = (t for t in sorted(times, key=known.__getitem__) if _is_close(t, known))
    picks = list(dict.fromkeys([top, *favourites, *close]))
    for _ in range(_MEETINGS):
        fresh = meet({trial: times[trial] for trial in picks[:LEADERS]})
        if not fresh:
            return
        met |= fresh.keys()
        winner = min(fresh, key=lambda trial: fresh[trial]["step_ms"])
        if median(each["step_ms"] / times[trial] for trial, each in fresh.items()) > _CLOSE:
            # The machine has slowed down, and these figures would put all the leaders behind the
            # other plans. Only those that the winner has overtaken are replaced.
            fresh = {t: each if times[t] < times[winner] else {} for t, each in fresh.items()}
        times |= {trial: each["step_ms"] for trial, each in fresh.items() if each}
        yield fresh
        ahead = [t for t in sorted(times, key=times.__getitem__) if times[t] < times[winner]]
        picks = [winner, *ahead]
        if met.issuperset(ahead):
            return


def _is_close(trial: int, times: Times) -> bool:
    return times[trial] <= _CLOSE * min(times.values())


def time_in_turns(
    group: DeviceGroup,
    workload: Workload,
    program_of: Callable[[int], Program],
    deadline: float,
    leaders: Times,
) -> dict[int, Json]:
    """Empty if there is no time for one whole round."""
    assert workload.inputs is not None
    programs = {trial: program_of(trial) for trial in leaders}
    rounds: list[dict[int, np.ndarray]] = []
    while len(rounds) < _ROUNDS:
        turn = {}
        for trial, ms in leaders.items():
            steps = steps_within(_ROUND_SECONDS, ms / 1e3, 1)
            if time.monotonic() + (steps + 2) * ms / 1e3 > deadline:
                break
            group.load(programs[trial], workload.step.weights)
            group.feed(workload.inputs, workload.step.sizes)
            turn[trial] = group.time(steps + 1)[:, 1:]
        if len(turn) < len(leaders):
            break
        rounds.append(turn)
    return {
        trial: timing_columns(summarize(np.concatenate([turn[trial] for turn in rounds], axis=1)))
        | {"retimed": True}
        for trial in (leaders if rounds else ())
    }
