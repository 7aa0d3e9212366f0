"""What `show` and the report say first about a plan: what it is, and where time and memory go."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from opgraph.ir.graph import Phase
from shardtune.common.quantities import format_bytes, format_number
from shardtune.report.against_recipe import against_recipe
from shardtune.report.rates import items_per_step, model_flops
from shardtune.report.trial import TrialView
from shardtune.storage.runs.over_memory import memory_parts, memory_words

_PHASES = {Phase.RECOMPUTE: "recomputation"}


def overview(view: TrialView) -> list[str]:
    """The lines that follow the plan's sentence. A plan that could not be compiled has no costs."""
    lines = view.words.axis_lines()
    if not pd.isna(view.row["predicted_ms"]):
        lines += [_speed(view), _time(view), *_memory(view), *against_recipe(view)]
    return lines


def _certainty(row: pd.Series) -> str:
    if row["disturbed"]:
        return " (disturbed by other processes)"
    if pd.isna(row["step_low_ms"]):
        return ""
    return f" ({format_number(row['step_low_ms'])} to {format_number(row['step_high_ms'])})"


def _speed(view: TrialView) -> str:
    seconds, devices = view.step_ms / 1e3, view.plan.devices
    parts = [f"{format_number(view.step_ms)} ms a step{_certainty(view.row)}"]
    if seconds > 0:
        count, noun = items_per_step(view.plan.graph, view.run.identity["dims"])
        rate = count / seconds / devices
        parts.append(f"{format_number(rate)} {noun} a second per device")
        if view.peak_flops and (flops := model_flops(view.plan)):
            parts.append(f"MFU {flops / seconds / devices / view.peak_flops:.1%}")
    return f"Speed ({view.source}): {', '.join(parts)}."


def time_shares(view: TrialView) -> dict[str, float]:
    """The parts of a step. Computation is divided among the phases as the nodes' times are."""
    row, graph = view.row, view.plan.graph
    times = view.operators[view.source]
    prefix = "predicted_" if view.source == "predicted" else ""
    comm, idle = row[f"{prefix}exposed_comm_ms"], row[f"{prefix}idle_ms"]
    if pd.isna(comm):  # The trial is older than these columns.
        comm, idle = sum(times["comm"]) if prefix else row["comm_ms"], 0.0
    phases = dict.fromkeys(Phase, 0.0)
    for node, ms in zip(graph.nodes, times["compute"], strict=True):
        phases[node.origin.phase] += ms
    computing = max(view.step_ms - comm - idle, 0) / (sum(phases.values()) or 1)
    parts = {_PHASES.get(phase, phase.value): ms * computing for phase, ms in phases.items()}
    parts |= {"communication": comm, "pipeline bubbles": idle}
    return {name: ms / sum(parts.values()) for name, ms in parts.items() if ms > 0}


def _time(view: TrialView) -> str:
    shares = (
        f"{name} {f'{share:.0%}' if share >= 0.005 else 'under 1%'}"
        for name, share in time_shares(view).items()
    )
    return f"Time ({view.source}): {', '.join(shares) or 'none'}."


def _memory(view: TrialView) -> Iterator[str]:
    row, limit = view.row, view.run.memory_limit
    of_limit = f", of {format_bytes(limit)} allowed" if limit else ""
    if not pd.isna(row["peak_bytes"]):
        yield f"Memory (measured): {format_bytes(row['peak_bytes'])} per device{of_limit}."
        of_limit = ""
    parts = f": {memory_words(memory_parts(row))}" if memory_parts(row) else ""
    peak = format_bytes(row["predicted_peak_bytes"])
    yield f"Memory (predicted): {peak} per device{of_limit}{parts}."
