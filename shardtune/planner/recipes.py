"""Checks a recipe against the model and the search's other options, and makes its plan."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from math import ceil

from opgraph.errors import OptionError, StrategyError
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.stages import over_limit, with_even_cuts
from strategy.plan import Rewrites
from strategy.recipe import Recipe, megatron_objection
from strategy.space.cutting import layer_starts
from strategy.space.recipes import head_counts, position_counts, recipe_holding
from strategy.space.space import Request

_USUAL_PASSES = ("fuse-attention", "fuse-collectives", "overlap")
"""What the frameworks that train by recipes do. A recipe has those that are not switched off."""


class RecipeClash(OptionError):
    """A recipe does not fit the devices, the model or another option."""


class RecipePlanner:
    """Makes the plans of recipes for one search. A recipe is what it is, whatever the memory."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._bounds = planner, planner.bounds
        self._factored = planner.factored(planner.rewrites(*_USUAL_PASSES))

    @cached_property
    def layers(self) -> int:
        return sum(node.origin.copies for node in layer_starts(self._factored.graph))

    @cached_property
    def heads(self) -> set[int]:
        return head_counts(self._factored)

    @cached_property
    def positions(self) -> int:
        return max(position_counts(self._factored), default=1)

    def completed(self, recipe: Recipe) -> Recipe:
        """The recipe with its defaults filled in. Raises RecipeClash if it cannot be followed."""
        bounds, rows = self._bounds, self._planner.rows
        dp = recipe.dp or max(1, bounds.devices // (recipe.tp * recipe.pp * recipe.cp))
        count = bounds.micro_batches or (rows // dp if recipe.pp > 1 else 1)
        whole = replace(
            recipe,
            dp=dp,
            sp=recipe.sp and recipe.tp > 1,
            micro_batch=recipe.micro_batch or max(1, rows // (dp * max(count, 1))),
            recompute=recipe.recompute
            if recipe.recompute != "none"
            else bounds.recompute or "none",
        )
        if cause := self._clash_in_sizes(whole) or self._clash_with_options(whole):
            raise RecipeClash(f"--recipe '{recipe}': {cause}.")
        recomputes_all = 0 < ceil(self.layers / whole.pp) <= (whole.recompute_layers or 0)
        return replace(whole, recompute_layers=None) if recomputes_all else whole

    def _clash_in_sizes(self, recipe: Recipe) -> str | None:
        (dp, cp, tp), rows, devices = recipe.degrees, self._planner.rows, self._bounds.devices
        chunks = recipe.pp * recipe.virtual
        if (used := dp * tp * recipe.pp * cp) != devices:
            degrees = f"dp={dp}, tp={tp}, pp={recipe.pp} and cp={cp}"
            return f"{degrees} take {used} devices, but there are {devices}"
        for heads in sorted(self.heads):
            if heads % tp:
                return f"tp={tp} does not divide the attention's {heads} key and value heads"
        if rows % (dp * (recipe.micro_batch or 1)):
            each = f" times micro_batch={recipe.micro_batch}" * (rows % dp == 0)
            return f"dp={dp}{each} does not divide the batch of {rows} rows"
        if self.positions % cp:
            return f"cp={cp} does not divide the {self.positions} positions of a row"
        if recipe.virtual > 1 and recipe.pp == 1:
            return f"virtual={recipe.virtual} interleaves a pipeline's stages, so it needs pp"
        if 0 < self.layers < chunks:
            each = f" with virtual={recipe.virtual}" * (recipe.virtual > 1)
            return f"pp={recipe.pp}{each} needs {chunks} layers, but the model has {self.layers}"
        cause = over_limit(recipe.pp, chunks, rows // (dp * (recipe.micro_batch or 1)))
        return cause and f"{cause}. Use a larger micro_batch, a smaller batch or fewer stages"

    def _clash_with_options(self, recipe: Recipe) -> str | None:
        bounds, rewrites = self._bounds, self.rewrites(recipe)
        if not self._planner.is_training:
            if recipe.zero in (1, 2) or recipe.recompute != "none":
                return "recompute, zero=1 and zero=2 are for training, so they need --train"
        elif bounds.passes.get("shard-optimizer") is (not recipe.zero):
            return f"zero={recipe.zero} contradicts the option for the pass shard-optimizer"
        if recipe.recompute_layers and recipe.recompute == "none":
            return "recompute_layers needs a policy, such as recompute=layers"
        for name in ("micro_batches", "recompute", "stages", *["schedule"] * (recipe.pp > 1)):
            own, given = getattr(rewrites, name), getattr(bounds, name)
            if given not in (None, own):
                return f"it has {own} for --{name.replace('_', '-')}, but the search has {given}"
        cause = self.objection(recipe)
        return cause and f"Megatron cannot express it, since {cause}"

    def objection(self, recipe: Recipe) -> str | None:
        """Why the framework that the search is for cannot follow a recipe, if it cannot."""
        if not self._bounds.recipes_only:
            return None
        count = self._planner.rows // (recipe.degrees[0] * (recipe.micro_batch or 1))
        return megatron_objection(recipe, count, self.positions)

    def rewrites(self, recipe: Recipe) -> Rewrites:
        passes = *_USUAL_PASSES, *["shard-optimizer"] * (recipe.zero > 0)
        plain = "gpipe" if self._bounds.schedule == "gpipe" else "1f1b"
        return replace(
            self._planner.rewrites(*passes),
            micro_batches=self._planner.rows // (recipe.degrees[0] * (recipe.micro_batch or 1)),
            recompute=recipe.recompute,
            stages=recipe.pp,
            schedule="interleaved" if recipe.virtual > 1 else plain,
            virtual=max(recipe.virtual, 2),
            recipe=str(recipe),
        )

    def follow(self, recipe: Recipe) -> Candidate:
        recipe = self.completed(recipe)
        planner, rewrites = self._planner, self.rewrites(recipe)
        space = planner.space_for(rewrites, recipe.mesh, recipe)
        allowed = planner.within_pins(space, recipe_holding(space, recipe))
        if allowed is None:
            raise RecipeClash(f"--recipe '{recipe}': it contradicts a --pin.")
        try:
            request = with_even_cuts(space, Request(allowed, rewrites))
        except StrategyError as error:
            raise RecipeClash(f"--recipe '{recipe}': {error}") from None
        most = space.recomputing_all(request.rewrites).recomputed_layers
        counts = tuple(min(count, recipe.recompute_layers or count) for count in most)
        rewrites = replace(request.rewrites, recomputed_layers=counts)
        return planner.assess(space.complete(replace(request, rewrites=rewrites)))
