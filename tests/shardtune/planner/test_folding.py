"""A deep model's plans are priced on a few of its layers. The whole model's job is the oracle."""

from dataclasses import replace

import numpy as np
import pytest

import shardtune
from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.builtin import mlp
from opgraph.structure.folding import Stack
from shardtune.options.cluster_file import read_cluster
from shardtune.planner.predict import Predictor
from shardtune.report.trial import TrialView
from shardtune.storage.runs.reader import RunFolder
from strategy.cost.model import CostModel

CLUSTER = """
hosts = 4
devices_per_host = 1
flops = "100 GFLOP/s"
memory = "80 GB"
memory_bandwidth = "30 GB/s"
[between_hosts]
latency = "20 us"
bandwidth = "1 GB/s"
"""
RECIPES = [
    "zero=3",
    "zero=1,micro_batch=128,recompute=layers,recompute_layers=5",
    "tp=2,pp=2,micro_batch=128",
    "pp=2,zero=2,micro_batch=64,recompute=layers",
    "pp=4,virtual=2,micro_batch=128",
    "pp=4,virtual=5,micro_batch=128",
    "pp=2,virtual=6,zero=1,micro_batch=64,recompute=layers,recompute_layers=4",
]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    (folder / "cluster.toml").write_text(CLUSTER)
    run = shardtune.search(
        "mlp",
        out=folder / "run",
        cluster=folder / "cluster.toml",
        dims={"layers": 24, "batch": 1024},
        train=True,
        optimizer="adam",
        predict_only=True,
        recipes=RECIPES,
        trials=len(RECIPES),
    )
    return run, RunFolder(run.path), read_cluster(folder / "cluster.toml")


@pytest.mark.parametrize("trial", range(len(RECIPES)))
def test_a_folded_plan_costs_what_the_whole_one_does(deep, trial):
    run, folder, hardware = deep
    assert len(folder.priced_plan(trial).graph.nodes) < len(folder.plan(trial).graph.nodes) / 2
    predictor = Predictor(CostModel(hardware, devices=4))
    whole, row = predictor.assess(folder.plan(trial)), run.results.iloc[trial]
    assert len(whole.plan.graph.gradients) == 48
    assert row["predicted_ms"] == pytest.approx(predictor.rating(whole)[1] * 1e3, rel=0.02)
    assert row["predicted_peak_bytes"] == pytest.approx(whole.peak_bytes, rel=0.02)


def test_a_folded_plan_is_described_for_all_layers(deep):
    run, folder, _ = deep
    assert "5 of 24 layers recomputed" in TrialView(folder, 1).words.sentence()
    stages = TrialView(folder, 2).stages
    assert [stage["modules"] for stage in stages] == ["layers.{0-11}", "layers.{12-23}, loss"]
    assert TrialView(folder, 4).stages[1]["modules"] == "layers.{3-5,15-17}"
    rows = run.operators.query("trial == 0 and phase == 'forward' and op == 'MatMul'")
    assert len(rows) == 48
    assert rows["predicted_ms"].max() < 1.1 * rows["predicted_ms"].min()


def test_a_folded_plan_runs(on_threads, tmp_path):
    dims = {"layers": 8, "batch": 4, "width": 8, "hidden": 8}
    options = {"dims": dims, "predict_only": True, "recipes": ["tp=2,pp=2"], "trials": 1}
    x = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")
    with shardtune.search("mlp", 4, out=tmp_path, **options) as run:
        found = run.execute({"x": x})["y"]
    expected = evaluate(replace(mlp(**dims), sizes={"batch": 4}), {"x": x}).outputs["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def chain(widths, skip_from=None):
    b = Builder()
    values = [b.input("x", (4, widths[0]))]
    for number, width in enumerate(widths):
        with b.scope(f"layers.{number}"):
            x = values[-1]
            values.append(x @ b.weight(f"layers.{number}.weight", (x.shape[1], width)))
    return b.finish({"y": values[-1] if skip_from is None else values[-1] + values[skip_from + 1]})


def test_only_identical_layers_that_nothing_else_reads_are_folded():
    assert Stack(chain([8] * 10)).run == range(1, 10)
    assert Stack(chain([8] * 9 + [4])).run == range(1, 9)
    assert not Stack(chain([8, 4] * 5)).can_fold
    assert not Stack(chain([8] * 10, skip_from=4)).can_fold
