"""Fits the figures that only whole training steps show, and reports the errors.

    python experiments/accuracy/fit_runs.py runs.csv CACHE [--fit] [--only PATTERN]
        [--output OUT.csv]

Each run of the sample in `score_runs.py` is compiled once, as `predict_runs.py` describes it, and
its job is kept in the folder CACHE. Trying other figures then only prices and simulates the jobs
again. `--fit` prints the values that suit the sources in FITTED. CACHE holds pickles, so name only
a folder of your own, and empty it when the compiler has changed.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from score_runs import FITTED, sample, scores

from experiments import predict_runs
from experiments.predict_runs import Row
from opgraph.ir.job import Job
from shardtune.models.model_kinds import open_model
from shardtune.models.workload import make_workload
from shardtune.options.cluster_file import read_cluster
from shardtune.options.listing import given_values
from shardtune.options.search import SearchOptions
from shardtune.options.settings import read_settings
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.setup import make_planner
from strategy.cost import gpu_job, gpu_kernels, presets
from strategy.cost.hardware import Hardware
from strategy.cost.memory import footprints
from strategy.cost.model import CostModel
from strategy.cost.simulate import simulate

_STEP = 1.1
"""The factor by which a figure is changed, to see how each prediction depends on it."""
_PRIOR = 0.02
"""How strongly the fit holds each figure to its present value."""
_OUTLIER = 0.03
"""Beyond this relative error, a run's pull on the fit grows no further."""


class Figure(NamedTuple):
    module: ModuleType
    name: str
    applies: Callable[[Row], bool] | None = None
    """To which runs. By default, to those whose hardware changes with it."""
    most: float = np.inf


FIGURES = (
    Figure(presets, "SUSTAINED"),
    Figure(presets, "A100_FLOPS"),
    Figure(presets, "LAUNCH_COST"),
    # Unbounded, contention would also stand in for the copies that FSDP makes around a collective.
    Figure(presets, "CONTENTION", lambda row: predict_runs.number(row, "zero") > 0, most=0.5),
    Figure(presets, "BUSY_NETWORK", lambda row: hardware_of(row).hosts > 1),
    Figure(gpu_kernels, "SCORE_PASSES", predict_runs.stores_scores),
    Figure(gpu_job, "TENSOR_OVERLAP", lambda row: hardware_of(row).software.tensor_overlap),
    Figure(predict_runs, "FIRST_FLASH"),
    Figure(predict_runs, "POWER_EXPONENT"),
)


def hardware_of(row: Row) -> Hardware:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cluster.toml")).write_text(predict_runs.cluster_of(row))
        return read_cluster(path)


def compile_run(row: Row) -> Job:
    options = predict_runs.search_options(row) | {"backend": "torch"}
    name = options.pop("model")
    hardware = hardware_of(row)
    settings = replace(read_settings(given_values(SearchOptions, options)), cluster=hardware)
    model = open_model(name, settings.dims, True)
    settings = settings.with_default_loss(model.loss)
    planner = make_planner(make_workload(model, settings, None), settings, hardware, 0, None)
    return RecipePlanner(planner).follow(planner.bounds.recipes[0]).job


def cache_file(row: Row, folder: Path) -> Path:
    hardware = hardware_of(row)
    identity = predict_runs.search_options(row), hardware.devices_per_host, hardware.overlaps
    return folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.pickle"


def cached_job(row: Row, folder: Path) -> Job:
    if not (path := cache_file(row, folder)).exists():
        without_indexes = compile_run(row).map_graphs(replace)
        path.with_suffix(".part").write_bytes(pickle.dumps(without_indexes))
        path.with_suffix(".part").replace(path)
    return pickle.loads(path.read_bytes())


def step_seconds(job: Job, hardware: Hardware) -> float:
    cost = CostModel(hardware, devices=job.devices)
    return simulate(job, cost.predict(cost.node_costs(job)), hardware).step


def slope(figure: Figure, row: Row, job: Job, seconds: float) -> float:
    """The change of the time's logarithm with that of a figure."""
    before = hardware_of(row)
    with patch.object(figure.module, figure.name, getattr(figure.module, figure.name) * _STEP):
        hardware = hardware_of(row)
        if not (figure.applies(row) if figure.applies else hardware != before):
            return 0.0
        return float(np.log(step_seconds(job, hardware) / seconds) / np.log(_STEP))


def fit(runs: pd.DataFrame) -> None:
    """One step of Gauss and Newton's method, in which each source has the same weight."""
    missed = np.log(runs.predicted_step_s / runs.step_s).to_numpy()
    weights = 1 / runs.groupby("dataset").id.transform("size").to_numpy()
    jacobian = np.array(runs.slopes.tolist())

    def residuals(changes: np.ndarray) -> np.ndarray:
        errors = missed + jacobian @ changes
        softened = errors * np.sqrt(2 * weights / (1 + np.hypot(1, errors / _OUTLIER)))
        return np.concatenate([softened, _PRIOR * changes])

    room = np.log([each.most / getattr(each.module, each.name) for each in FIGURES])
    found = least_squares(residuals, np.minimum(0, room), bounds=(-np.inf, room))
    for (module, name, *_), factor in zip(FIGURES, np.exp(found.x), strict=True):
        now = getattr(module, name)
        print(f"{module.__name__}.{name} = {now * factor:.3g}  # now {now:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--only", help="a regular expression for the ids of the runs")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    gc.set_threshold(predict_runs.RARE_COLLECTIONS)
    arguments.cache.mkdir(parents=True, exist_ok=True)
    runs = sample(pd.read_csv(arguments.runs))
    runs = runs[runs.dataset.isin(FITTED)] if arguments.fit else runs
    runs = runs[runs.id.str.fullmatch(arguments.only)] if arguments.only else runs
    texts = pd.read_csv(arguments.runs, dtype=str, keep_default_na=False).set_index("id")
    found = []
    for name, measured_peak in zip(runs.id, runs.peak_memory_gib, strict=True):
        row = predict_runs.described(texts.loc[name])
        job, hardware = cached_job(row, arguments.cache), hardware_of(row)
        seconds, peak = step_seconds(job, hardware), np.nan
        if not (arguments.fit or np.isnan(measured_peak)):
            peak = max(each.peak for each in footprints(job, 0, hardware)) / 2**30
        slopes = [slope(each, row, job, seconds) for each in FIGURES if arguments.fit]
        found.append((name, seconds, peak, slopes))
    columns = ["id", "predicted_step_s", "predicted_peak_gib"]
    runs = runs.merge(pd.DataFrame(found, columns=[*columns, "slopes"]))
    if arguments.output:
        runs[columns].to_csv(arguments.output, index=False)
    print(scores(runs).to_string())
    if arguments.fit:
        fit(runs)


if __name__ == "__main__":
    main()
