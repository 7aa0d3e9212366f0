import json
from itertools import product

import pytest

import shardtune
from tests.support.cli import invoke, refusal

pytestmark = pytest.mark.report

LLAMA = {"batch": 16, "sequence": 2048, "width": 2048, "heads": 16, "kv_heads": 4, "layers": 10}
LLAMA |= {"hidden": 5632, "vocab": 32_000}
OPTIONS = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
OPTIONS |= {"dims": LLAMA, "cluster": "h100:2x2", "memory_limit": "6GiB"}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return shardtune.search("llama", out=tmp_path_factory.mktemp("run"), trials=6, **OPTIONS)


def exported(run, tmp_path, trial):
    invoke("export", run.path, "--to", "megatron", "--trial", trial, "--output", tmp_path / "m")
    return json.loads((tmp_path / "m").read_text())


def test_the_best_recipe_is_a_baseline_that_no_plain_recipe_beats(searched, tmp_path):
    results = searched.results
    assert list(results["origin"][:4]) == ["single", "data_parallel", "recipe", "solver"]
    assert list(results["status"][:3]) == ["over_memory", "over_memory", "predicted"]
    degrees = ("tp=1", "tp=2,sp=on", "tp=4,sp=on", "pp=2", "pp=4")
    recipes = [f"{a},zero={z},micro_batch=1" for a, z in product(degrees, (1, 3))]
    others = shardtune.search("llama", out=tmp_path, recipes=recipes, trials=10, **OPTIONS).results
    fastest = others["predicted_ms"][others["status"].eq("predicted")].min()
    assert results["predicted_ms"][2] <= 1.01 * fastest


def test_show_says_what_a_plan_gains_over_the_best_recipe(searched):
    results = searched.results
    recipe = results[results["status"].eq("predicted") & results["recipe"].ne("")]
    recipe = recipe.sort_values("predicted_ms").iloc[0]
    gain = abs(1 - results["predicted_ms"][3] / recipe["predicted_ms"])
    shown = " ".join(invoke("show", searched.path, "--trial", 3).stdout.split())
    assert f"Best recipe (trial {recipe['trial']}): {recipe['recipe']}, at" in shown
    assert f"This plan takes {gain:.1%}" in shown and "Unlike that recipe, it" in shown
    assert "best recipe" in (searched.path / "report.html").read_text()


def test_a_plan_that_is_no_recipe_is_not_exported_to_megatron(searched, tmp_path):
    options = "--to", "megatron", "--trial", 3, "--output", tmp_path / "m"
    message = refusal("export", searched.path, *options)
    assert "not a recipe. The best recipe is --trial" in message and "--for megatron" in message
    assert not (tmp_path / "m").exists()


def test_a_search_for_megatron_tries_only_what_it_can_export(tmp_path):
    run = shardtune.search("llama", out=tmp_path / "run", trials=5, for_="megatron", **OPTIONS)
    assert set(run.results["origin"]) == {"recipe"} and run.results["recipe"].nunique() == 5
    for trial, recipe in enumerate(run.results["recipe"]):
        document = exported(run, tmp_path, trial)
        assert document["recipe"] == recipe and "--global-batch-size 16" in document["command_line"]


FLAGS = {
    "tp=2,pp=2,virtual=2,zero=1,sp=on,micro_batch=2": (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 1 "
        "--sequence-parallel --pipeline-model-parallel-layout 'Et*2|t*3|t*3|t*2L' "
        "--micro-batch-size 2 --global-batch-size 16 --use-distributed-optimizer "
        "--overlap-grad-reduce --overlap-param-gather --bf16 --use-flash-attn"
    ),
    "pp=2,virtual=5": "--num-layers-per-virtual-pipeline-stage 1 --micro-batch-size 1 ",
    "recompute=layers,recompute_layers=3": "full --recompute-method block --recompute-num-layers 3",
    "cp=2,zero=3": "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params",
}


def test_a_recipe_becomes_megatrons_flags(tmp_path):
    recipes = [*FLAGS, "recompute=cheap"]
    run = shardtune.search("llama", out=tmp_path / "run", recipes=recipes, trials=5, **OPTIONS)
    for trial, flags in enumerate(FLAGS.values()):
        assert flags in exported(run, tmp_path, trial)["command_line"]
    options = "--to", "megatron", "--trial", 4, "--output", tmp_path / "m"
    assert "no policy like recompute=cheap" in refusal("export", run.path, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs --train"),
        (["--train", "--schedule", "gpipe"], "cannot express the gpipe schedule"),
        (["--train", "--recipe", "pp=2,zero=3"], "only without a pipeline"),
    ],
)
def test_what_megatron_cannot_do_is_refused(tmp_path, options, message):
    usual = "--devices", 4, "--predict-only", "--for", "megatron", "--out", tmp_path
    assert message in refusal("search", "llama", *usual, *options)
