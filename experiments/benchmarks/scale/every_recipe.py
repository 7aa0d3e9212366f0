"""Prices every recipe of twelve jobs by brute force, and compares the planner's answer with them.

    python experiments/benchmarks/scale/every_recipe.py [--only REGEX] [--within 1.2] [--whole]

Recipes are listed here, without the planner's help, and each is priced by the table. All twelve
jobs take some hours of one core. `--within` leaves out the recipes whose lower bound is that many
times the best time or more, and then relies on the bounds to that extent. `--whole` also compiles
the chosen plan and the best recipe with all their layers, for the table's error.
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

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.frontends.builtin import BUILT_IN, llama
from opgraph.ir.graph import Graph, Node
from opgraph.training.recompute import POLICIES
from passes.variants import StepVariants
from shardtune.models.model_kinds import open_model
from shardtune.models.workload import Workload, make_workload
from shardtune.options.settings import read_settings
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.ranking import ranked_plans
from shardtune.planner.recipes import RecipeClash, RecipePlanner
from shardtune.planner.setup import make_planner
from strategy.recipe import Recipe
from strategy.space.repeating import for_all_layers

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
    ("8B", 16, "a100-40gb:1x2", True, 8, 2048),
    ("8B", 0, "h100:1x8", False, 128, 8192),
    ("8B", 0, "h100:2x8", False, 2, 131_072),
    ("8B", 0, "h100:8x8", False, 128, 8192),
    ("32B", 16, "a100-80gb:1x4", True, 8, 4096),
    ("32B", 0, "h100:4x8", False, 256, 4096),
    ("70B", 16, "a100-80gb:1x8", False, 16, 4096),
    ("70B", 0, "h100:32x8", False, 256, 8192),
    ("70B", 0, "h100:16x8", False, 4, 131_072),
)
_PCIE = 'device = "{}"\nhosts = {}\ndevices_per_host = {}\n[within_host]\nbandwidth = "12 GB/s"\n'


def with_lora(model: Graph, rank: int) -> Graph:
    """Adapters beside each product of the layers. All other weights are frozen."""

    def adapted(b: Rewriter, node: Node) -> Replacement:
        if node.op.name != "MatMul" or not node.inputs[1].name.endswith("_proj.weight"):
            return None
        (x, weight), name = b.tensors(node.inputs), node.origin.scope
        base = x.apply("MatMul", weight, transpose_b=True)
        narrow = x @ b.weight(f"{name}.lora_A", (weight.shape[1], rank))
        return base + narrow @ b.weight(f"{name}.lora_B", (rank, weight.shape[0]))

    frozen = {name: replace(weight, trainable=False) for name, weight in model.weights.items()}
    return rewrite(replace(model, weights=frozen), adapted)


def planner_for(model: Any, **options: Any) -> tuple[Workload, Planner]:
    """Of a predicted search, which by default trains in bfloat16 with AdamW."""
    usual = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
    settings = read_settings(usual | options)
    opened = open_model(model, settings.dims, predict_only=True)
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
    for tp, cp, pp, zero, sp, rows in product(degrees, degrees, degrees, range(4), (0, 1), sizes):
        has_replicas = devices > tp * pp
        if devices % (tp * cp * pp) == 0 and (tp > 1 or not sp) and (has_replicas or not zero):
            try:
                yield recipes.completed(Recipe(None, tp, pp, cp, zero, bool(sp), rows))
            except RecipeClash:
                continue


def fastest_of(planner: Planner, sharding: Recipe, below: float) -> tuple[float, Recipe]:
    """Among all its interleavings and amounts of recomputation that fit, if any is `below`."""
    recipes, best = RecipePlanner(planner), (inf, sharding)
    for virtual, policy in product(range(1, recipes.layers // sharding.pp + 1), POLICIES):
        try:
            plain = recipes.completed(replace(sharding, virtual=virtual))
            estimate = recipes.estimate(plain)
        except RecipeClash:
            continue
        if estimate.simulation.step >= min(below, best[0]):  # Recomputing would only add to it.
            continue
        counts = range(1, -(-recipes.layers // sharding.pp) + 1)
        options = [plain, *(replace(plain, recompute=policy, recompute_layers=n) for n in counts)]
        at = bisect_left(options, True, key=lambda r: recipes.estimate(r).peak_bytes <= planner.aim)
        for recipe in options[at : at + 1]:
            best = min(best, (recipes.estimate(recipe).simulation.step, recipe), key=lambda x: x[0])
    return best


def brute_force(planner: Planner, cutoff: float = inf) -> tuple[float, Recipe | None, int]:
    """The least seconds of any recipe that fits, that recipe, and how many shardings were priced.

    With a `cutoff`, only those count whose bounds are under it and near the memory limit.
    """
    bounds, best, count = RecipePlanner(planner).lower_bounds, (inf, None), 0
    for sharding in every_sharding(planner):
        if cutoff < inf:
            bound = bounds.of(sharding)
            extra = min(
                bounds.recomputing(sharding, p, bound.peak - 1.1 * planner.aim) for p in POLICIES
            )
            if bound.seconds + extra >= cutoff:
                continue
        best, count = (
            min(best, fastest_of(planner, sharding, best[0]), key=lambda x: x[0]),
            count + 1,
        )
    return *best, count


def study(job: tuple, within: float, is_checked_whole: bool, folder: Path) -> str:
    name, rank, cluster, has_pcie, batch, sequence = job
    model = llama(**MODELS[name] | {"batch": batch, "sequence": sequence})
    if has_pcie:
        (folder / "pcie.toml").write_text(_PCIE.format(*re.split(r"[:x]", cluster)))
        cluster = folder / "pcie.toml"
    workload, planner = planner_for(
        with_lora(model, rank) if rank else model,
        cluster=cluster,
        dims={"batch": batch, "sequence": sequence},
        loss="causal-lm",
    )
    start = time.process_time()
    plans = ranked_plans(planner)
    took, (excess, seconds) = time.process_time() - start, planner.rating(plans[0])
    recipe = next(each for each in plans if each.plan.rewrites.recipe)
    own = planner.rating(recipe)[1]
    least, best, count = brute_force(planner, within * own)
    line = (
        f"planned in {took:.1f} s, {'over the limit' if excess else f'{seconds * 1e3:.0f} ms'}; "
        f"its best recipe {own * 1e3:.0f} ms; the best of {count} shardings {least * 1e3:.0f} ms "
        f"({best}); gain {1 - seconds / least:+.1%}"
    )
    for candidate in dict.fromkeys([plans[0], recipe]) if is_checked_whole else ():
        whole = compiled_whole(workload, planner, candidate)
        error = planner.rating(candidate)[1] / planner.rating(whole)[1] - 1
        excess = candidate.peak_bytes / whole.peak_bytes - 1
        line += f"; table {error:+.1%} in time, {excess:+.1%} in peak"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the jobs' labels")
    parser.add_argument("--within", type=float, default=inf)
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    gc.set_threshold(100_000)
    with tempfile.TemporaryDirectory() as folder:
        for job in JOBS:
            name, rank, cluster, has_pcie, batch, sequence = job
            words = name, "LoRA" if rank else "full", cluster, "PCIe" if has_pcie else "NVLink"
            label = f"{' '.join(words)} {batch}x{sequence}"
            if re.search(arguments.only, label):
                print(
                    f"{label}: {study(job, arguments.within, arguments.whole, Path(folder))}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
