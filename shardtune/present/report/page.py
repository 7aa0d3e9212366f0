"""Fills in the report's template, which escapes everything but the charts."""

from __future__ import annotations

from itertools import pairwise

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from opgraph.errors import RunError
from opgraph.ir.graph import Graph
from opgraph.ops.collectives import COLLECTIVES
from opgraph.serialize import Json
from passes.compile import compile_plan
from shardtune.present.explain import explain, folded, time_source
from shardtune.present.report import charts
from shardtune.present.report.tensors import pictures
from shardtune.present.summary import caveats, compared, leaderboard, speed_ups
from shardtune.store.reader import RunFolder
from shardtune.store.results import ranked
from strategy.plan import Plan


def _counts(graph: Graph) -> tuple[int, int]:
    return len(graph.nodes), sum(node.op in COLLECTIVES for node in graph.nodes)


def _stages(plan: Plan) -> list[dict[str, str]]:
    stages = compile_plan(plan).history
    counts = pairwise(map(_counts, [plan.graph, *(stage.graph for stage in stages)]))
    return [
        {
            "pass": stage.name,
            "changed": "yes" if stage.changed else "no",
            "operators": f"{before[0]} → {after[0]}",
            "collectives": f"{before[1]} → {after[1]}",
        }
        for stage, (before, after) in zip(stages, counts, strict=True)
    ]


def _with_and_without(board: pd.DataFrame, column: str, unit: str) -> list[dict[str, str]]:
    passes = board["passes"].str.split(",")
    rows = []
    for name in sorted(set(passes.explode()) - {""}):
        used = passes.map(lambda names, name=name: name in names).astype(bool)
        times = {"with": board[column][used], "without": board[column][~used]}
        least = {f"best {k}, {unit}": f"{v.min():.4g}" if len(v) else "" for k, v in times.items()}
        rows.append({"optional pass": name, "trials": str(used.sum()), **least})
    return rows


def _about_best(run: RunFolder, best: int, timeline: Json | None) -> Json:
    board, plan, source = ranked(run.results), run.plan(best), time_source(run, best)
    measured = not run.identity["predict_only"]
    time, memory = (
        ("step_ms", "peak_bytes") if measured else ("predicted_ms", "predicted_peak_bytes")
    )
    unit = "ms per step" if measured else "predicted ms"
    times = {label: row[time] for label, row in compared(run).items() if not pd.isna(row[time])}
    figures = {
        "The best plan and the baselines": charts.baselines(times, unit),
        "Best so far": charts.progress(board, time, unit),
        "Time against memory": charts.trade_off(board, time, memory, unit),
    }
    if measured:
        figures["Predicted against measured"] = charts.accuracy(board)
    try:
        stages, no_stages = _stages(plan), ""
    except RunError as error:  # the plan needs a plugin that was not given
        stages, no_stages = [], str(error)
    return {
        "summary": speed_ups(run),
        "figures": figures,
        "timeline": timeline and charts.timeline(timeline),
        "source": source,
        "modules": folded(explain(run, best, source)),
        "tensors": pictures(plan),
        "stages": stages,
        "no_stages": no_stages,
        "optional": _with_and_without(board, time, unit),
    }


def render(run: RunFolder, best: int | None, timeline: Json | None) -> str:
    loader = PackageLoader("shardtune.present.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    errors = run.results["error"].fillna("")
    return environment.get_template("page.html").render(
        model=run.description["model"]["name"],
        identity=run.identity,
        processor=run.description.get("hardware", {}).get("processor"),
        caveats=caveats(run),
        best=None if best is None else _about_best(run, best, timeline),
        trials=[
            row | ({"error": errors[row["trial"]]} if any(errors) else {})
            for row in leaderboard(run)
        ],
    )
