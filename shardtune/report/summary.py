"""What the commands print about a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.graph import Phase
from opgraph.ir.text import format_graph
from passes.compile import compile_plan
from passes.manager import PassResult
from shardtune.common.quantities import format_bytes
from shardtune.common.terminal import print_table, print_text
from shardtune.report.cluster_words import how_far_validated
from shardtune.report.trained import describe_trained
from shardtune.report.trial import TrialView
from shardtune.storage.runs.over_memory import USE_WORDS, memory_parts
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import COLLECTIVE_COLUMNS, best_fsdp, best_recipe, ranked
from shardtune.storage.runs.trials import RETIMING, STOPPED

_NUMBERS = (
    "trial",
    "step ms",
    "95% interval",
    "comm ms",
    "peak memory",
    "predicted ms",
    "predicted peak",
    "speed-up",
    *(f"speed-up over {name}" for name in ("data parallel", "FSDP", "best recipe")),
    "stages",
    "micro-batches",
    "measured busy ms",
    "predicted busy ms",
    "micro-batches kept",
    "recomputed layers",
)


def _number(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if value < 1e4 else f"{value:.0f}"


def _bytes(value: Any) -> str:
    return "" if pd.isna(value) else format_bytes(value)


def _interval(row: pd.Series) -> str:
    low, high = row["step_low_ms"], row["step_high_ms"]
    return "" if pd.isna(low) else f"{_number(low)} to {_number(high)}"


def _status(row: pd.Series) -> str:
    marks = ["tied"] if row["standing"] == "tied" else []
    marks += ["disturbed"] if row["disturbed"] else []
    return ", ".join([row["status"], *marks])


def _cells(row: pd.Series, predicted: bool) -> dict[str, str]:
    """A prediction never stands in a column for measurements."""
    cells = {"trial": row["trial"], "status": _status(row), "mesh": row["mesh"]}
    if predicted:
        peak = _bytes(row["predicted_peak_bytes"])
        return cells | {"predicted ms": _number(row["predicted_ms"]), "predicted peak": peak}
    return cells | {
        "step ms": _number(row["step_ms"]),
        "95% interval": _interval(row),
        "comm ms": _number(round(row["comm_ms"], 3)),
        "peak memory": _bytes(row["peak_bytes"]),
    }


def print_rows(rows: list[dict[str, str]]) -> None:
    if rows:
        print_table(list(rows[0]), (list(row.values()) for row in rows), _NUMBERS)


def cost_cells(row: pd.Series) -> dict[str, str]:
    """Everything that a trial cost. What was not measured is empty."""
    cells = _cells(row, False) | {"compute ms": _number(row["compute_ms"])}
    cells |= {"idle ms": _number(row["idle_ms"]) if row["stages"] > 1 else ""}
    cells |= {"received": _bytes(row["comm_bytes"])} | _cells(row, True)
    parts = memory_parts(row)
    cells |= {f"  {words}": _bytes(parts.get(use)) for use, words in USE_WORDS.items()}
    counts = {op: str(row[column] or "") for op, column in COLLECTIVE_COLUMNS.items()}
    del cells["trial"]
    return cells | {"passes": row["passes"]} | counts


def _choices(results: pd.DataFrame) -> dict[str, pd.Series]:
    """The columns for pipelines, micro-batches and recomputation, if any trial has these."""
    usual = {"stages": 1, "schedule": "", "micro_batches": 1, "recompute": "none"}
    return {
        name.replace("_", "-"): results[name]
        for name, value in usual.items()
        if results[name].ne(value).any()
    }


def leaderboard(run: RunFolder) -> list[dict[str, Any]]:
    board, choices = ranked(run.results), _choices(run.results)
    return [
        _cells(row, run.identity["predict_only"])
        | {name: column[index] for name, column in choices.items()}
        | {"origin": row["origin"], "passes": row["passes"]}
        for index, row in pd.concat([board, run.results.drop(board.index)]).iterrows()
    ]


def compared(run: RunFolder) -> dict[str, pd.Series]:
    """The rows of the best plan and of the baselines, but for those that do not fit or work."""
    results, board = run.results, ranked(run.results)
    best = "best predicted" if run.identity["predict_only"] else "best"
    chosen = {best: results.iloc[run.trial(None)]}
    for label, origin in (("one device", "single"), ("data parallel", "data_parallel")):
        for _, row in board[board["origin"].eq(origin)].iterrows():
            chosen[label] = row
    for label, trial in (("FSDP", best_fsdp(results)), ("best recipe", best_recipe(results))):
        if trial is not None and results["origin"][trial] == "recipe":
            chosen[label] = results.iloc[trial]
    return chosen


def speed_ups(run: RunFolder) -> list[dict[str, str]]:
    """Over the first of the baselines, which is the plainest. The column's name says which."""
    chosen, predicted = compared(run), run.identity["predict_only"]
    column = "predicted_ms" if predicted else "step_ms"
    rows = [{"plan": label} | _cells(row, predicted) for label, row in chosen.items()]
    if len(chosen) == 1:
        return rows
    label, base = list(chosen.items())[1]
    name = "speed-up" if label == "one device" else f"speed-up over {label}"
    pairs = zip(rows, chosen.values(), strict=True)
    return [cells | {name: _speed_up(base[column], row[column])} for cells, row in pairs]


