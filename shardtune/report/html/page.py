"""Fills in the report's template, which escapes everything but the charts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from opgraph.errors import RunError
from opgraph.ir.graph import Graph
from opgraph.ops.collectives import COLLECTIVES
from opgraph.serialize import Json
from passes.compile import compile_plan
from shardtune.common.quantities import format_ms, format_number
from shardtune.report.cluster_words import describe_cluster, describe_precision
from shardtune.report.explain import folded
from shardtune.report.html import charts
from shardtune.report.html.tensors import pictures
from shardtune.report.overview import overview
from shardtune.report.summary import by_stage, caveats, compared, leaderboard, speed_ups
from shardtune.report.trial import TrialView
from shardtune.storage.runs.over_memory import nothing_fits
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked
from strategy.plan import Plan

_LARGEST_COMPILED = 5000
"""Nodes. The report of a larger plan leaves out what each pass did, which takes long to redo."""


def _counts(graphs: Iterable[Graph]) -> tuple[int, int]:
    nodes = [node for graph in graphs for node in graph.nodes]
    return len(nodes), sum(node.op in COLLECTIVES for node in nodes)


def _pass_rows(plan: Plan) -> list[dict[str, str]]:
    """The counts are over all stages."""
    if plan.repeats:
        plan = replace(plan, rewrites=plan.rewrites.in_one_piece)
    passes = list(zip(*by_stage(compile_plan(plan).history), strict=True))
    graphs = [[plan.graph], *([result.graph for result in results] for results in passes)]
    return [
        {
            "pass": results[0].name,
            "changed": "yes" if any(result.changed for result in results) else "no",
            "operators": f"{before[0]} → {after[0]}",
            "collectives": f"{before[1]} → {after[1]}",
        }
        for results, (before, after) in zip(passes, pairwise(map(_counts, graphs)), strict=True)
    ]


def _passes(plan: Plan) -> tuple[list[dict[str, str]], str]:
    """The table of passes, and what to say above it."""
    if len(plan.graph.nodes) > _LARGEST_COMPILED:
        return [], "For a plan of this size, `shardtune show --ir` prints that."
    try:
        what = "the best plan's shortened graph" if plan.repeats else "the best plan"
        return _pass_rows(plan), f"To {what}, in order."
    except RunError as error:  # the plan needs a plugin that was not given
        return [], str(error)


def _with_and_without(board: pd.DataFrame, column: str, unit: str) -> list[dict[str, str]]:
    passes = board["passes"].str.split(",")
    rows = []
    for name in sorted(set(passes.explode()) - {""}):
        used = passes.map(lambda names, name=name: name in names).astype(bool)
        times = {"with": board[column][used], "without": board[column][~used]}
        least = {
            f"best {k}, {unit}": format_number(v.min()) if len(v) else "" for k, v in times.items()
        }
        rows.append({"optional pass": name, "trials": str(used.sum()), **least})
    return rows


def _about_best(view: TrialView, timeline: Json | None) -> Json:
    run, plan, outline = view.run, view.plan, view.outline
    board = ranked(run.results)
    measured = not run.identity["predict_only"]
    time, memory = (
        ("step_ms", "peak_bytes") if measured else ("predicted_ms", "predicted_peak_bytes")
    )
    unit = "ms per step" if measured else "predicted ms"
    rows = pd.DataFrame(list(compared(run).values()), list(compared(run))).dropna(subset=time)
    heavy = run.results[run.results["status"].eq("over_memory")]
    figures = {
        "The best plan and the baselines": charts.baselines(rows, time, unit),
        "Best so far": charts.progress(board, time, unit),
        "Time against memory": charts.trade_off(board, heavy, time, memory, unit, run.memory_limit),
    }
    if measured:
        figures["Predicted against measured"] = charts.accuracy(board)
    is_scheduled = plan.rewrites.is_pipelined or plan.rewrites.micro_batches > 1
    passes, about_passes = _passes(plan)
    return {
        "sentence": view.words.sentence(),
        "overview": overview(view),
        "stages": view.stages,
        "summary": speed_ups(run),
        "figures": figures,
        "schedule": is_scheduled and outline and charts.schedule(outline["stages"]),
        "memory": outline and charts.memory(outline["memory"], run.memory_limit),
        "fullest_stage": outline["memory"]["stage"] if outline and view.stages else None,
        "timeline": not is_scheduled and timeline and charts.timeline(timeline),
        "source": view.source,
        "modules": folded(view.modules()),
        "tensors": pictures(plan),
        "passes": passes,
        "about_passes": about_passes,
        "optional": _with_and_without(board[~board["disturbed"]], time, unit),
    }


def _why_no_best(run: RunFolder) -> str:
    if run.results["status"].eq("over_memory").any():
        return nothing_fits(run.results, run.identity, run.memory_limit)
    return "no trial ran and matched the unsharded model."


def template(name: str) -> Template:
    loader = PackageLoader("shardtune.report.html", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["ms"] = format_ms
    return environment.get_template(name)


def render(run: RunFolder, best: TrialView | None, timeline: Json | None) -> str:
    errors, cluster = run.results["error"].fillna(""), run.identity["cluster"]
    return template("page.html").render(
        cluster=cluster and describe_cluster(cluster, run.identity["devices"]),
        precision=describe_precision(run.identity),
        model=run.description["model"]["name"],
        identity=run.identity,
        processor=run.hardware.get("processor"),
        caveats=caveats(run),
        best=best and _about_best(best, timeline),
        no_best=None if best else _why_no_best(run),
        trials=[
            row | ({"error": errors[row["trial"]]} if any(errors) else {})
            for row in leaderboard(run)
        ],
    )
