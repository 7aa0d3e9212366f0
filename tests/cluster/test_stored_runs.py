"""Runs that an earlier shardtune wrote still open and execute. Never regenerate them: a new
format gets new fixtures beside these. tests/fixtures/README.md says how they were made."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardtune
from tests.support.plans import assert_close

TESTS = Path(__file__).parents[1]
MODEL = TESTS / "cases/traps/siblings-unequal-widths"


@pytest.fixture
def stored(tmp_path, on_threads):
    return lambda name: shutil.copytree(TESTS / "fixtures/format-1" / name, tmp_path / name)


def test_an_inference_run(stored):
    folder = stored("inference")
    inputs, expected = (dict(np.load(f"{MODEL}.{kind}.npz")) for kind in ("inputs", "expected"))
    with shardtune.load(folder, model=f"{MODEL}.onnx") as run:
        pd.testing.assert_series_equal(
            run.results["step_ms"], pd.read_parquet(folder / "results.parquet")["step_ms"]
        )
        assert list(run.results["status"]) == ["ok"] * 4
        for trial in (None, *run.results["trial"]):
            assert_close(run.execute(inputs, trial), expected)


def test_a_training_run(stored):
    with np.load(TESTS / "fixtures/format-1/training.npz") as file:
        batch, losses = {name: file[name] for name in ("x", "labels")}, file["losses"]
    with shardtune.load(stored("training")) as run:
        assert list(run.results["status"]) == ["ok"] * 4
        for trial in (None, *run.results["trial"]):
            np.testing.assert_allclose(run.train([batch] * 3, trial), losses, rtol=1e-4)


def test_a_search_continues(stored):
    folder, dims = stored("training"), {"batch": 8, "width": 16, "hidden": 32}
    before = shardtune.load(folder).results
    run = shardtune.search("mlp", 2, dims=dims, train=True, optimizer="adam", trials=5, out=folder)
    assert list(run.results["status"]) == ["ok"] * 5
    assert list(run.results["finished_at"][:4]) == list(before["finished_at"])
