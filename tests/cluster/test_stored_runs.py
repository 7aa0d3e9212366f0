"""Runs that an earlier shardtune wrote still open and execute. Never regenerate them: a new
format gets new fixtures beside these. tests/fixtures/README.md says how they were made."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardtune
from tests.support.cli import invoke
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
    folder = stored("training")
    assert list(shardtune.load(folder).results["status"]) == ["ok"] * 4
    for trial in (None, *range(4)):
        with shardtune.load(folder) as run:
            np.testing.assert_allclose(run.train([batch] * 3, trial), losses, rtol=1e-4)


def test_a_search_continues(stored):
    folder, dims = stored("training"), {"batch": 8, "width": 16, "hidden": 32}
    before = shardtune.load(folder).results
    run = shardtune.search("mlp", 2, dims=dims, train=True, optimizer="adam", trials=5, out=folder)
    assert list(run.results["status"]) == ["ok"] * 5
    assert list(run.results["finished_at"][:4]) == list(before["finished_at"])


@pytest.fixture(params=["format-2", "format-3"])
def of_a_release(request):
    """These releases' fixtures have the same names."""
    return TESTS / "fixtures" / request.param


@pytest.fixture
def in_a_copy(of_a_release, tmp_path, on_threads, monkeypatch):
    monkeypatch.chdir(shutil.copytree(of_a_release, tmp_path / "copy"))


def batches_in(file, *names):
    arrays = np.load(file)
    columns = zip(*(arrays[name] for name in names), strict=True)
    return [dict(zip(names, each, strict=True)) for each in columns], arrays


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [
        ("pipeline", 2, {"devices": 2, "optimizer": "adam", "stages": 2, "micro_batches": 2}),
        (
            "folded",
            8,
            {"devices": 4, "optimizer": "momentum", "recipes": ["tp=2,pp=2"], "predict_only": True},
        ),
    ],
)
def test_a_run_shows_trains_and_continues(name, layers, options):
    batches, losses = batches_in("mlp.npz", "x", "labels")
    assert "layers." in invoke("show", name).stdout
    before = shardtune.load(name).results
    dims = {"batch": 8, "width": 8, "hidden": 16, "layers": layers}
    after = shardtune.search("mlp", dims=dims, train=True, trials=3, out=name, **options).results
    assert list(after["finished_at"][:2]) == list(before["finished_at"])
    assert len(after) == 3
    for trial in (0, 2):
        with shardtune.load(name) as run:
            np.testing.assert_allclose(run.train(batches, trial), losses[name], rtol=1e-4)


@pytest.mark.usefixtures("in_a_copy")
def test_a_pytorch_run_shows_trains_and_continues():
    batches, losses = batches_in("pytorch.npz", "ids", "labels")
    assert "hidden" in invoke("show", "pytorch").stdout
    options = {"inputs": batches[0], "train": True, "optimizer": "adamw", "out": "pytorch"}
    with shardtune.search("model.py:build", 2, trials=4, **options) as run:
        assert list(run.results["status"]) == ["ok"] * 4
        np.testing.assert_allclose(run.train(batches, 2), losses["train"], rtol=1e-4)


@pytest.mark.usefixtures("in_a_copy")
def test_a_checkpoint_continues_on_our_devices():
    batches, losses = batches_in("pytorch.npz", "ids", "labels")
    for steps in (4, 6):  # the second call reads what the first has saved, in today's format
        with shardtune.load("pytorch") as run:
            found = run.train(batches[:steps], 2, checkpoint="checkpoint-train")
        np.testing.assert_allclose(found, losses["train"][:steps], rtol=1e-4)


def continue_in_pytorch(folder, checkpoint):
    import torch

    model = runpy.run_path(folder / "model.py")["build"]()
    sharded = shardtune.parallelize(model, folder / "pytorch", 1)
    optimizer, losses = torch.optim.AdamW(sharded.parameters(), lr=0.5), []
    extra = sharded.load(folder / checkpoint, optimizer)
    for batch in batches_in(folder / "pytorch.npz", "ids", "labels")[0][3:]:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        losses.append(sharded.train_step(**tensors).item())
        optimizer.step()
        optimizer.zero_grad()
    return extra, losses


def test_a_checkpoint_continues_in_pytorch(ranks, of_a_release):
    folder = of_a_release
    for extra, losses in ranks.run(2, continue_in_pytorch, folder, "checkpoint-parallelize"):
        assert extra == {"step": 3}
        expected = np.load(folder / "pytorch.npz")["parallelize"][3:]
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
