"""Times the leading plans afresh, in turns, since the least of many noisy timings is biased."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import numpy as np

from opgraph.ir.job import Job
from opgraph.serialize import Json
from runtime.group import DeviceGroup, summarize
from shardtune.common.time_limit import TimeIsUp, time_limit
from shardtune.searching.measure import steps_within
from shardtune.searching.rows import timing_columns
from shardtune.workload.workload import Workload

LEADERS = 4
"""How many of the fastest plans are timed again."""
_CLOSE = 1.15
"""A plan within this factor of the fastest might be the faster one."""
_MOST_COMPARISONS = 3
_ROUNDS = 3
_ROUND_SECONDS = 0.15

Times = Mapping[int, float]
"""Milliseconds per step, by trial."""


class Comparison(NamedTuple):
    """The result of timing some plans interleaved."""

    fastest: int
    columns: dict[int, Json]
    """The new timings by trial, which replace those in the rows."""


def compare_leaders(
    known: Times, fastest_predicted: Sequence[int], time_again: Callable[[Times], dict[int, Json]]
) -> Iterator[Comparison]:
    """Time the fastest measured and the fastest predicted plans again, with `time_again`.

    A plan that is predicted to be fast may have been timed at a bad moment. If the new timings
    leave other plans ahead, those are compared with the fastest next. The timings of one
    comparison are kept or dropped together, since they compare only with each other.
    """
    times = dict(known)
    top, *close = (t for t in sorted(times, key=known.__getitem__) if _is_close(t, known))
    picks = list(dict.fromkeys([top, *fastest_predicted, *close]))[:LEADERS]
    for _ in range(_MOST_COMPARISONS):
        fresh = time_again({trial: times[trial] for trial in picks})
        if not fresh:
            return
        after = times | {trial: each["step_ms"] for trial, each in fresh.items()}
        fastest = min(fresh, key=after.__getitem__)
        ahead = [t for t in sorted(after, key=after.__getitem__) if after[t] < after[fastest]]
        slowed = median(after[trial] / times[trial] for trial in fresh) > _CLOSE
        if ahead and slowed and times[fastest] == min(times.values()):
            # The machine has slowed down, and the same plan is still the fastest. Keeping the new
            # timings would only rank it behind slower plans that were timed earlier.
            yield Comparison(fastest, {})
            return
        yield Comparison(fastest, fresh)
        if not ahead:
            return
        times, picks = after, [fastest, *ahead][: 2 * LEADERS]


def _is_close(trial: int, times: Times) -> bool:
    return times[trial] <= _CLOSE * min(times.values())


def set_up(group: DeviceGroup, workload: Workload, job: Job) -> None:
    assert workload.inputs is not None
    group.load(job, workload.step.weights)
    group.feed(workload.inputs, workload.step.sizes)


def time_in_turns(
    group: DeviceGroup,
    workload: Workload,
    job_of: Callable[[int], Job],
    deadline: float,
    leaders: Times,
) -> dict[int, Json]:
    """Time the plans in interleaved rounds. Empty if there is no time for one whole round."""
    rounds: list[dict[int, np.ndarray]] = []
    with suppress(TimeIsUp), time_limit(deadline):
        jobs = {trial: job_of(trial) for trial in leaders}
        while len(rounds) < _ROUNDS:
            turn = {}
            for trial, ms in leaders.items():
                steps = steps_within(_ROUND_SECONDS, ms / 1e3, 1)
                if time.monotonic() + (steps + 2) * ms / 1e3 > deadline:
                    break
                set_up(group, workload, jobs[trial])
                turn[trial] = group.time(steps + 1)[:, 1:]
            if len(turn) < len(leaders):
                break
            rounds.append(turn)
    return {
        trial: timing_columns(summarize(np.concatenate([turn[trial] for turn in rounds], axis=1)))
        | {"retimed": True}
        for trial in (leaders if rounds else ())
    }
