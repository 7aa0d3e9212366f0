import json

import pytest

import shardtune
from shardtune.report.summary import limit_words, speed_ups
from shardtune.storage.runs.over_memory import nothing_fits
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked, results_frame
from tests.support.cli import invoke, refusal

pytestmark = pytest.mark.report

LLAMA = {"batch": 16, "sequence": 2048, "width": 2048, "heads": 16, "kv_heads": 4, "layers": 10}
LLAMA |= {"hidden": 5632, "vocab": 32_000}
OPTIONS = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
OPTIONS |= {"dims": LLAMA, "cluster": "h100:2x2", "memory_limit": "6GiB"}
TWO = OPTIONS | {"dims": LLAMA | {"batch": 2}, "cluster": "h100:1x2", "memory_limit": "7GiB"}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return shardtune.search("llama", out=tmp_path_factory.mktemp("run"), **TWO)


def exported(run, tmp_path, trial):
    invoke("export", run.path, "--to", "megatron", "--trial", trial, "--output", tmp_path / "m")
    return json.loads((tmp_path / "m").read_text())


def solvers_trial(run):
    return int(run.results["origin"].eq("solver").idxmax())


def test_the_summary_compares_only_with_plans_that_fit(searched):
    folder = RunFolder(searched.path)
    rows = speed_ups(folder)
    assert [row["plan"] for row in rows] == ["best predicted", "FSDP", "best recipe"]
    assert {row["status"] for row in rows} == {"predicted"}
    assert rows[1]["speed-up over FSDP"] == "1.00x"
    assert "which is 9% of its 79 GiB" in limit_words(folder)


def test_show_says_what_a_plan_gains_over_the_best_recipe(searched):
    results, trial = searched.results, solvers_trial(searched)
    recipe = results[results["status"].eq("predicted") & results["recipe"].ne("")]
    recipe = recipe.sort_values("predicted_ms").iloc[0]
    gain = abs(1 - results["predicted_ms"][trial] / recipe["predicted_ms"])
    shown = " ".join(invoke("show", searched.path, "--trial", trial).stdout.split())
    assert f"Best recipe (trial {recipe['trial']}): {recipe['recipe']}, at" in shown
    assert f"This plan takes {gain:.1%}" in shown and "Unlike that recipe, it" in shown


@pytest.mark.parametrize(("milliseconds", "best"), [(99.2, 0), (98.9, 1)])
def test_a_plan_must_gain_a_hundredth_to_be_chosen_over_a_recipe(milliseconds, best):
    rows = [{"recipe": "dp=2", "predicted_ms": 100}, {"predicted_ms": milliseconds}]
    rows = [row | {"trial": n, "status": "predicted"} for n, row in enumerate(rows)]
    assert ranked(results_frame(rows, [{}, {}]))["trial"].iloc[0] == best


def test_a_tenth_of_a_gpus_memory_stays_free_by_default(tmp_path):
    options = {"cluster": "h100:1x2", "predict_only": True, "trials": 1}
    shardtune.search("mlp", out=tmp_path, **options)
    assert limit_words(RunFolder(tmp_path)) == "71.1 GiB per device, which is 90% of its 79 GiB"


def test_a_plan_that_is_no_recipe_is_not_exported_to_megatron(searched, tmp_path):
    options = "--to", "megatron", "--trial", solvers_trial(searched), "--output", tmp_path / "m"
    message = refusal("export", searched.path, *options)
    assert "not a recipe. The best recipe is --trial" in message and "--for megatron" in message
    assert not (tmp_path / "m").exists()


def test_a_search_for_megatron_tries_only_what_it_can_export(tmp_path):
    run = shardtune.search("llama", out=tmp_path / "run", trials=3, for_="megatron", **TWO)
    assert set(run.results["origin"]) == {"recipe"} and run.results["recipe"].nunique() == 3
    for trial, recipe in enumerate(run.results["recipe"]):
        document = exported(run, tmp_path, trial)
        assert document["recipe"] == recipe and "--global-batch-size 2" in document["command_line"]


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


def test_a_mismatch_that_fits_is_not_called_too_large():
    rows = [
        {"status": "over_memory", "predicted_peak_bytes": 20},
        {"status": "mismatch", "predicted_peak_bytes": 5, "error": "output 'y' is off"},
    ]
    results = results_frame([row | {"trial": n} for n, row in enumerate(rows)], [{}, {}])
    assert "Trial 1 fits, but it gave wrong results" in nothing_fits(results, {}, 10)