def _about_noise(run: RunFolder) -> Iterator[str]:
    results, last = run.results, run.history.note(RETIMING)
    if disturbed := results["trial"][results["disturbed"]].tolist():
        yield (
            f"Other processes disturbed the timing of {_trials(disturbed)}, whose true times are "
            "less than those shown."
        )
    if not last or last["trials"] != len(results):
        return
    best, times = run.trial(None), ranked(results)["step_ms"]
    tied = results["trial"][results["standing"].eq("tied")].tolist()
    if doubt := last.get("doubt"):
        yield f"The best plan is in doubt, since {doubt}. The same search command races them again."
    elif tied:
        is_fastest = times[best] <= times[tied].min()
        why = "measured fastest" if is_fastest else "is the simplest of the fastest"
        yield (
            f"A tie: timed in turns, {_trials(tied)} could not be told from trial {best}, "
            f"which {why}."
        )
    if last["winner"] != best:
        yield (
            f"Timings were unsteady: trial {best} has the least time, but trial "
            f"{last['winner']} won when the fastest plans were last timed in turns."
        )
    elif times.idxmin() not in (best, *tied):
        yield (
            f"The machine's speed changed: trial {times.idxmin()} has the least time, but from "
            f"another moment than trial {best}, which won when plans were timed in turns."
        )


def _trials(numbers: Sequence[int]) -> str:
    return f"trial{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def caveats(run: RunFolder) -> list[str]:
    found = []
    if run.identity["predict_only"]:
        validated = how_far_validated(run.identity["cluster"])
        found.append(f"These figures are predicted: no plan was run. {validated}".strip())
    software = (run.identity["cluster"] or {}).get("software", {})
    if switches := [name for name, value in software.items() if value is True]:
        found.append(
            "The predictions describe another framework than shardtune, since the cluster file "
            f"turns on {', '.join(switches)} under [software]."
        )
    if run.results["oversubscribed"].any():
        found.append("Devices outnumbered cores, so times are total work, not the critical path.")
    found += _about_noise(run)
    if wrong := int(run.results["status"].eq("mismatch").sum()):
        found.append(
            f"MISMATCH: {wrong} plans gave wrong results. That is a bug in shardtune or a plugin."
        )
    return found


def print_leaderboard(run: RunFolder) -> None:
    print_rows(leaderboard(run))
    for caveat in caveats(run):
        print_text(caveat)


def print_summary(run: RunFolder, asked: int | str) -> None:
    """The best plan beside the baselines."""
    results, best = run.results, run.trial(None)
    print_rows(speed_ups(run))
    counts = ", ".join(f"{count} {status}" for status, count in Counter(results["status"]).items())
    print_text(f"\n{len(results)} trials: {counts}{_why_no_more(run, asked)}.")
    print_text(f"The best plan: {', '.join(TrialView(run, best).words.phrases())}.")
    if (recipe := compared(run).get("best recipe")) is not None:
        print_text(f"The best recipe: {recipe['recipe']}.")
    if run.memory_limit:
        print_text(f"The memory limit: {limit_words(run)}.")
    print_text(f"Passes in the best plan: {results['passes'][best] or 'none'}.")
    for caveat in caveats(run):
        print_text(caveat)
    _print_trained(run, best)
    print_text(f"Run folder: {run.location}")


def limit_words(run: RunFolder) -> str:
    assert run.memory_limit
    said = f"{format_bytes(run.memory_limit)} per device"
    memory = run.identity["predict_only"] and (run.identity["cluster"] or {}).get("memory")
    if memory and run.memory_limit < memory:
        return f"{said}, which is {run.memory_limit / memory:.0%} of its {format_bytes(memory)}"
    return said


def _why_no_more(run: RunFolder, asked: int | str) -> str:
    if isinstance(asked, int):
        return "; time or the search space ran out" if len(run.results) < asked else ""
    stopped = run.history.note(STOPPED)
    if stopped and stopped["trials"] == len(run.results):
        return f". The search stopped because {stopped['reason']}"
    return "; time ran out"


def _speed_up(base: float, time: float) -> str:
    return "" if pd.isna(base) or not time > 0 else f"{base / time:.2f}x"


def _print_trained(run: RunFolder, trial: int) -> None:
    plan, training = run.priced_plan(trial), run.training
    if training:
        for line in describe_trained(plan.graph, training.optimizer, plan.repeats):
            print_text(line)


def print_ir(run: RunFolder, trial: int | None) -> None:
    """The planned graph, and then each stage's program after each pass."""
    plan = run.plan(run.trial(trial))
    rewrites, nodes = plan.rewrites, plan.graph.nodes
    steps = {
        "import": True,
        "clean-up": True,
        "fuse-attention": "fuse-attention" in rewrites.passes,
        "autodiff": bool(plan.graph.gradients),
        "mixed-precision": any(v.dtype == BFLOAT16 for v in plan.graph.values.values()),
        "expand": "expand" in rewrites.passes,
        "micro-batch": rewrites.micro_batches > 1,
        "recompute": any(node.origin.phase == Phase.RECOMPUTE for node in nodes),
    }
    done = ", ".join(name for name, has_run in steps.items() if has_run)
    history = compile_plan(plan).history  # It refuses a plan whose plugin is missing.
    print_text(f"== after {done}: the graph that was planned ==\n{format_graph(plan.graph)}")
    for stage, results in enumerate(by_stage(history)):
        where = f", on stage {stage}" if rewrites.is_pipelined else ""
        for result in results:
            text = format_graph(result.graph) if result.changed else "(no change)"
            print_text(f"\n== after {result.name}{where} ==\n{text}")


def by_stage(history: Sequence[PassResult]) -> list[Sequence[PassResult]]:
    """Every stage's history begins with lowering."""
    starts = [index for index, result in enumerate(history) if result.name == "lower"]
    return [history[start:end] for start, end in pairwise([*starts, len(history)])]
