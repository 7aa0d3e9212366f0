"""Fits the figures that only whole training steps show, and reports the errors.

    python experiments/accuracy/fit_runs.py CACHE runs.csv newer-runs.csv [--fit] [--only PATTERN]
        [--output OUT.csv]

Each run of the sample in `score_runs.py` is compiled once, as `predict_runs.py` describes it, and
its job is kept in the folder CACHE. Trying other figures then only prices and simulates the jobs
again. `--fit` prints the values that suit the fitted runs. CACHE holds pickles, so name only
a folder of your own, and empty it when the compiler has changed.
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import pickle
import sys
import tempfile
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from score_runs import is_fitted, read_runs, sample, scores

from experiments import predict_runs
from experiments.predict_runs import Row
from opgraph.errors import Error
from opgraph.ir.job import Job
from shardtune.models.model_kinds import open_model
from shardtune.models.workload import make_workload
from shardtune.options.cluster_file import read_cluster
from shardtune.options.listing import given_values
from shardtune.options.search import SearchOptions
from shardtune.options.settings import read_settings
from shardtune.planner.estimate import Estimate
from shardtune.planner.predict import Candidate, Predictor
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.rows import Row as TableRow
from shardtune.planner.setup import make_planner
from shardtune.planner.table import Table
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
    Figure(presets, "B200_SUSTAINED"),
    Figure(presets, "B200_ATTENTION"),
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


class Compiled(Table):
    """The compiled rows of one recipe's table, which can be priced again on other figures."""

    def __init__(self, kept: tuple, hardware: Hardware) -> None:
        self._jobs, self._layers, blocks, repeats, self.rewrites, self.cuts = kept
        plan = self._jobs["none"][0]
        cost = CostModel(
            hardware, "cpu", self.rewrites.stages * prod(plan.mesh), plan.rewrites.imbalance
        )
        space: Any = SimpleNamespace(mesh=plan.mesh, cost=cost, repeats=repeats)
        super().__init__(space, (), self.rewrites, blocks, Predictor(cost))

    def _row(self, policy: str) -> TableRow:
        candidate = Candidate(*self._jobs[policy], (), self.predictor)
        return TableRow(candidate, self.blocks, self.rewrites.stages)

    def _layers_of(self, policy: str) -> list[Hashable]:
        return self._layers[policy]


def compile_run(row: Row) -> Job | tuple:
    """The job of a short model, or what `Compiled` needs of a deep one."""
    options = predict_runs.search_options(row) | {"backend": "torch"}
    name = options.pop("model")
    hardware = hardware_of(row)
    settings = replace(read_settings(given_values(SearchOptions, options)), cluster=hardware)
    model = open_model(name, settings.dims, True, settings.lora)
    settings = settings.with_default_loss(model.loss)
    planner = make_planner(make_workload(model, settings, None), settings, hardware, 0, None)
    recipes, recipe = RecipePlanner(planner), planner.bounds.recipes[0]
    if not planner.prices_by_blocks:
        return recipes.follow(recipe).job.map_graphs(replace)
    estimate = recipes.estimate(recipes.completed(recipe))
    table, policies = estimate.table, {"none", recipe.recompute}
    candidates = {policy: table.row(policy).candidate for policy in policies}
    jobs = {
        policy: (each.plan, each.job.map_graphs(replace)) for policy, each in candidates.items()
    }
    layers = {policy: table.layers_of(policy) for policy in policies}
    return jobs, layers, table.blocks, planner.repeats, estimate.rewrites, estimate.cuts


def cache_file(row: Row, folder: Path) -> Path:
    hardware = hardware_of(row)
    identity = predict_runs.search_options(row), hardware.devices_per_host, hardware.overlaps
    return folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.pickle"


def cached_job(row: Row, folder: Path) -> Job | tuple:
    path = cache_file(row, folder)
    if path.exists():
        return pickle.loads(path.read_bytes())
    compiled = compile_run(row)
    path.with_suffix(".part").write_bytes(pickle.dumps(compiled))
    path.with_suffix(".part").replace(path)
    return compiled


