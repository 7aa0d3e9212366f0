"""Fits the presets' figures that only whole training steps show, and reports the errors.

    python experiments/fit_runs.py runs.csv CACHE [--fit] [--only DATASET] [--output OUT.csv]

Each run of a seeded sample is compiled once, as `predict_runs.py` describes it, and its job is kept
in the folder CACHE. Trying other figures then only prices and simulates the jobs again. `--fit`
prints by what factor each figure should change to suit the sources in FITTED.
"""

from __future__ import annotations

import argparse
import inspect
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import predict_runs
from predict_runs import Row
from scipy.optimize import least_squares
from score_runs import FITTED, sample, scores

import shardtune
from opgraph.ir.job import Job
from shardtune.options.cluster_file import read_cluster
from shardtune.options.settings import read_settings
from shardtune.planning.recipes import RecipePlanner
from shardtune.planning.setup import make_planner
from shardtune.workload.model_kinds import open_model
from shardtune.workload.workload import make_workload
from strategy.cost.hardware import Hardware
from strategy.cost.memory import footprints
from strategy.cost.model import CostModel
from strategy.cost.simulate import simulate

_STEP = 1.1
"""The factor by which a figure is changed, to see how each prediction depends on it."""
_PRIOR = 0.05
"""How strongly the fit holds each figure to its present value."""


def hardware_of(row: Row) -> Hardware:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cluster.toml")).write_text(predict_runs.cluster_of(row))
        return read_cluster(path)


def compile_run(row: Row) -> Job:
    parameters = inspect.signature(shardtune.search).parameters.values()
    options = {each.name: each.default for each in parameters} | predict_runs.search_options(row)
    hardware = hardware_of(row)
    settings = replace(read_settings(options | {"backend": "torch"}), cluster=hardware)
    model = open_model(options["model"], settings.dims, True)
    settings = settings.with_default_loss(model.loss)
    planner = make_planner(make_workload(model, settings, None), settings, hardware, 0, None)
    return RecipePlanner(planner).follow(planner.bounds.recipes[0]).job


def cached_job(row: Row, path: Path) -> Job:
    if not path.exists():
        path.write_bytes(pickle.dumps(compile_run(row)))
    return pickle.loads(path.read_bytes())


def step_seconds(job: Job, hardware: Hardware) -> float:
    cost = CostModel(hardware, devices=job.devices)
    return simulate(job, cost.predict(cost.node_costs(job)), hardware).step


def _is(hardware: Hardware, name: str) -> bool:
    return bool(hardware.gpu and hardware.gpu.name.startswith(name))


def _scaled(part: str, *names: str) -> Callable[[Hardware], Hardware]:
    """Multiplies figures of a part of the hardware, or of itself, by `_STEP`."""

    def scale(hardware: Hardware) -> Hardware:
        owner = getattr(hardware, part) if part else hardware
        changed = replace(owner, **{name: getattr(owner, name) * _STEP for name in names})
        return replace(hardware, **{part: changed}) if part else changed

    return scale


_flops, _attention = _scaled("", "flops"), _scaled("gpu", "attention_flops")
_launch_cost = _scaled("software", "launch_cost")
FIGURES: dict[str, Callable[[Hardware], Hardware | None]] = {
    "SUSTAINED": lambda h: _attention(_flops(h)) if _is(h, "h100") else None,
    "A100 flops": lambda h: _flops(h) if _is(h, "a100") else None,
    "A100 attention_flops": lambda h: _attention(h) if _is(h, "a100") else None,
    "launch_cost": lambda h: None if h.software.fused_kernels else _launch_cost(h),
    "contention": lambda h: _scaled("within_host", "contention")(
        _scaled("between_hosts", "contention")(h)
    ),
    "share of a port": lambda h: _scaled("between_hosts", "bandwidth")(h) if h.hosts > 1 else None,
}
"""Each gives the hardware with one figure changed, or None if that figure does not apply."""


def slopes(job: Job, hardware: Hardware, seconds: float) -> list[float]:
    """The change of the time's logarithm with that of each figure."""
    changed = (change(hardware) for change in FIGURES.values())
    return [
        np.log(step_seconds(job, each) / seconds) / np.log(_STEP) if each else 0 for each in changed
    ]


def fit(runs: pd.DataFrame) -> None:
    """One step of Gauss and Newton's method, in which each data set has the same weight."""
    missed = np.log(runs.predicted_step_s / runs.step_s).to_numpy()
    weights = (runs.groupby("dataset").id.transform("size") ** -0.5).to_numpy()
    jacobian = np.array(runs.slopes.tolist())
    found = least_squares(
        lambda x: np.concatenate([weights * (missed + jacobian @ x), _PRIOR * x]),
        np.zeros(len(FIGURES)),
    )
    for name, factor in zip(FIGURES, np.exp(found.x), strict=True):
        print(f"{name}: times {factor:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--only", help="a regular expression for the ids of the runs")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    runs = sample(pd.read_csv(arguments.runs))
    runs = runs[runs.dataset.isin(FITTED)] if arguments.fit else runs
    runs = runs[runs.id.str.fullmatch(arguments.only)] if arguments.only else runs
    texts = pd.read_csv(arguments.runs, dtype=str, keep_default_na=False).set_index("id")
    found = []
    for name in runs.id:
        row = predict_runs.described(texts.loc[name])
        job, hardware = cached_job(row, arguments.cache / f"{name}.pickle"), hardware_of(row)
        seconds = step_seconds(job, hardware)
        peak = max(each.peak for each in footprints(job, 0, hardware)) / 2**30
        found.append((name, seconds, peak, arguments.fit and slopes(job, hardware, seconds)))
    columns = ["id", "predicted_step_s", "predicted_peak_gib"]
    runs = runs.merge(pd.DataFrame(found, columns=[*columns, "slopes"]))
    if arguments.output:
        runs[columns].to_csv(arguments.output, index=False)
    print(scores(runs).to_string())
    if arguments.fit:
        fit(runs)


if __name__ == "__main__":
    main()
