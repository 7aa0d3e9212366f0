"""What the commands print about a run."""

from __future__ import annotations

from collections import Counter
from typing import Any

import pandas as pd

from opgraph.dims import evaluate
from opgraph.names import some_of
from opgraph.text import format_graph
from passes.pipeline import compile_plan
from shardtune.folder import RunFolder
from shardtune.quantities import format_bytes
from shardtune.results import ranked
from shardtune.terminal import print_table, print_text
from strategy.sharding import format_strategy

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


def print_leaderboard(run: RunFolder) -> None:
    results = run.results
    board = ranked(results)
    predicted = run.identity["predict_only"]
    _print_rows(
        [
            _cells(row, predicted) | {"origin": row["origin"], "passes": row["passes"]}
            for _, row in pd.concat([board, results.drop(board.index)]).iterrows()
        ]
    )


def print_summary(run: RunFolder, asked: int) -> None:
    """The best plan beside one device and data parallel."""
    results, best = run.results, run.trial(None)
    predicted = run.identity["predict_only"]
    column = "predicted_ms" if predicted else "step_ms"
    chosen = {"best predicted" if predicted else "best": results.iloc[best]}
    for label, origin in (("one device", "single"), ("data parallel", "data_parallel")):
        for _, row in results[results["origin"].eq(origin)].iterrows():
            chosen[label] = row
    base = chosen["one device"][column] if "one device" in chosen else float("nan")
    _print_rows(
        [
            {"plan": label} | _cells(row, predicted) | {"speed-up": _speed_up(base, row[column])}
            for label, row in chosen.items()
        ]
    )
    counts = ", ".join(f"{count} {status}" for status, count in Counter(results["status"]).items())
    short = "; time or the search space ran out" if len(results) < asked else ""
    print_text(f"\n{len(results)} trials: {counts}{short}.")
    print_text(f"Passes in the best plan: {results['passes'][best] or 'none'}.")
    if predicted:
        print_text("These figures are predicted: no plan was run.")
    if results["oversubscribed"].any():
        print_text("Devices outnumbered cores, so times are total work, not the critical path.")
    if mismatches := int(results["status"].eq("mismatch").sum()):
        print_text(f"MISMATCH: {mismatches} plans gave wrong results. That is a bug in shardtune.")
    _print_trained(run, best)
    print_text(f"Run folder: {run.path}")


def _speed_up(base: float, time: float) -> str:
    return "" if pd.isna(base) or not time > 0 else f"{base / time:.2f}x"


def _print_trained(run: RunFolder, trial: int) -> None:
    graph, training = run.plan(trial).graph, run.training
    if training:
        size = sum(evaluate(graph.weights[name].value.size, {}) for name in graph.probes)
        fixed = [n for n, w in graph.weights.items() if n not in graph.updates and w.value.is_float]
        print_text(
            f"Trained with {training.optimizer}: {len(graph.probes)} weights, {size:,} parameters "
            f"({some_of(sorted(graph.probes), 3)}). Not trained: {some_of(fixed) or 'none'}."
        )


def print_plan(run: RunFolder, trial: int | None) -> None:
    number = run.trial(trial)
    plan = run.plan(number)
    print_text(f"\nTrial {number}, on mesh {list(plan.mesh)}:")
    rows = (
        (node.name, node.op.name, format_strategy(each.strategy), ", ".join(map(str, each.outputs)))
        for node, each in zip(plan.graph.nodes, plan.shardings, strict=True)
        if node.op.rule and not node.op.view
    )
    print_table(("node", "operator", "strategy", "output"), rows)


def print_stages(run: RunFolder, trial: int | None) -> None:
    plan = run.plan(run.trial(trial))
    steps = ["import", "clean-up", *["autodiff"] * bool(plan.graph.updates)]
    steps += ["expand"] * ("expand" in plan.rewrites.passes)
    print_text(
        f"== after {', '.join(steps)}: the graph that was planned ==\n{format_graph(plan.graph)}"
    )
    for stage in compile_plan(plan).stages:
        text = format_graph(stage.graph) if stage.changed else "(no change)"
        print_text(f"\n== after {stage.name} ==\n{text}")