def priced(job: Job | tuple, hardware: Hardware) -> tuple[float, Callable[[], int]]:
    """The seconds of a step, and what gives its peak bytes."""
    if isinstance(job, tuple):
        table = Compiled(job, hardware)
        estimate = Estimate(table, table.rewrites, table.cuts)
        return estimate.simulation.step, lambda: estimate.peak_bytes
    cost = CostModel(hardware, devices=job.devices)
    seconds = simulate(job, cost.predict(cost.node_costs(job)), hardware).step
    return seconds, lambda: max(each.peak for each in footprints(job, 0, hardware))


def slope(figure: Figure, row: Row, job: Job | tuple, seconds: float) -> float:
    """The change of the time's logarithm with that of a figure."""
    before = hardware_of(row)
    with patch.object(figure.module, figure.name, getattr(figure.module, figure.name) * _STEP):
        hardware = hardware_of(row)
        if not (figure.applies(row) if figure.applies else hardware != before):
            return 0.0
        return float(np.log(priced(job, hardware)[0] / seconds) / np.log(_STEP))


def fit(runs: pd.DataFrame, figures: Sequence[Figure]) -> None:
    """One step of Gauss and Newton's method, in which each source has the same weight."""
    missed = np.log(runs.predicted_step_s / runs.step_s).to_numpy()
    weights = 1 / runs.groupby("dataset").id.transform("size").to_numpy()
    jacobian = np.array(runs.slopes.tolist())

    def residuals(changes: np.ndarray) -> np.ndarray:
        errors = missed + jacobian @ changes
        softened = errors * np.sqrt(2 * weights / (1 + np.hypot(1, errors / _OUTLIER)))
        return np.concatenate([softened, _PRIOR * changes])

    room = np.log([each.most / getattr(each.module, each.name) for each in figures])
    found = least_squares(residuals, np.minimum(0, room), bounds=(-np.inf, room))
    for (module, name, *_), factor in zip(figures, np.exp(found.x), strict=True):
        now = getattr(module, name)
        print(f"{module.__name__}.{name} = {now * factor:.3g}  # now {now:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--fit", nargs="*", metavar="FIGURE", help="by default, all")
    parser.add_argument("--only", help="a regular expression for the ids of the runs")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sample's size")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    gc.set_threshold(predict_runs.RARE_COLLECTIONS)
    arguments.cache.mkdir(parents=True, exist_ok=True)
    is_fitting = arguments.fit is not None
    figures = [x for x in FIGURES if is_fitting and x.name in (arguments.fit or [x.name])]
    runs = sample(read_runs(arguments.runs), scale=arguments.scale)
    runs = runs[is_fitted(runs)] if is_fitting else runs
    runs = runs[runs.id.str.fullmatch(arguments.only)] if arguments.only else runs
    texts = read_runs(arguments.runs, dtype=str).fillna("").set_index("id")
    found = []
    for run in runs.itertuples():
        row = predict_runs.described(texts.loc[run.id])
        try:
            job, hardware = cached_job(row, arguments.cache), hardware_of(row)
        except (Error, ValueError) as error:
            print(f"{run.id}: {error}", file=sys.stderr)
            continue
        seconds, peak_bytes = priced(job, hardware)
        peak = np.nan if is_fitting else peak_bytes() / 2**30
        slopes = [slope(each, row, job, seconds) for each in figures]
        found.append((run.id, seconds, peak, slopes))
        measured = f"measured {run.step_s:.4g} s, {run.peak_memory_gib:.4g} GiB"
        print(f"{run.id}: {seconds:.4g} s, {peak:.4g} GiB; {measured}", flush=True)
    columns = ["id", "predicted_step_s", "predicted_peak_gib"]
    runs = runs.merge(pd.DataFrame(found, columns=[*columns, "slopes"]))
    if arguments.output:
        runs[columns].to_csv(arguments.output, index=False)
    print(scores(runs).to_string())
    if is_fitting:
        fit(runs, figures)


if __name__ == "__main__":
    main()
