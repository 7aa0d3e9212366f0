"""Prices every recipe of twelve jobs by brute force, and compares the planner's answer with them.

    python experiments/benchmarks/scale/every_recipe.py [--only REGEX] [--whole]

Recipes are listed here, without the planner's help or its lower bounds, and each is priced by the
table. The only ones left out are those whose weights and optimizer state alone exceed the limit.
All twelve jobs take about half an hour of one core. `--whole` also compiles the chosen plan and the
best recipe with all their layers, for the table's error.
"""

import argparse
import gc
import re
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import inf
from pathlib import Path
from typing import Any

from opgraph.frontends.builtin import BUILT_IN
from opgraph.ir.graph import Graph
from opgraph.ops.record import nbytes
from opgraph.training.recompute import POLICIES
from passes.variants import StepVariants
from shardtune.models.model_kinds import open_model
from shardtune.models.workload import Workload, make_workload
from shardtune.options.settings import read_settings
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.ranking import leading_plans
from shardtune.planner.recipe_search import RecipeSearch
from shardtune.planner.recipes import RecipeClash, RecipePlanner
from shardtune.planner.setup import make_planner
from strategy.recipe import RECIPE_MARGIN, Recipe
from strategy.space.repeating import for_all_layers

Priced = tuple[float, Recipe]
_QWEN = {"vocab": 151_936, "kv_heads": 8}
MODELS = {
    "0.5B": _QWEN
    | {"width": 896, "heads": 14, "kv_heads": 2, "hidden": 4864, "layers": 24, "tied": 1},
    "3B": {
        "width": 3072,
        "heads": 24,
        "kv_heads": 8,
        "hidden": 8192,
        "layers": 28,
        "vocab": 128_256,
    },
    "8B": BUILT_IN["llama3-8b"].sizes,
    "32B": _QWEN | {"width": 5120, "heads": 40, "hidden": 27_648, "layers": 64},
    "70B": BUILT_IN["llama3-70b"].sizes,
}
JOBS = (
    # The model, the rank of LoRA, the cluster, whether it has PCIe, the batch and the sequence.
    ("0.5B", 0, "a100-40gb:1x2", True, 16, 2048),
    ("0.5B", 0, "h100:1x8", False, 64, 1024),
    ("3B", 0, "a100-40gb:1x4", True, 16, 4096),
    ("3B", 0, "a100-40gb:1x8", True, 8, 8192),
    ("8B", 16, "a100-40gb:1x2", True, 8, 2048),
    ("8B", 0, "h100:1x8", False, 128, 8192),
    ("8B", 0, "h100:2x8", False, 2, 131_072),
    ("32B", 16, "a100-80gb:1x4", True, 8, 4096),
    ("32B", 0, "h100:2x8", False, 16, 4096),
    ("70B", 16, "a100-80gb:1x8", False, 16, 4096),
    ("70B", 0, "h100:8x8", False, 8, 8192),
    ("70B", 0, "h100:32x8", False, 2, 131_072),
)
_PCIE = 'device = "{}"\nhosts = {}\ndevices_per_host = {}\n[within_host]\nbandwidth = "12 GB/s"\n'


def planner_for(model: Any, **options: Any) -> tuple[Workload, Planner]:
    """Of a predicted search, which by default trains in bfloat16 with AdamW."""
    usual = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
    settings = read_settings(usual | options)
    opened = open_model(model, settings.dims, True, settings.lora)
    settings = settings.with_default_loss(opened.loss)
    workload = make_workload(opened, settings, None)
    return workload, make_planner(workload, settings, settings.cluster)


def compiled_whole(workload: Workload, planner: Planner, candidate: Candidate) -> Candidate:
    """A candidate that was priced by blocks, compiled with all of its layers."""
    is_mixed = any(value.dtype == "bfloat16" for value in workload.step.values.values())
    dtype = "bfloat16" if is_mixed else "float32"
    variants = StepVariants(workload.imported, workload.training, dtype)
    whole = variants.graph(candidate.plan.rewrites.variant, planner.pinned)
    return planner.assess(for_all_layers(candidate.plan, whole))


def every_sharding(planner: Planner) -> Iterator[Recipe]:
    """All recipes that `--recipe` takes, but for `virtual` and recomputation."""
    devices, recipes = planner.bounds.devices, RecipePlanner(planner)
    degrees = [n for n in range(1, devices + 1) if devices % n == 0]
    sizes = [n for n in range(1, planner.rows + 1) if planner.rows % n == 0]
    experts = [n for n in degrees if all(count % n == 0 for count in recipes.experts or [1])]
    fields = degrees, degrees, degrees, range(4), (False, True), sizes, experts
    for tp, cp, pp, zero, sp, rows, ep in product(*fields):
        has_replicas = devices > tp * pp
        if devices % (tp * cp * pp) == 0 and (tp > 1 or not sp) and (has_replicas or not zero):
            try:
                yield recipes.completed(Recipe(None, tp, pp, cp, zero, sp, rows, ep=ep))
            except RecipeClash:
                continue


