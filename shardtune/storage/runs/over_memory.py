"""Says where a plan's memory goes and, when no plan fits, what would help."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from opgraph.serialize import Json
from shardtune.common.quantities import format_bytes
from shardtune.storage.runs.results import MEMORY_COLUMNS
from strategy.cost.memory import Use

_BASELINES = ("single", "data_parallel")
_STATE = (Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER)
_NOTABLE = 0.2
"""The share of the peak from which a use of memory gets advice."""

USE_WORDS = {use: use.value for use in Use} | {Use.OPTIMIZER: "optimizer state"}


def memory_parts(row: pd.Series) -> dict[Use, int]:
    """The parts of a trial's predicted peak. Empty for a trial that is older than the columns."""
    sizes = {use: row[column] for use, column in MEMORY_COLUMNS.items()}
    return {use: int(size) for use, size in sizes.items() if not pd.isna(size) and size}


def memory_words(parts: dict[Use, int]) -> str:
    return ", ".join(f"{USE_WORDS[use]} {format_bytes(size)}" for use, size in parts.items())


def nothing_fits(results: pd.DataFrame, settings: Json, limit: int | None) -> str:
    """The message for a run in which the only plans are over the limit."""
    heavy = results[results["status"].eq("over_memory")]
    peaks = heavy["peak_bytes"].fillna(heavy["predicted_peak_bytes"])
    least, row = int(peaks.min()), heavy.iloc[peaks.argmin()]
    how = "predicted" if pd.isna(row["peak_bytes"]) else "measured"
    broken = results[results["status"].isin(("mismatch", "failed"))]
    fitting = broken[broken["predicted_peak_bytes"].le(limit or 0).fillna(False)]
    if not fitting.empty:
        first = fitting.iloc[0]
        outcome = "gave wrong results" if first["status"] == "mismatch" else "failed"
        return (
            f"no plan both fits the memory limit and works. Trial {first['trial']} fits, but it "
            f"{outcome}: {str(first['error']).rstrip('.')}. Raise --trials, to try other plans."
        )
    if results["origin"].isin(_BASELINES).all() and settings["devices"] > 1:
        return (
            "only the baselines were tried, and they are over the memory limit: they take "
            f"{format_bytes(least)} per device or more, as {how}. Raise --trials, or --timeout."
        )
    lines = [
        f"no plan fits the memory limit. The least found is {format_bytes(least)} "
        f"({least} bytes) per device, as {how}, in trial {row['trial']}."
    ]
    if parts := memory_parts(row):
        lines.append(f"At its predicted peak: {memory_words(parts)}.")
    advice = [*_for_state(parts, settings, limit), *_for_activations(parts, settings, row)]
    if settings["pins"]:
        advice.append("Use fewer pins.")
    advice.append("Raise --memory-limit, or use more devices.")
    return "\n".join([*lines, "What would help:", *(f"  - {each}" for each in advice)])


def _for_state(parts: dict[Use, int], settings: Json, limit: int | None) -> Iterator[str]:
    state, training = sum(parts.get(use, 0) for use in _STATE), settings["training"]
    if state <= _NOTABLE * sum(parts.values()):
        return
    if training and "shard-optimizer" in settings["without_passes"]:
        yield "Leave out --without-pass shard-optimizer, so that the state can be sharded."
    elif limit and state > limit:
        what = "Weights and their state" if training else "The weights"
        yield f"{what} alone are over the limit, as this plan shards them. Use more devices."
    if parts.get(Use.OPTIMIZER, 0) > _NOTABLE * sum(parts.values()):
        yield "--freeze weights, or choose an --optimizer with less state."
    if not training and settings["dtype"] == "float32":
        yield "--dtype bfloat16 halves the weights."


def _for_activations(parts: dict[Use, int], settings: Json, row: pd.Series) -> Iterator[str]:
    size = parts.get(Use.ACTIVATIONS, 0) + parts.get(Use.TEMPORARIES, 0)
    if size <= _NOTABLE * sum(parts.values()):
        return
    if settings["target"]:
        yield f"Leave out --for {settings['target']}, which narrows the search."
    if settings["micro_batches"]:
        yield f"Raise --micro-batches from {row['micro_batches']}, or leave it to the search."
    if settings["training"] and settings["recompute"] not in (None, "layers"):
        yield f"--recompute layers keeps less than --recompute {settings['recompute']}."
    if "fuse-attention" in settings["without_passes"]:
        yield "Leave out --without-pass fuse-attention, so that scores are not stored."
    if settings["schedule"] == "gpipe" and row["stages"] > 1:
        yield "--schedule 1f1b keeps fewer micro-batches than gpipe."
    if settings["training"] and settings["dtype"] == "float32":
        yield "--dtype bfloat16 halves the activations."
    yield "Make the inputs smaller."
