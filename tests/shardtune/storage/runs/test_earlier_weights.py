"""A stored run that trains other weights than a new search would keeps to its own, and says so."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shardtune
from shardtune.storage.runs.reader import RunFolder

STORED = Path(__file__).parents[3] / "fixtures" / "format-1-onnx"
MODEL = STORED / "model.onnx"
BATCH = dict(np.load(STORED / "batch.npz"))
LOSSES = BATCH.pop("losses")
WARNING = "this run trains 'mask', as it did"


@pytest.fixture
def folder(tmp_path, on_threads):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def test_it_trains_as_it_did(folder, caplog):
    with shardtune.load(folder, model=MODEL) as run:
        np.testing.assert_allclose(run.train([BATCH] * 3), LOSSES, rtol=1e-5)
    assert WARNING in caplog.text


def test_its_new_trials_train_the_same_weights(folder, caplog):
    options = {"inputs": BATCH, "train": True, "loss": "mse", "lr": 0.1, "out": folder}
    with shardtune.search(MODEL, 2, trials=6, **options) as run:
        assert WARNING in caplog.text
        assert list(run.results["status"]) == ["ok"] * 6
        for trial in (4, 5):
            assert set(RunFolder(folder).plan(trial).graph.gradients) == {"mask", "w"}
            caplog.clear()
            with shardtune.load(folder) as fresh:
                np.testing.assert_allclose(fresh.train([BATCH] * 3, trial), LOSSES, rtol=1e-5)
            assert WARNING in caplog.text
