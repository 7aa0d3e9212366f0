"""The planner as a pure function: from a model, a cluster and bounds to ranked plans."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from math import inf

from opgraph.errors import StrategyError
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.recipe_search import RecipeSearch
from strategy.recipe import RECIPE_MARGIN, Recipe
from strategy.space.baselines import sharded_state
from strategy.space.space import Request


def leading_plans(planner: Planner, search: RecipeSearch) -> Iterator[tuple[str, Candidate]]:
    """With their origins: the leading recipes, and the solver's plan near the best of them."""
    found = []
    for origin, candidate in leading_recipes(planner, search):
        found.append(candidate)
        yield origin, candidate
    if not planner.bounds.recipes_only:
        with suppress(StrategyError):
            yield "solver", _solved_near(planner, found)


def leading_recipes(planner: Planner, search: RecipeSearch) -> Iterator[tuple[str, Candidate]]:
    """With their origins: the best recipe, a pipeline that beats it with stages that differ, and
    plain FSDP. If no recipe fits, the smallest stands in for the best."""
    searches = [search, *_with_whole_logits(planner, search)]

    def best_of(ranking: Callable[[RecipeSearch], Iterator[Candidate]]) -> Candidate | None:
        firsts = (first for each in searches for first in islice(ranking(each), 1))
        return min(firsts, key=planner.rating, default=None)

    best = best_of(RecipeSearch.ranked)
    seconds = planner.rating(best)[1] * (1 - RECIPE_MARGIN) if best else inf
    best = best or search.smallest()
    if best:
        yield "recipe", best
    balanced = None if planner.bounds.recipes_only else best_of(lambda s: s.balanced(seconds))
    if balanced:
        yield "balanced", balanced
    has_fsdp = planner.is_training and planner.bounds.memory_limit
    fsdp = best_of(lambda each: each.ranked(Recipe.is_fsdp)) if has_fsdp else None
    if fsdp:
        yield "recipe", fsdp


def _with_whole_logits(planner: Planner, search: RecipeSearch) -> Iterator[RecipeSearch]:
    """Recipes have `chunk-loss`, which saves memory. Where it slows one device by more than
    `RECIPE_MARGIN`, they are searched without it too. Measured trials decide that themselves."""
    if "chunk-loss" in planner.free_passes and not planner.bounds.is_measured:
        other = copy(planner)
        other.bounds = replace(
            planner.bounds, passes={**planner.bounds.passes, "chunk-loss": False}
        )
        second = RecipeSearch(other)
        chunked, whole = (each.recipes.lower_bounds.with_stages(1, 1) for each in (search, second))
        if whole < chunked * (1 - RECIPE_MARGIN):
            yield second


def _solved_near(planner: Planner, leading: Sequence[Candidate]) -> Candidate:
    """The solver's plan on the mesh and with the pipeline of the best of the `leading` plans.

    It shards at least the state that the best recipe does, since it cannot see that those
    collectives are hidden, and would rather recompute. Every other layout is free.
    """
    if not leading:
        rewrites, mesh = planner.usual_rewrites("shard-optimizer"), planner.meshes[0]
        rewrites = replace(rewrites, micro_batches=planner.micro_batches(rewrites, mesh))
        return planner.solve(planner.space_for(rewrites, mesh), Request(rewrites=rewrites))
    start, first = min(leading, key=planner.rating).plan, leading[0].plan.rewrites.recipe
    rewrites = planner.near(start, *start.rewrites.passes)
    space, zero = planner.space_for(rewrites, start.mesh), Recipe.parse(first or "zero=0").zero
    is_sharded = zero and "shard-optimizer" in rewrites.passes
    allowed = sharded_state(space, zero == 3, zero >= 2) if is_sharded else {}
    return planner.solve(space, Request(allowed, rewrites))
