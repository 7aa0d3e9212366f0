"""What `show` and the report say first about a plan: what it is, and where time and memory go."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from shardtune.common.quantities import format_bytes, format_number
from shardtune.report.against_recipe import against_recipe
from shardtune.report.time_parts import time_parts
from shardtune.report.trial import TrialView
from shardtune.storage.runs.over_memory import memory_parts, memory_words
from strategy.cost.rates import items_per_step, model_flops, peak_flops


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
        peak, flops = peak_flops(view.run.identity["cluster"]), model_flops(view.plan)
        if peak and flops:
            parts.append(f"MFU {flops / seconds / devices / peak:.1%}")
    return f"Speed ({view.source}): {', '.join(parts)}."


def time_shares(view: TrialView) -> dict[str, float]:
    parts = time_parts(view, view.source)
    shares = {name: ms / sum(parts.values()) for name, ms in parts.items() if ms > 0}
    return {name.removeprefix("exposed "): share for name, share in shares.items()}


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
    tensors = view.outline["memory"].get("temporaries") if view.outline else None
    if tensors:
        named = [f"{name} ({kind}, {format_bytes(size)})" for name, kind, size in tensors]
        yield f"The largest temporaries: {'; '.join(named)}."
