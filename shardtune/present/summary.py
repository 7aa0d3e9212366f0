"""What the commands print about a run."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pandas as pd

from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.text import format_graph
from passes.compile import compile_plan
from shardtune.common.quantities import format_bytes
from shardtune.common.terminal import print_table, print_text
from shardtune.present.trained import describe_trained
from shardtune.store.reader import RunFolder
from shardtune.store.results import COLLECTIVE_COLUMNS, ranked
from shardtune.store.trials import RETIMING

_NUMBERS = (
    "trial",
    "step ms",
    "spread",
    "comm ms",
    "peak memory",
    "predicted ms",
    "predicted peak",
    "speed-up",
)


def _number(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if value < 1e4 else f"{value:.0f}"


def _bytes(value: Any) -> str:
    return "" if pd.isna(value) else format_bytes(value)


def _cells(row: pd.Series, predicted: bool) -> dict[str, str]:
    """A prediction never stands in a column for measurements."""
    cells = {"trial": row["trial"], "status": row["status"], "mesh": row["mesh"]}
    if predicted:
        cells |= {"predicted ms": _number(row["predicted_ms"])}
        cells |= {"predicted peak": _bytes(row["predicted_peak_bytes"])}
    else:
        cells |= {
            "step ms": _number(row["step_ms"]),
            "spread": _number(round(row["step_iqr_ms"], 3)),
        }
        cells |= {
            "comm ms": _number(round(row["comm_ms"], 3)),
            "peak memory": _bytes(row["peak_bytes"]),
        }
    return cells


def _print_rows(rows: list[dict[str, str]]) -> None:
    if rows:
        print_table(list(rows[0]), (list(row.values()) for row in rows), _NUMBERS)


def cost_cells(row: pd.Series) -> dict[str, str]:
    """Everything that a trial cost. What was not measured is empty."""
    cells = _cells(row, False) | {"compute ms": _number(row["compute_ms"])}
    cells |= {"received": _bytes(row["comm_bytes"])} | _cells(row, True)
    counts = {op: str(row[column] or "") for op, column in COLLECTIVE_COLUMNS.items()}
    del cells["trial"]
    return cells | {"passes": row["passes"]} | counts


def leaderboard(run: RunFolder) -> list[dict[str, Any]]:
    board = ranked(run.results)
    return [
        _cells(row, run.identity["predict_only"])
        | {"origin": row["origin"], "passes": row["passes"]}
        for _, row in pd.concat([board, run.results.drop(board.index)]).iterrows()
    ]


def compared(run: RunFolder) -> dict[str, pd.Series]:
    """The rows of the best plan, one device and data parallel."""
    results = run.results
    best = "best predicted" if run.identity["predict_only"] else "best"
    chosen = {best: results.iloc[run.trial(None)]}
    for label, origin in (("one device", "single"), ("data parallel", "data_parallel")):
        for _, row in results[results["origin"].eq(origin)].iterrows():
            chosen[label] = row
    return chosen


def speed_ups(run: RunFolder) -> list[dict[str, str]]:
    chosen, predicted = compared(run), run.identity["predict_only"]
    column = "predicted_ms" if predicted else "step_ms"
    base = chosen["one device"][column] if "one device" in chosen else float("nan")
    return [
        {"plan": label} | _cells(row, predicted) | {"speed-up": _speed_up(base, row[column])}
        for label, row in chosen.items()
    ]


def caveats(run: RunFolder) -> list[str]:
    found = []
    if run.identity["predict_only"]:
        found.append("These figures are predicted: no plan was run.")
    if run.results["oversubscribed"].any():
        found.append("Devices outnumbered cores, so times are total work, not the critical path.")
    last = run.history.note(RETIMING)
    if last and last["trials"] == len(run.results) and last["winner"] != run.trial(None):
        found.append(
            f"Timings were unsteady: trial {run.trial(None)} has the least time, but trial "
            f"{last['winner']} won when the leaders were last timed in turns."
        )
    if wrong := int(run.results["status"].eq("mismatch").sum()):
        found.append(
            f"MISMATCH: {wrong} plans gave wrong results. That is a bug in shardtune or a plugin."
        )
    return found


def print_leaderboard(run: RunFolder) -> None:
    _print_rows(leaderboard(run))
    for caveat in caveats(run):
        print_text(caveat)


def print_summary(run: RunFolder, asked: int) -> None:
    """The best plan beside one device and data parallel."""
    results, best = run.results, run.trial(None)
    _print_rows(speed_ups(run))
    counts = ", ".join(f"{count} {status}" for status, count in Counter(results["status"]).items())
    short = "; time or the search space ran out" if len(results) < asked else ""
    print_text(f"\n{len(results)} trials: {counts}{short}.")
    print_text(f"Passes in the best plan: {results['passes'][best] or 'none'}.")
    for caveat in caveats(run):
        print_text(caveat)
    _print_trained(run, best)
    print_text(f"Run folder: {run.location}")


def _speed_up(base: float, time: float) -> str:
    return "" if pd.isna(base) or not time > 0 else f"{base / time:.2f}x"


def _print_trained(run: RunFolder, trial: int) -> None:
    graph, training = run.plan(trial).graph, run.training
    if training:
        for line in describe_trained(graph, training.optimizer):
            print_text(line)


def print_stages(run: RunFolder, trial: int | None) -> None:
    plan = run.plan(run.trial(trial))
    stages = compile_plan(plan).history
    steps = ["import", "clean-up", *["autodiff"] * bool(plan.graph.probes)]
    steps += ["mixed-precision"] * any(v.dtype == BFLOAT16 for v in plan.graph.values.values())
    steps += ["expand"] * ("expand" in plan.rewrites.passes)
    print_text(
        f"== after {', '.join(steps)}: the graph that was planned ==\n{format_graph(plan.graph)}"
    )
    for stage in stages:
        text = format_graph(stage.graph) if stage.changed else "(no change)"
        print_text(f"\n== after {stage.name} ==\n{text}")
