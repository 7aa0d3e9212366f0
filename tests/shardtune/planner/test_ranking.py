"""The planner as a pure function. Pricing every recipe is the oracle."""

import random
from dataclasses import replace
from math import inf

import pytest

from experiments.benchmarks.scale.every_recipe import (
    best_plan,
    brute_force,
    every_sharding,
    planner_for,
)
from shardtune.planner.ranking import leading_recipes
from shardtune.planner.recipe_search import RecipeSearch
from shardtune.planner.recipes import RecipePlanner
from tests.support.planners import LLAMA, two_kinds

HOSTS = 'device = "a100-40gb"\nhosts = {}\ndevices_per_host = {}\nport = "{} Gb/s"\n'


def hosts(tmp_path, *figures):
    (path := tmp_path / "hosts.toml").write_text(HOSTS.format(*figures))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_no_recipe_beats_the_planner(seed, tmp_path):
    rng = random.Random(seed)
    dims = {"layers": rng.choice([7, 10]), "batch": 4, "width": 4096, "hidden": 8192}
    options = {"cluster": hosts(tmp_path, 2, 1, rng.choice([10, 200, 3000])), "dims": dims}
    state = dims["layers"] * 2 * 4096 * 8192 * 18
    _, planner = planner_for("mlp", memory_limit=int(state * rng.uniform(0.65, 1.2)), **options)
    excess, seconds = planner.rating(best_plan(planner))
    assert not excess and seconds <= 1.005 * brute_force(planner)[0]


def test_no_recipe_beats_the_planner_for_a_transformer_that_must_recompute():
    dims = LLAMA | {"batch": 2, "sequence": 16_384}
    _, planner = planner_for("llama", cluster="h100:1x2", dims=dims, memory_limit="12GiB")
    _, best = next(leading_recipes(planner, RecipeSearch(planner)))
    assert any(best.plan.rewrites.recomputed_layers) and best.peak_bytes <= 12 << 30
    assert planner.rating(best)[1] <= 1.005 * brute_force(planner)[0]


EXPERTS = LLAMA | {"batch": 4, "experts": 8, "top_k": 2, "expert_hidden": 1024}
del EXPERTS["hidden"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (two_kinds(12), {"loss": "mse", "freeze": ["layers.[0-4].*"], "memory_limit": "380MiB"}),
        ("moe", {"dims": EXPERTS, "memory_limit": "9GiB"}),
        ("llama", {"dims": LLAMA | {"batch": 2}, "memory_limit": "7GiB", "for_": "megatron"}),
    ],
    ids=["unlike and frozen layers", "experts", "for a framework"],
)
def test_no_recipe_beats_the_planner_in_other_kinds_of_job(model, options):
    _, planner = planner_for(model, cluster="h100:1x2", **options)
    excess, seconds = planner.rating(best_plan(planner))
    assert not excess and seconds <= 1.005 * brute_force(planner)[0] < inf


@pytest.mark.parametrize("policy", ["none", "layers"])
def test_the_best_recipe_has_the_policy_that_was_asked_for(policy):
    _, planner = planner_for("mlp", cluster="h100:1x2", dims={"layers": 8}, recompute=policy)
    assert next(RecipeSearch(planner).ranked()).plan.rewrites.recompute == policy


@pytest.mark.parametrize(
    ("limit", "recompute", "is_chunked"),
    [("70GiB", None, False), ("70GiB", "layers", False), ("4GiB", None, True)],
)
def test_logits_are_chunked_only_where_memory_is_short(limit, recompute, is_chunked):
    dims = LLAMA | {"batch": 8, "width": 512, "hidden": 1024, "vocab": 128_000}
    options = {"dims": dims, "memory_limit": limit, "micro_batches": 1, "recompute": recompute}
    _, planner = planner_for("llama", cluster="h100:1x2", **options)
    best = best_plan(planner)
    assert ("chunk-loss" in best.passes) == is_chunked and not planner.rating(best)[0]


def test_smaller_micro_batches_may_make_room_for_whole_logits():
    dims = LLAMA | {"width": 896, "heads": 14, "kv_heads": 2, "vocab": 151_936, "layers": 12}
    options = {"cluster": "h100:1x2", "dims": dims, "memory_limit": "20GiB"}
    planners = (
        planner_for("llama", without_passes=off, **options)[1] for off in ([], ["chunk-loss"])
    )
    free, whole = (p.rating(next(leading_recipes(p, RecipeSearch(p)))[1]) for p in planners)
    assert free <= whole


@pytest.mark.parametrize("rank", [0, 16])
def test_lower_bounds_are_under_the_prices_even_after_learning_from_them(rank):
    _, planner = planner_for("llama", cluster="a100-40gb:2x4", dims=LLAMA, lora=rank or None)
    recipes, rng = RecipePlanner(planner), random.Random(rank)
    bounds = recipes.lower_bounds
    for sharding in rng.sample(list(every_sharding(planner)), 3):
        virtual, policy = rng.choice(recipes.virtuals(sharding.pp)), rng.choice([1, 2])
        recipe = replace(sharding, virtual=virtual, recompute=bounds.costs.policies[policy])
        full, plain = recipes.estimate(recipe), recipes.estimate(replace(recipe, recompute="none"))
        for each in ("none", recipe.recompute):
            bounds.costs.learn(sharding, full.table, each)
        seconds, peaks = bounds.of([sharding], (virtual,), 1.01 * full.peak_bytes)
        assert seconds[policy].item() <= 1.005 * full.simulation.step, recipe
        assert peaks[0].item() <= 1.01 * plain.peak_bytes, recipe
        assert plain.least_seconds <= 1.001 * plain.simulation.step, recipe


def test_a_heavy_head_gets_a_stage_with_fewer_layers(tmp_path):
    dims, cluster = LLAMA | {"vocab": 128_000}, hosts(tmp_path, 2, 1, 10)
    options = {"dims": dims, "stages": 2, "micro_batches": 16, "schedule": "1f1b"}
    _, planner = planner_for("llama", cluster=cluster, **options)
    found = dict(leading_recipes(planner, RecipeSearch(planner)))
    assert found["balanced"].plan.rewrites.layer_cuts > found["recipe"].plan.rewrites.layer_cuts
    assert planner.rating(found["balanced"])[1] < 0.95 * planner.rating(found["recipe"])[1]


def test_the_best_recipe_keeps_the_pins():
    options = {"cluster": "h100:1x2", "loss": "mse", "pins": {"layers.5.MatMul": "((1,1),(1,2))"}}
    _, planner = planner_for(two_kinds(12), **options)
    plan = next(RecipeSearch(planner).ranked()).plan
    assert "tp=2" in plan.rewrites.recipe
    strategies = {n.name: s.strategy for n, s in zip(plan.graph.nodes, plan.shardings, strict=True)}
    assert strategies["layers.5.MatMul"] == ((1, 1), (1, 2))
