"""A recipe as the flags of Megatron-LM's training scripts."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

from opgraph.errors import StrategyError
from opgraph.ir.graph import Phase
from opgraph.serialize import Json
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import best_recipe
from strategy.layouts.factoring import FactoredGraph
from strategy.plan import Plan
from strategy.recipe import Recipe, megatron_objection
from strategy.space.cutting import Blocks, even_shares
from strategy.space.recipes import position_counts

_FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_ADVICE = "Search with --for megatron to get only plans that it can express."


def megatron_document(folder: RunFolder, trial: int) -> Json:
    plan = folder.priced_plan(trial)
    rewrites = plan.rewrites
    if not rewrites.recipe:
        best = best_recipe(folder.results)
        other = "" if best is None else f" The best recipe is --trial {best}."
        raise StrategyError(
            f"cannot export trial {trial} to megatron: its plan is not a recipe.{other} {_ADVICE}"
        )
    recipe = Recipe.parse(rewrites.recipe)
    positions = max(position_counts(FactoredGraph.of(plan.graph)), default=1)
    if cause := _objection(plan, recipe, positions):
        raise StrategyError(f"cannot export '{recipe}' to megatron, since {cause}. {_ADVICE}")
    first_time = tuple(node for node in plan.graph.nodes if node.origin.phase != Phase.RECOMPUTE)
    layers = len(plan.repeats.layers or Blocks(replace(plan.graph, nodes=first_time)).layers)
    flags = [
        *_parallelism(recipe, layers),
        *_recomputation(recipe),
        *_batch(recipe, rewrites.micro_batches),
        *_data_parallelism(recipe, "overlap" in rewrites.passes),
        *(["--bf16"] if folder.identity["dtype"] == "bfloat16" else []),
        *(["--use-flash-attn"] if "fuse-attention" in rewrites.passes else []),
    ]
    return {
        "devices": plan.devices,
        "recipe": str(recipe),
        "flags": flags,
        "command_line": shlex.join(flags),
    }


def _objection(plan: Plan, recipe: Recipe, positions: int) -> str | None:
    if not plan.graph.gradients:
        return "its flags are for training"
    if recipe.pp > 1 and plan.rewrites.schedule == "gpipe":
        return "it has no gpipe schedule"
    return megatron_objection(recipe, plan.rewrites.micro_batches, positions)


def _parallelism(recipe: Recipe, layers: int) -> Iterator[str]:
    yield from ("--tensor-model-parallel-size", str(recipe.tp))
    yield from ("--pipeline-model-parallel-size", str(recipe.pp))
    yield from ("--context-parallel-size", str(recipe.cp))
    if recipe.sp:
        yield "--sequence-parallel"
    chunks = recipe.pp * recipe.virtual
    if layers % chunks:  # E is the embedding, t a layer and L the loss.
        layout = "|".join(f"t*{count}" for count in even_shares(layers, chunks))
        yield from ("--pipeline-model-parallel-layout", f"E{layout}L")
    elif recipe.virtual > 1:
        yield from ("--num-layers-per-virtual-pipeline-stage", str(layers // chunks))


def _recomputation(recipe: Recipe) -> Iterator[str]:
    if recipe.recompute == "attention":
        yield from ("--recompute-granularity", "selective")
    elif recipe.recompute == "layers":
        yield from ("--recompute-granularity", "full")
        yield from ("--recompute-method", "block" if recipe.recompute_layers else "uniform")
        yield from ("--recompute-num-layers", str(recipe.recompute_layers or 1))


def _batch(recipe: Recipe, micro_batches: int) -> Iterator[str]:
    rows = recipe.micro_batch or 1
    yield from ("--micro-batch-size", str(rows))
    yield from ("--global-batch-size", str(rows * recipe.degrees[0] * micro_batches))


def _data_parallelism(recipe: Recipe, overlaps: bool) -> Iterator[str]:
    if recipe.zero:
        yield "--use-distributed-optimizer"
    if strategy := _FSDP_STRATEGIES.get(recipe.zero):
        yield from ("--use-megatron-fsdp", "--data-parallel-sharding-strategy", strategy)
        yield from ("--ckpt-format", "fsdp_dtensor", "--no-gradient-accumulation-fusion")
    if overlaps:
        yield "--overlap-grad-reduce"
    if overlaps and recipe.zero:
        yield "--overlap-param-gather"
