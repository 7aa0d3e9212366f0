"""The results as DataFrames. docs/reference/results.md describes the columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from opgraph.serialize import Json
from shardtune.common.terminal import printable
from strategy.cost.memory import Use
from strategy.layouts.layout import Layout
from strategy.layouts.sharding import format_strategy
from strategy.plan import Plan
from strategy.recipe import RECIPE_MARGIN, Recipe

COLLECTIVE_COLUMNS = {
    "AllReduce": "all_reduce",
    "ReduceScatter": "reduce_scatter",
    "AllGather": "all_gather",
    "Broadcast": "broadcast",
    "AllToAllv": "all_to_all_v",
    "Send": "send",
    "Receive": "receive",
}
MEMORY_COLUMNS = {
    Use.WEIGHTS: "predicted_weight_bytes",
    Use.GRADIENTS: "predicted_gradient_bytes",
    Use.OPTIMIZER: "predicted_optimizer_bytes",
    Use.ACTIVATIONS: "predicted_activation_bytes",
    Use.TEMPORARIES: "predicted_temporary_bytes",
    Use.BUFFERS: "predicted_buffer_bytes",
}
"""The parts of the predicted peak."""


class Column(NamedTuple):
    dtype: str
    default: Any = None
    """The value in rows that lack the column, such as those stored before it was added."""


_TEXT, _FLOAT, _COUNT = Column("string"), Column("float64"), Column("Int64")

COLUMNS = {
    "trial": Column("int64"),
    "finished_at": Column("datetime64[us, UTC]"),
    "origin": _TEXT,
    "status": _TEXT,
    **dict.fromkeys(("step_ms", "step_iqr_ms", "compute_ms", "comm_ms"), _FLOAT),
    **dict.fromkeys(("comm_bytes", "peak_bytes", "weight_bytes", "optimizer_bytes"), _COUNT),
    "predicted_ms": _FLOAT,
    "predicted_peak_bytes": _COUNT,
    **dict.fromkeys(MEMORY_COLUMNS.values(), _COUNT),
    "max_error": _FLOAT,
    "float64_error": _FLOAT,
    "precision_error": _FLOAT,
    "steps": _COUNT,
    "retimed": Column("bool", False),
    "mesh": _TEXT,
    "passes": Column("string", ""),
    "micro_batches": Column("int64", 1),
    "recompute": Column("string", "none"),
    "recomputed_layers": Column("int64", 0),
    "stages": Column("int64", 1),
    "schedule": Column("string", ""),
    "recipe": Column("string", ""),
    "backend": Column("string", "numpy"),
    **dict.fromkeys(("exposed_comm_ms", "idle_ms"), _FLOAT),
    **dict.fromkeys(("predicted_exposed_comm_ms", "predicted_idle_ms"), _FLOAT),
    "oversubscribed": Column("bool", False),
    "error": _TEXT,
    **dict.fromkeys(COLLECTIVE_COLUMNS.values(), Column("int64", 0)),
    **dict.fromkeys(("step_low_ms", "step_high_ms", "lost_ms"), _FLOAT),
    "disturbed": Column("bool", False),
    "standing": Column("string", ""),
    **dict.fromkeys(("tokens_per_s_per_device", "mfu"), _FLOAT),
}
_PER_STEP = {"tokens_per_s_per_device": "tokens_per_device", "mfu": "seconds_at_peak_rate"}
"""Columns that are an amount in the stored row over the step's time, which a race may change."""
STEP_COLUMNS = {
    **dict.fromkeys(("trial", "turn"), "int64"),
    **dict.fromkeys(("step_ms", "lost_ms"), "float64"),
    "disturbed": "bool",
}


def _parameter(values: list[Any]) -> Any:
    """A trial has only some of the parameters, and the gaps must not turn the rest into floats."""
    column = pd.array(values)
    if column.dtype.kind == "O":  # text, or values of several types, which Parquet cannot store
        return pd.array([None if value is None else str(value) for value in values], "string")
    return column.to_numpy("float64", na_value=float("nan")) if column.dtype.kind == "f" else column


def _rate(row: Json, name: str) -> float | None:
    ms = row.get("predicted_ms" if row.get("status") == "predicted" else "step_ms")
    amount = row.get(_PER_STEP[name])
    return amount * 1e3 / ms if amount and ms else None


def _column(name: str, rows: Sequence[Json]) -> Any:
    dtype, default = COLUMNS[name]
    values = [_rate(row, name) if name in _PER_STEP else row.get(name, default) for row in rows]
    if name == "finished_at":
        return pd.to_datetime(values, utc=True, format="ISO8601").astype(dtype)
    return pd.array(values, dtype)


