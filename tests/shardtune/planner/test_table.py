"""A deep model's plans are priced by blocks. The job of the whole model is the oracle."""

from dataclasses import replace

import numpy as np
import pytest

import shardtune
from experiments.benchmarks.scale.every_recipe import compiled_whole, planner_for
from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.builtin import mlp
from shardtune.planner.recipes import RecipePlanner
from shardtune.report.trial import TrialView
from shardtune.storage.runs.reader import RunFolder
from strategy.recipe import Recipe
from tests.support.planners import LLAMA, two_kinds

SLOW_HOSTS = """
hosts = 4
devices_per_host = 1
flops = "100 GFLOP/s"
memory = "80 GB"
memory_bandwidth = "30 GB/s"
[between_hosts]
latency = "20 us"
bandwidth = "1 GB/s"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    (path := tmp_path_factory.mktemp("cluster") / "hosts.toml").write_text(SLOW_HOSTS)
    return path


def assert_priced_as_whole(workload, planner, recipe):
    by_blocks = RecipePlanner(planner).follow(Recipe.parse(recipe))
    whole = compiled_whole(workload, planner, by_blocks)
    assert len(by_blocks.plan.graph.nodes) < 0.6 * len(whole.plan.graph.nodes)
    assert planner.rating(by_blocks)[1] == pytest.approx(planner.rating(whole)[1], rel=0.02)
    peaks = [[stage.peak for stage in each.footprints] for each in (by_blocks, whole)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.02)
    assert by_blocks.collectives["Send"] == whole.collectives["Send"]


def test_a_transformer_with_a_pipeline_costs_what_the_whole_one_does():
    recipe = "tp=2,sp=on,pp=2,virtual=2,zero=1,recompute=layers,recompute_layers=3"
    assert_priced_as_whole(*planner_for("llama", cluster="h100:2x4", dims=LLAMA), recipe)


def test_the_host_keeps_its_lead_from_the_forward_pass_for_the_many_kernels_of_the_loss():
    dims = LLAMA | {"width": 512, "hidden": 16_384, "vocab": 16_000, "layers": 12}
    assert_priced_as_whole(*planner_for("llama", cluster="h100:1x2", dims=dims), "dp=2")


@pytest.mark.parametrize(
    "recipe",
    [
        "zero=3",
        "zero=1,micro_batch=128,recompute=layers,recompute_layers=5",
        "pp=2,zero=2,micro_batch=64,recompute=layers",
        "pp=4,virtual=5,micro_batch=128",
    ],
)
def test_blocks_cost_what_the_whole_model_does_on_slow_links(cluster, recipe):
    dims = {"layers": 24, "batch": 1024}
    assert_priced_as_whole(*planner_for("mlp", cluster=cluster, dims=dims, dtype="float32"), recipe)


def test_unlike_and_frozen_layers_are_priced_as_what_they_are(cluster):
    options = {"cluster": cluster, "loss": "mse", "freeze": ["layers.[0-6].*"], "dtype": "float32"}
    workload, planner = planner_for(two_kinds(32), **options)
    assert_priced_as_whole(workload, planner, "pp=2,zero=3,micro_batch=64")


def test_a_shortened_plan_is_described_for_all_layers(cluster, tmp_path):
    recipes = ["micro_batch=128,recompute=layers,recompute_layers=5", "tp=2,pp=2,micro_batch=128"]
    recipes.append("pp=4,virtual=2,micro_batch=128")
    options = {"cluster": cluster, "dims": {"layers": 24, "batch": 1024}, "recipes": recipes}
    run = shardtune.search("mlp", out=tmp_path, train=True, predict_only=True, trials=3, **options)
    folder = RunFolder(tmp_path)
    assert "5 of 24 layers recomputed" in TrialView(folder, 0).words.sentence()
    stages = TrialView(folder, 1).stages
    assert [stage["modules"] for stage in stages] == ["layers.{0-11}", "layers.{12-23}, loss"]
    assert TrialView(folder, 2).stages[1]["modules"] == "layers.{3-5,15-17}"
    rows = run.operators.query("trial == 0 and op == 'MatMul'")
    assert list(rows["phase"].value_counts()[["forward", "recompute"]]) == [48, 5]
    forward = rows["predicted_ms"][rows["phase"].eq("forward")]
    assert forward.max() < 1.1 * forward.min()


@pytest.mark.parametrize("predict_only", [True, False])
def test_a_shortened_plan_runs(on_threads, tmp_path, predict_only):
    dims = {"layers": 8, "batch": 4, "width": 8, "hidden": 65_536}
    options = {"dims": dims, "predict_only": predict_only, "recipes": ["tp=2,pp=2"], "trials": 1}
    x = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")
    with shardtune.search("mlp", 4, out=tmp_path, **options) as run:
        found = run.execute({"x": x})["y"]
    expected = evaluate(replace(mlp(**dims), sizes={"batch": 4}), {"x": x}).outputs["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert bool(RunFolder(tmp_path).priced_plan(0).repeats) == predict_only


def test_a_pin_on_one_layer_of_a_deep_model_holds_in_that_layer(on_threads, tmp_path):
    dims, pins = (
        {"layers": 12, "batch": 8, "width": 8, "hidden": 8},
        {"*.5.up.*Mul": "((1,2),(2,1))"},
    )
    run = shardtune.search("mlp", 2, out=tmp_path, dims=dims, pins=pins, train=True, trials=2)
    assert set(run.results["status"]) == {"ok"}
    pinned = run.operators.query("node == 'layers.5.up.MatMul'")
    assert set(pinned["strategy"]) == {"((1,2),(2,1))"}
