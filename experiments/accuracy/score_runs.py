"""Compares the output of `predict_runs.py` with what was measured, for each data set.

    python experiments/accuracy/score_runs.py runs.csv newer-runs.csv --predictions PREDICTIONS.csv
    python experiments/accuracy/score_runs.py runs.csv newer-runs.csv --sample SAMPLE.csv

The second form writes the seeded sample of runs on which docs/reference/accuracy.md reports.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

FITTED = ("one-h100", "megatron-sc21", "llm-foundry", "torchtitan")
"""The sources to which the presets were fitted."""
_FITTED_ON_B200 = (2, 8)
"""Of SimuMax's dense runs, those with these degrees of tensor parallelism were fitted too."""
_ROWS = {"vtrain-multi": 20, "simumax-b200": 16, "dgx-cloud": 5, "dgx-cloud-finetune": 4}
_OTHER_ROWS = 2
"""How many dense runs, and how many with experts, the sample takes of a data set."""


def read_runs(paths: Sequence[Path], dtype: type | None = None) -> pd.DataFrame:
    """The runs in 16 bits or more. fp8 is not modelled."""
    runs = pd.concat([pd.read_csv(path, dtype=dtype) for path in paths], ignore_index=True)
    runs = runs if "experts" in runs else runs.assign(experts=np.nan)
    return runs[runs.precision != "fp8"]


def is_fitted(runs: pd.DataFrame) -> pd.Series:
    on_b200 = runs.dataset.eq("simumax-b200") & runs.tp.isin(_FITTED_ON_B200) & runs.experts.isna()
    return runs.dataset.isin(FITTED) | on_b200


def sample(runs: pd.DataFrame, seed: int = 0, scale: int = 1) -> pd.DataFrame:
    """`scale` multiplies the number of runs from each data set."""
    parts = []
    for (name, is_dense), rows in runs.groupby(["dataset", runs.experts.isna()]):
        if name == "playbook":  # It serves for memory, where there is one stage.
            rows = rows[rows.pp == 1]
        count = scale * (_ROWS.get(str(name), _OTHER_ROWS) if is_dense else _OTHER_ROWS)
        parts.append(rows.iloc[np.random.default_rng(seed).permutation(len(rows))[:count]])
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
        [_sweep(each) for _, each in timed.groupby("sweep") if len(each) > 2],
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
    """A row for each data set, and rows for all the held-out runs whose measurements count."""
    fitted, dense = is_fitted(runs), runs.experts.isna()
    kinds = np.where(fitted, "fitted", np.where(dense, "held out", "held out, experts"))
    groups = {f"{name} ({kind})": rows for (name, kind), rows in runs.groupby(["dataset", kinds])}
    counted = ~fitted & ~runs.dataset.isin(["bloom", "playbook"])
    groups["held out, dense"] = runs[counted & dense]
    groups["held out, dense, several hosts"] = runs[
        counted & dense & (runs.gpus > runs.gpus_per_host)
    ]
    groups["held out, experts"] = runs[counted & ~dense]
    is_allocated = runs.memory_kind.astype(str).str.startswith("allocated")
    groups["held out, dense, allocated memory"] = runs[counted & dense & is_allocated]
    return pd.DataFrame({name: _score(rows) for name, rows in groups.items() if len(rows)}).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--predictions", type=Path)
    parser.add_argument("--sample", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sample's size")
    arguments = parser.parse_args()
    runs = read_runs(arguments.runs)
    if arguments.sample:
        chosen = sample(runs, arguments.seed, arguments.scale).index
        read_runs(arguments.runs, str).loc[chosen].to_csv(arguments.sample, index=False)
    if arguments.predictions:
        print(scores(runs.merge(pd.read_csv(arguments.predictions))).to_string())


if __name__ == "__main__":
    main()
