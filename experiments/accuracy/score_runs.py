"""Compares the output of `predict_runs.py` with what was measured, for each data set.

    python experiments/accuracy/score_runs.py runs.csv PREDICTIONS.csv
    python experiments/accuracy/score_runs.py runs.csv --sample SAMPLE.csv [--seed 0]

The second form writes the seeded sample of runs on which docs/gpu-accuracy.md reports.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

FITTED = ("one-h100", "megatron-sc21", "llm-foundry", "torchtitan")
"""The sources to which the presets were fitted. The others are held out."""
_SWEEPS = {"vtrain-single": 3, "bloom": 2}
_ROWS = {"llm-foundry": 30, "playbook": 16}
"""How many whole sweeps, or single runs, the sample takes of the large data sets."""


def sample(runs: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    rng, parts = np.random.default_rng(seed), []
    for name, rows in runs.groupby("dataset"):
        if name == "playbook":  # It serves for memory, where there is one stage.
            rows = rows[rows.pp == 1]
        if name in _SWEEPS:
            sweeps = rng.choice(sorted(rows.sweep.dropna().unique()), _SWEEPS[name], replace=False)
            rows = rows[rows.sweep.isin(sweeps)]
        elif name in _ROWS:
            rows = rows.iloc[rng.choice(len(rows), _ROWS[name], replace=False)]
        parts.append(rows)
    return pd.concat(parts).sort_index()


def _sweep(rows: pd.DataFrame) -> tuple[float, float]:
    """The rank correlation, and how much throughput the layout that we rank first loses."""
    measured = rows.tokens_per_s_per_gpu
    predicted = measured * rows.step_s / rows.predicted_step_s
    return measured.rank().corr(predicted.rank()), 1 - measured[predicted.idxmax()] / measured.max()


def _score(rows: pd.DataFrame) -> dict[str, float]:
    time = (rows.predicted_step_s / rows.step_s - 1).dropna()
    memory = (rows.predicted_peak_gib / rows.peak_memory_gib - 1).dropna()
    timed = rows.loc[time.index]
    sweeps = pd.DataFrame(
        [_sweep(each) for _, each in timed.groupby("sweep") if len(each) > 1],
        columns=["rank", "loss"],
        dtype=float,
    )
    percents = {
        "time, mean %": time.abs().mean(),
        "time, median %": time.abs().median(),
        "time, bias %": time.mean(),
        "memory, median %": memory.abs().median(),
        "memory, bias %": memory.mean(),
        "first loses, mean %": sweeps["loss"].mean(),
        "at most %": sweeps["loss"].max(),
    }
    counts = {"runs": len(time), "sweeps": len(sweeps), "rank": round(sweeps["rank"].mean(), 2)}
    return counts | {name: round(100 * share, 1) for name, share in percents.items()}


def scores(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each data set, and one for all held-out runs on several hosts whose times count."""
    groups = {
        f"{name} ({'fitted' if name in FITTED else 'held out'})": rows
        for name, rows in runs.groupby("dataset")
    }
    counted = ~runs.dataset.isin([*FITTED, "bloom", "playbook"]) & (runs.gpus > runs.gpus_per_host)
    groups["held out, several hosts"] = runs[counted]
    return pd.DataFrame({name: _score(rows) for name, rows in groups.items() if len(rows)}).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("predictions", type=Path, nargs="?")
    parser.add_argument("--sample", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    arguments = parser.parse_args()
    runs = pd.read_csv(arguments.runs)
    if arguments.sample:
        texts = pd.read_csv(arguments.runs, dtype=str, keep_default_na=False)
        texts.loc[sample(runs, arguments.seed).index].to_csv(arguments.sample, index=False)
    if arguments.predictions:
        print(scores(runs.merge(pd.read_csv(arguments.predictions))).to_string())


if __name__ == "__main__":
    main()