def fastest_of(recipes: RecipePlanner, sharding: Recipe, limit: float, below: float) -> Priced:
    """Among all its interleavings and amounts of recomputation that fit, if any is `below`."""
    best = inf, sharding
    for virtual, policy in product(range(1, recipes.layers // sharding.pp + 1), POLICIES):
        try:
            plain = recipes.completed(replace(sharding, virtual=virtual))
        except RecipeClash:
            continue
        # Recomputing would only add time, and a stage is at least as slow as its own work.
        estimate, below = recipes.estimate(plain), min(below, best[0])
        if estimate.least_seconds >= 1.01 * below or estimate.simulation.step >= below:
            continue
        counts = range(1, -(-recipes.layers // sharding.pp) + 1)
        options = [plain, *(replace(plain, recompute=policy, recompute_layers=n) for n in counts)]
        if estimate.peak_bytes > limit and not any(estimate.table.layers_of(policy)):
            continue
        at = 0
        if estimate.peak_bytes > limit:
            at = bisect_left(options, True, key=lambda r: recipes.estimate(r).peak_bytes <= limit)
        for recipe in options[at : at + 1]:
            best = min(best, (recipes.estimate(recipe).simulation.step, recipe), key=lambda x: x[0])
    return best


def least_state(step: Graph, planner: Planner, recipe: Recipe) -> float:
    """The bytes of weights and optimizer state on the average device, if all split perfectly."""
    total, replicas = 0.0, recipe.degrees[0] * recipe.cp
    for name in step.weights:
        level = 1 if step.is_optimizer_state(name) else 3
        size = nbytes(step.at_rest(name)) * planner.repeats.count_of_value(step, name)
        total += size / (replicas if recipe.zero >= level else recipe.ep)
    return total / (recipe.tp * recipe.pp)


def brute_force(planner: Planner, below: float = inf) -> tuple[float, Recipe | None, int]:
    """The least seconds of any recipe that fits and is `below`, that recipe, and how many
    shardings were priced."""
    best: tuple[float, Recipe | None] = inf, None
    step, recipes = planner.step_of(planner.usual_rewrites()), RecipePlanner(planner)
    shardings = [
        r for r in every_sharding(planner) if least_state(step, planner, r) <= planner.memory.aim
    ]
    for sharding in shardings:
        found = fastest_of(recipes, sharding, planner.memory.aim, min(below, best[0]))
        best = min(best, found, key=lambda x: x[0])
        recipes.tables.clear()
        recipes.estimate.cache_clear()
    return *best, len(shardings)


def best_plan(planner: Planner) -> Candidate:
    """The planner's answer. As in a run, a recipe wins unless another plan gains the margin."""

    def preference(candidate: Candidate) -> tuple[float, float]:
        excess, seconds = planner.rating(candidate)
        return excess, seconds * (1 - RECIPE_MARGIN if candidate.plan.rewrites.recipe else 1)

    return min((each for _, each in leading_plans(planner, RecipeSearch(planner))), key=preference)


def study(job: tuple, is_checked_whole: bool, folder: Path) -> str:
    name, rank, cluster, has_pcie, batch, sequence = job
    dims = MODELS[name] | {"batch": batch, "sequence": sequence}
    if has_pcie:
        (folder / "pcie.toml").write_text(_PCIE.format(*re.split(r"[:x]", cluster)))
        cluster = folder / "pcie.toml"
    workload, planner = planner_for("llama", cluster=cluster, dims=dims, lora=rank or None)
    start = time.process_time()
    best_found = best_plan(planner)
    took, (excess, seconds) = time.process_time() - start, planner.rating(best_found)
    recipe = next(RecipeSearch(planner).ranked())
    own = planner.rating(recipe)[1]
    least, best, count = brute_force(planner, 1.01 * own)
    line = (
        f"planned in {took:.1f} s, {'over the limit' if excess else f'{seconds * 1e3:.0f} ms'}; "
        f"its best recipe {own * 1e3:.0f} ms; the best of {count} shardings {least * 1e3:.0f} ms "
        f"({best}); gain {1 - seconds / least:+.1%}"
    )
    for candidate in dict.fromkeys([best_found, recipe]) if is_checked_whole else ():
        whole = compiled_whole(workload, planner, candidate)
        error = planner.rating(candidate)[1] / planner.rating(whole)[1] - 1
        excess = candidate.peak_bytes / whole.peak_bytes - 1
        line += f"; table {error:+.1%} in time, {excess:+.1%} in peak"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' labels")
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    gc.set_threshold(100_000)
    with tempfile.TemporaryDirectory() as folder:
        for job in JOBS:
            name, rank, cluster, has_pcie, batch, sequence = job
            words = name, "LoRA" if rank else "full", cluster, "PCIe" if has_pcie else "NVLink"
            label = f"{' '.join(words)} {batch}x{sequence}"
            if re.search(arguments.only, label):
                print(f"{label}: {study(job, arguments.whole, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