def results_frame(rows: Sequence[Json], params: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A search calls this after each trial, and converting a finished frame would be slower."""
    names = dict.fromkeys(name for each in params for name in each)
    chosen = {f"param_{name}": _parameter([each.get(name) for each in params]) for name in names}
    return pd.DataFrame({name: _column(name, rows) for name in COLUMNS} | chosen)


def quiet_ms(results: pd.DataFrame) -> pd.Series:
    """`step_ms`, less the time that a disturbed trial lost. It serves only to rank."""
    return results["step_ms"] - results["lost_ms"].where(results["disturbed"], 0)


def passes_of(row: pd.Series) -> tuple[str, ...]:
    return tuple(filter(None, row["passes"].split(",")))


def complexity(row: pd.Series) -> tuple[int, ...]:
    """Of two tied plans, the one for which this is less wins: the simpler, and then the smaller."""
    techniques = row[["stages", "micro_batches", "recomputed_layers"]]
    return (
        row["mesh"] != "1" or row["stages"] > 1,
        not row["recipe"],
        *techniques,
        len(passes_of(row)),
        row["peak_bytes"],
    )


def ranked(results: pd.DataFrame) -> pd.DataFrame:
    """The trials that may be chosen: the best, those tied with it, and the rest by their times.

    A predicted plan must gain `RECIPE_MARGIN` to come before a recipe.
    """
    predicted = results["status"].eq("predicted")
    if predicted.any():
        board = results[predicted]  # `parallelize` may have raced some, and named a winner.
        times = board["predicted_ms"] * np.where(board["recipe"].ne(""), 1 - RECIPE_MARGIN, 1)
        return board.iloc[np.lexsort((times, board["standing"].ne("best")))]
    ran = results[results["status"].eq("ok")]
    places = ran["standing"].ne("best").astype(int) + ran["standing"].eq("").astype(int)
    return ran.iloc[np.lexsort((quiet_ms(ran), places))]


def with_standings(results: pd.DataFrame, race: Json | None) -> pd.DataFrame:
    """`race` is the note of the last one. Where trials came after it, the times alone decide."""
    if race and "tied" in race and race["trials"] == len(results):
        results.loc[race["tied"], "standing"] = "tied"
        results.loc[race["winner"], "standing"] = "best"
    else:
        results.loc[ranked(results).index[:1], "standing"] = "best"
    return results


def steps_frame(turns_by_trial: Mapping[int, Sequence[Sequence[Json]]]) -> pd.DataFrame:
    rows = [
        {"trial": trial, "turn": turn, **step}
        for trial, turns in turns_by_trial.items()
        for turn, steps in enumerate(turns)
        for step in steps
    ]
    return pd.DataFrame(rows, columns=list(STEP_COLUMNS)).astype(STEP_COLUMNS)


def adding_up(times: Json, step_ms: float) -> Json:
    """The `compute` and `comm` times of a plan's nodes, scaled so that their sum is the step's."""
    factor = float(step_ms) / (sum(map(sum, times.values())) or 1)
    return {part: [ms * factor for ms in each] for part, each in times.items()}


def best_recipe(results: pd.DataFrame) -> int | None:
    """The best of the trials that may be chosen and that follow a recipe."""
    board = ranked(results)
    return next(map(int, board["trial"][board["recipe"].ne("")]), None)


def best_fsdp(results: pd.DataFrame) -> int | None:
    """The same among the recipes of plain FSDP."""
    board = ranked(results)
    pairs = zip(board["trial"], board["recipe"], strict=True)
    return next((int(n) for n, text in pairs if text and Recipe.parse(text).is_fsdp()), None)


def operators_frame(trial: int, plan: Plan, times: Json) -> pd.DataFrame:
    nodes, shardings = plan.graph.nodes, plan.shardings

    @cache
    def written(layouts: tuple[Layout, ...]) -> str:
        return ", ".join(map(str, layouts))

    text = {
        "node": [node.name for node in nodes],
        "op": [node.op.name for node in nodes],
        "module": [node.origin.scope for node in nodes],
        "phase": [node.origin.phase.value for node in nodes],
        "composite": [node.origin.composite for node in nodes],
        "strategy": [format_strategy(each.strategy) for each in shardings],
        "input_layouts": [written(each.inputs) for each in shardings],
        "output_layouts": [written(each.outputs) for each in shardings],
    }
    numbers = {
        f"{source}{suffix}_ms": times.get(source, {}).get(part, [None] * len(nodes))
        for source in ("predicted", "measured")
        for part, suffix in (("compute", ""), ("comm", "_comm"))
    }
    frame = pd.DataFrame({"trial": trial, **text, **numbers})
    types = {"trial": "int64"} | dict.fromkeys(text, "string") | dict.fromkeys(numbers, "float64")
    return frame.astype(types)


def _as_text(cell: str) -> str:
    """A spreadsheet takes a cell for a formula by its first character, quoted or not."""
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_csv(frame: pd.DataFrame) -> str:
    texts = frame.select_dtypes("string")
    safe = {name: texts[name].map(_as_text, na_action="ignore") for name in texts}
    return frame.assign(**safe).rename(columns=printable).to_csv(index=False, lineterminator="\n")
