"""Runs that an older shardtune makes work with this one. SHARDTUNE_OLD_CHECKOUT names its source.

The older code makes runs in their default folders. This code then reads each without changing it,
executes it, and continues it with the same options, which must find the same folder.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
import pytest

import shardtune
from tests.support.cli import invoke

DIMS = {"batch": 8, "width": 16, "hidden": 32, "layers": 2}
CLUSTER = str(Path(__file__).parents[2] / "examples/clusters/a100-2x4.toml")
OLD_CHECKOUT = os.environ.get("SHARDTUNE_OLD_CHECKOUT")
SEARCHES: list[dict[str, Any]] = [
    {"devices": 2, "trials": 4},
    {"devices": 2, "trials": 4, "train": True, "optimizer": "adam", "dynamic": ["batch"]},
    {"trials": 12, "train": True, "predict_only": True, "cluster": CLUSTER, "dtype": "bfloat16"},
    {"devices": 4, "trials": 4, "predict_only": True, "memory_limit": 6000, "for_": "jax"},
]
MAKE = """
import json, sys, numpy, shardtune
options, batch = json.loads(sys.argv[1]), dict(numpy.load("batch.npz"))
with shardtune.search("mlp", **options) as run:
    if not options.get("predict_only"):
        numpy.savez("expected.npz", **run.execute(batch))
    print(run.location)
"""


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.skipif(not OLD_CHECKOUT, reason="SHARDTUNE_OLD_CHECKOUT is not set")
@pytest.mark.parametrize("options", SEARCHES, ids=["inference", "training", "cluster", "bounded"])
def test_a_run_is_read_executed_and_continued(options, tmp_path, monkeypatch):
    old_code, options = Path(OLD_CHECKOUT).resolve(), options | {"dims": DIMS}
    monkeypatch.chdir(tmp_path)
    names = ("x", "labels") if options.get("train") else ("x",)
    batch: Any = {name: np.random.default_rng(len(name)).random((8, 16), "f") for name in names}
    np.savez("batch.npz", **batch)
    command = [sys.executable, "-c", MAKE, json.dumps(options)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(old_code)})
    folder = Path(printed.decode().splitlines()[-1])
    before, stored = contents(folder), pd.read_parquet(folder / "results.parquet")

    for words in ("show", "show --ir", "export --to jax --output p.json", "report --output report"):
        verb, *rest = words.split()
        invoke(verb, folder, *rest)
    with shardtune.load(folder) as run:
        pd.testing.assert_frame_equal(run.results[stored.columns], stored)
        if not options.get("predict_only"):
            for trial in stored["trial"]:
                outputs = run.execute(batch, trial)
                for name, expected in np.load("expected.npz").items():
                    np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5)
    assert contents(folder) == before, "reading changed the run"

    trials = len(stored) + 2
    run = shardtune.search("mlp", **options | {"trials": trials})
    assert Path(run.location) == folder, f"the default folder is now {run.location}"
    assert list(run.results["finished_at"][: len(stored)]) == list(stored["finished_at"])
    study = optuna.load_study(study_name="shardtune", storage=f"sqlite:///{folder}/study.db")
    assert len(study.trials) == len(run.results) == trials
