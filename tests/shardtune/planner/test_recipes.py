from collections import Counter
from itertools import islice

import pytest

import shardtune
from opgraph.errors import OptionError
from opgraph.ir.graph import Phase
from passes.compile import compile_plan
from shardtune.planner.study import Study
from shardtune.storage.runs.reader import RunFolder
from strategy.recipe import Recipe
from tests.support.cli import refusal
from tests.support.layouts import collectives

SMALL = {"batch": 8, "sequence": 8, "width": 32, "hidden": 48, "vocab": 50}


def priced(out, *recipes, devices=4, **dims):
    run = shardtune.search(
        "llama",
        devices,
        out=out,
        dims={"sequence": 512, **dims},
        train=True,
        optimizer="adamw",
        recipes=recipes,
        trials=len(recipes),
        without_passes=["fuse-collectives"],
        predict_only=True,
    )
    return run.results, RunFolder(out)


def test_a_recipe_is_read_as_people_type_it():
    recipe = Recipe.parse(" DP = 8, tp=4 sp=ON;micro-batch=2,pp=1,\n")
    assert recipe == Recipe(dp=8, tp=4, sp=True, micro_batch=2)
    assert str(recipe) == "dp=8,tp=4,sp=on,micro_batch=2"
    assert Recipe.parse(str(Recipe())) == Recipe()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'' is not NAME=VALUE"),
        ("xp=2", "'xp' is not one of dp, tp"),
        ("tp=0", "tp must be a whole number from 1 on, not '0'"),
        ("tp=2,tp=2", "tp is given twice"),
        ("zero=4", "zero must be one of 0, 1, 2, 3"),
    ],
)
def test_text_that_is_no_recipe_is_refused(text, message):
    with pytest.raises(OptionError, match=message):
        Recipe.parse(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["dp=4,tp=2"], "dp=4, tp=2, pp=1 and cp=1 take 8 devices, but there are 4"),
        (["tp=4"], "tp=4 does not divide the attention's 2 key and value heads"),
        (["micro_batch=3"], "dp=4 times micro_batch=3 does not divide the batch of 8 rows"),
        (["cp=4", "--dim", "sequence=6"], "cp=4 does not divide the 6 positions"),
        (["pp=4"], "pp=4 needs 4 layers, but the model has 2"),
        (["zero=1"], "are for training"),
        (["pp=2", "--stages", 1], "it has 2 for --stages, but the search has 1"),
    ],
)
def test_a_clash_is_named_before_devices_start(no_devices, tmp_path, options, message):
    arguments = "llama", "--devices", 4, "--out", tmp_path, "--recipe", *options
    assert message in refusal("search", *arguments)


def test_tensor_parallelism_has_the_collectives_that_megatron_has(tmp_path):
    _, folder = priced(tmp_path, "tp=2", "tp=2,sp=on", devices=2, layers=3)

    def of_one_layer(trial):
        nodes = collectives(compile_plan(folder.plan(trial)).program)
        large = [n for n in nodes if n.outputs[0].size >= 8 * 256 * 256]
        own = [n for n in large if "layers.1" in n.origin.scope]
        return Counter((n.origin.phase, n.op.name.removesuffix("Start")) for n in own)

    forward, backward = Phase.FORWARD, Phase.BACKWARD
    assert of_one_layer(0) == {(forward, "AllReduce"): 2, (backward, "AllReduce"): 2}
    assert of_one_layer(1) == {
        (forward, "AllGather"): 2,
        (forward, "ReduceScatter"): 2,
        (backward, "AllGather"): 4,  # Two of them gather the saved inputs again.
        (backward, "ReduceScatter"): 2,
    }


def test_tensor_parallelism_keeps_the_width_whole_behind_a_norm(tmp_path):
    """With as many rows as features, gathering a split width would otherwise look cheaper."""
    dims = {"batch": 4, "sequence": 2048, "width": 8192, "heads": 64, "layers": 3}
    options = {"train": True, "dtype": "bfloat16", "predict_only": True, "trials": 1}
    shardtune.search(
        "gpt", out=tmp_path, dims=dims, cluster="h100:1x8", recipes=["tp=8"], **options
    )
    nodes = collectives(compile_plan(RunFolder(tmp_path).plan(0)).program)
    assert {n.op.name for n in nodes if "layers.1" in n.origin.scope} == {"AllReduce"}


def test_each_zero_level_shards_one_more_kind_of_state(tmp_path):
    recipes = [f"zero={level},micro_batch=1" for level in range(4)]
    results, _ = priced(tmp_path, *recipes, sequence=256, vocab=256, layers=3)
    assert list(results["origin"]) == ["recipe"] * 4
    assert results["recipe"][1] == "dp=4,zero=1,micro_batch=1"
    for level, kind in enumerate(("optimizer", "gradient", "weight"), 1):
        sizes = results[f"predicted_{kind}_bytes"]
        assert sizes[level] < 0.5 * sizes[level - 1]


def test_recipes_run_and_are_checked(on_threads, tmp_path):
    recipes = [
        "tp=2,cp=2,sp=on,zero=3,recompute=cheap",
        "tp=2,pp=2,virtual=2,zero=1,micro_batch=2,recompute=layers,recompute_layers=1",
    ]
    dims = {**SMALL, "layers": 4, "tied": 1}
    run = shardtune.search(
        "llama", 4, out=tmp_path, dims=dims, train=True, recipes=recipes, trials=2
    )
    assert list(run.results["status"]) == ["ok", "ok"]
    row = run.results.iloc[1]
    assert list(row[["stages", "micro_batches", "recomputed_layers"]]) == [2, 4, 2]


def test_a_recipe_that_does_not_fit_keeps_its_predictions(tmp_path):
    options = {"predict_only": True, "memory_limit": 1000, "recipes": ["tp=2"], "trials": 1}
    row = shardtune.search("mlp", 2, out=tmp_path, **options).results.iloc[0]
    assert row["status"] == "over_memory"
    assert row["predicted_ms"] > 0
    assert row["predicted_peak_bytes"] > 1000


def test_no_more_layers_are_recomputed_than_a_stage_has(tmp_path):
    results, _ = priced(tmp_path, "pp=2,recompute=layers,recompute_layers=5", layers=4)
    assert "recompute_layers" not in results["recipe"][0]


def test_a_continued_search_tries_the_recipes_that_have_no_row(tmp_path, monkeypatch):
    """Trials that run side by side may finish in any order."""
    recipes, options = ["dp=2", "tp=2"], {"out": tmp_path, "predict_only": True}
    with monkeypatch.context() as patch:
        propose = Study._propose
        patch.setattr(Study, "_propose", lambda study: islice(propose(study), 1, None))
        shardtune.search("mlp", 2, recipes=recipes, trials=1, **options)
    run = shardtune.search("mlp", 2, recipes=recipes, trials=2, **options)
    assert ["tp=2" in recipe for recipe in run.results["recipe"]] == [True, False]
