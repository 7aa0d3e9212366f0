"""Times the few best predicted plans of a run on the ranks, where that is cheap."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.inputs import bind_sizes
from opgraph.ir.sources import Detached, Seeded
from passes.compile import compile_plan
from runtime.group import DeviceGroup, Measurement, summarize
from shardtune.report.html import write_report
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked
from shardtune.storage.runs.writer import writing
from strategy.plan import Plan

_MOST_PLANS, _STEPS = 3, 3
"""With one step each to warm up, a race takes at most 12 steps."""
_WITHIN = 1.25
"""A plan that is predicted to take longer than this times the best's is unlikely to win."""
_MOST_SECONDS = 30
"""A longer race would hold up the start for more than a few percent of speed can repay soon."""
_SECONDS_PER_NODE = 0.004
"""About what it takes to make a plan ready to run, for each node of the model's graph."""
_NOISE = 0.03
"""A plan must be faster by this share to overturn the prediction, since there are so few steps."""


def contenders(results: pd.DataFrame, nodes: int, room: int) -> list[int]:
    """The trials to race, or none. They must fit beside the module, which is still whole."""
    board = ranked(results)
    close = board["predicted_ms"] <= _WITHIN * board["predicted_ms"].iloc[0]
    board = board[close].head(_MOST_PLANS)
    seconds = (_STEPS + 1) * board["predicted_ms"] / 1e3 + _SECONDS_PER_NODE * nodes
    board = board[seconds.cumsum() <= _MOST_SECONDS]
    is_possible = len(board) > 1 and board["predicted_peak_bytes"].max() <= room
    return list(map(int, board["trial"])) if is_possible else []


def timed(group: DeviceGroup, plan: Plan, batch: Arrays) -> Measurement:
    """The steps of a plan, update included, on made-up weights: the user's stay as they are."""
    absent = [name for name, x in plan.graph.weights.items() if isinstance(x.source, Detached)]
    graph = plan.graph.with_sources({name: Seeded(name, 0.02) for name in absent})
    group.load(compile_plan(plan, "torch").job, graph.weights)
    inputs = {value.name: np.asarray(batch[value.name], value.dtype) for value in graph.inputs}
    group.feed(inputs, bind_sizes(graph.inputs, inputs))
    return summarize(group.time(_STEPS + 1)[:, 1:])


def record(folder: RunFolder, measured: Mapping[int, Measurement]) -> None:
    """Add the times to the run's rows, and make the winner its best plan. The first of `measured`
    is the one that was predicted to be fastest."""
    favourite, *_ = measured
    winner = min(measured, key=lambda trial: measured[trial].median)
    if measured[winner].median > (1 - _NOISE) * measured[favourite].median:
        winner = favourite
    with writing(folder.location, folder.description) as writer:
        writer.begin()
        writer.revise(
            {
                trial: {"step_ms": 1e3 * x.median, "step_iqr_ms": 1e3 * x.spread, "steps": _STEPS}
                for trial, x in measured.items()
            }
        )
        writer.settle(winner, ())
        write_report(writer.folder())
