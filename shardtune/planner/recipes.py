"""Lists the recipes that suit a model and a search's options, checks one, and makes its plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from math import ceil, gcd, inf, isqrt

from opgraph.errors import OptionError
from opgraph.ir.graph import Phase
from shardtune.planner.bounds import over_limit
from shardtune.planner.estimate import Estimate
from shardtune.planner.least_costs import LeastCosts
from shardtune.planner.lower_bounds import LowerBounds
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.table import CannotCompile, Table
from strategy.frameworks import OBJECTIONS, Step
from strategy.plan import Rewrites
from strategy.recipe import Recipe
from strategy.space.recipes import (
    expert_counts,
    head_counts,
    inner_sizes,
    position_counts,
    recipe_holding,
    recipe_limits,
)
from strategy.space.space import Request
from strategy.space.variables import choices_within

_MOST_VIRTUAL = 8
"""The most chunks that a stage gets in a model that names no layers, which could be cut at every
operator. Further ones would shrink the bubble by less than an eighth."""
_MOST_UNEVEN_VIRTUAL = 16
"""With more chunks in a stage, only counts that divide the layers are tried. Little of the bubble
is left by then, and trying all would take time in the square of the depth."""


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class RecipeClash(OptionError):
    """A recipe does not fit the devices, the model or another option."""


class RecipePlanner:
    """Makes the plans of recipes for one search. A recipe is what it is, whatever the memory."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._bounds = planner, planner.bounds
        self._factored = planner.factored(replace(planner.usual_rewrites(), micro_batches=1))
        self.layers = len(planner.blocks(self._factored.graph).layers)
        self.experts = expert_counts(self._factored.graph)
        self.tables: dict[Recipe, Table] = {}
        self.virtuals, self.estimate = cache(self._virtuals), cache(self._estimate)

    @cached_property
    def heads(self) -> set[int]:
        return head_counts(self._factored)

    @cached_property
    def positions(self) -> int:
        return max(position_counts(self._factored), default=1)

    @cached_property
    def _inner_sizes(self) -> set[int]:
        return inner_sizes(self._factored)

    @cached_property
    def lower_bounds(self) -> LowerBounds:
        planner = self._planner
        rewrites = replace(planner.usual_rewrites().in_one_piece, micro_batches=1, recompute="none")
        table = planner.table(planner.space_for(rewrites, (1,)), Request(rewrites=rewrites))
        useful = (
            p
            for p in planner.memory.policies()
            if self._bounds.recompute or any(table.layers_of(p))
        )
        policies = list(dict.fromkeys(["none", *useful]))
        costs = LeastCosts(table, policies, self._bounds.devices, planner.rows)
        return LowerBounds(costs, planner.rows, planner.is_training)

    @property
    def policies(self) -> Sequence[str]:
        return self.lower_bounds.costs.policies

    def degrees(self) -> Iterator[Recipe]:
        """Every way to deal the devices out among the kinds of parallelism."""
        devices, most = self._bounds.devices, self.layers or self._planner.most_chunks
        for pp in [self._bounds.stages] if self._bounds.stages else _divisors(devices):
            for tp in _divisors(devices // pp):
                for cp in _divisors(devices // (pp * tp)):
                    dp = devices // (pp * tp * cp)
                    remainders = self._planner.rows % dp, self.positions % cp
                    if pp <= most and not any(remainders) and not any(n % tp for n in self.heads):
                        for ep in _divisors(gcd(dp, *self.experts)) if self.experts else [1]:
                            yield Recipe(dp=dp, tp=tp, pp=pp, cp=cp, ep=ep)

    def every(self) -> Iterator[Recipe]:
        """All distinct recipes that the options allow, but for `virtual` and recomputation.

        One that splits positions is left out if another splits rows instead. That gives a device
        the same tokens and the same weights, and needs no exchange of keys.
        """
        found = dict.fromkeys(self._allowed())
        for recipe in found:
            (dp, cp, _), rows = recipe.degrees, recipe.micro_batch or 1
            by_rows = (
                replace(recipe, dp=dp * factor, cp=cp // factor, micro_batch=rows // factor)
                for factor in _divisors(gcd(cp, rows))[1:]
            )
            if self._planner.pinned or not any(each in found for each in by_rows):
                yield recipe

    def _allowed(self) -> Iterator[Recipe]:
        bounds, is_training = self._bounds, self._planner.is_training
        levels: Sequence[int] = range(4) if is_training else (0, 3)
        if is_training and bounds.passes.get("shard-optimizer") is not None:
            levels = (1, 2, 3) if bounds.passes["shard-optimizer"] else (0,)
        for degrees in self.degrees():
            (dp, cp, tp), pp = degrees.degrees, degrees.pp
            rows = self._planner.rows // dp
            counts = _divisors(rows) if bounds.memory_limit or pp > 1 else [1]
            if bounds.micro_batches:
                counts = [] if rows % bounds.micro_batches else [bounds.micro_batches]
            switches = (True, False) if tp > 1 and self.positions > 1 else (False,)
            kept = [sp for sp in switches if self._may_keep_pins(replace(degrees, sp=sp))]
            for sp, zero, count in product(kept, levels, counts):
                # Without replicas all levels are alike, and so are 1 and 2 without micro-batches.
                is_distinct = (dp * cp > 1 or zero == levels[0]) and (zero != 2 or count > 1)
                recipe = Recipe(dp, tp, pp, cp, zero, sp, rows // count, ep=degrees.ep)
                if is_distinct and self.is_valid(recipe):
                    yield recipe

    def _virtuals(self, pp: int) -> tuple[int, ...]:
        """The numbers of chunks that each of so many stages may have."""
        schedule = self._bounds.schedule if pp > 1 else "1f1b"
        most = (self.layers or min(self._planner.most_chunks, _MOST_VIRTUAL * pp)) // pp
        fewest = 2 if schedule == "interleaved" else 1
        every = range(fewest, 1 + (most if schedule in (None, "interleaved") else 1))
        return tuple(n for n in every if n <= _MOST_UNEVEN_VIRTUAL or self.layers % (pp * n) == 0)

    def is_valid(self, recipe: Recipe) -> bool:
        is_too_long = over_limit(recipe.pp, recipe.pp * recipe.virtual, self.micro_batches(recipe))
        return not (is_too_long or self.objection(recipe))

    def with_layers(self, recipe: Recipe, fitted: Estimate) -> Recipe:
        """The recipe that recomputes as many layers as an estimate, or else all of them."""
        counts = fitted.rewrites.recomputed_layers
        some = replace(recipe, recompute_layers=max(counts))
        is_all = counts == fitted.recomputing(recipe.recompute).rewrites.recomputed_layers
        return recipe if is_all or self.objection(some) else some

    def _may_keep_pins(self, recipe: Recipe) -> bool:
        """A quick look at the pinned nodes alone. Gradients and updates depend on more than these
        degrees, so they are left to `table`."""
        factored, pinned = self._factored, self._planner.pinned
        limits = recipe_limits(factored, recipe) if pinned else ()
        return all(
            any(
                choice.strategy == pinned[node.name]
                for choice in choices_within(
                    factoring, recipe.mesh, [True] * len(node.inputs), limit
                )
            )
            for node, factoring, limit in zip(
                factored.graph.nodes, factored.factorings, limits, strict=False
            )
            if node.name in pinned and node.origin.phase == Phase.FORWARD
        )

    def micro_batches(self, recipe: Recipe) -> int:
        return self._planner.rows // (recipe.degrees[0] * (recipe.micro_batch or 1))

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
        if recipe.ep > 1 and not self.experts:
            return f"ep={recipe.ep} deals out experts, but the model has none"
        if dp % recipe.ep:
            return f"ep={recipe.ep} groups data-parallel ranks, so it must divide dp={dp}"
        if recipe.ep > min(self.experts, default=1):
            return f"ep={recipe.ep} is more than the {min(self.experts)} experts of a layer"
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
        if chunks > self._planner.most_chunks:
            return f"the model cannot be cut into {chunks} parts"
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
        return cause and f"{bounds.framework} cannot express it, since {cause}"

    def objection(self, recipe: Recipe) -> str | None:
        """Why the framework that the search is for cannot follow a recipe, if it cannot."""
        if self._bounds.framework is None:
            return None
        sizes = self.micro_batches(recipe), self.positions, self._inner_sizes, self.experts
        return OBJECTIONS[self._bounds.framework](recipe, Step(self._bounds.optimizer, *sizes))

    def rewrites(self, recipe: Recipe) -> Rewrites:
        passes = ["shard-optimizer"] if recipe.zero else []
        plain = "gpipe" if self._bounds.schedule == "gpipe" else "1f1b"
        return replace(
            self._planner.usual_rewrites(*passes),
            micro_batches=self.micro_batches(recipe),
            recompute=recipe.recompute,
            stages=recipe.pp,
            schedule="interleaved" if recipe.virtual > 1 else plain,
            virtual=max(recipe.virtual, 2),
            recipe=str(recipe),
        )

    def table(self, recipe: Recipe) -> Table:
        """Recipes that differ only in `virtual` and in recomputation share their shardings."""
        planner, plain = (
            self._planner,
            replace(recipe, virtual=1, recompute="none", recompute_layers=None),
        )
        if plain not in self.tables:
            rewrites = self.rewrites(plain)
            space = planner.space_for(rewrites, recipe.mesh, recipe)
            allowed = planner.within_pins(space, recipe_holding(space, recipe))
            if allowed is None:
                raise RecipeClash(f"--recipe '{recipe}': it contradicts a --pin.")
            self.tables[plain] = planner.table(space, Request(allowed, rewrites))
        return self.tables[plain]

    def _estimate(self, recipe: Recipe) -> Estimate:
        """Every chunk gets about as many layers, as in frameworks, if the model has layers."""
        table, rewrites = self.table(recipe), self.rewrites(recipe)
        if rewrites.chunks > len(table.blocks.layers or table.blocks.sequence):
            raise RecipeClash(f"--recipe '{recipe}': the model cannot be cut into so many parts.")
        if table.blocks.layers:
            plain = Estimate(table, rewrites, table.blocks.even_cuts(rewrites.chunks))
        else:
            plain = Estimate(table, rewrites).balanced()
        return plain.recomputing(recipe.recompute, recipe.recompute_layers or inf)

    def follow(self, recipe: Recipe) -> Candidate:
        try:
            return self._planner.candidate(self.estimate(self.completed(recipe)))
        except CannotCompile as failure:
            return failure.candidate


def check_recipes(planner: Planner) -> None:
    """Raise the clash of any of the user's recipes now, and not after other trials have run."""
    recipes, bounds = RecipePlanner(planner), planner.bounds
    for recipe in map(recipes.completed, bounds.recipes):
        planner.factored(recipes.rewrites(recipe))  # The rows may mix.
        if bounds.pins:
            recipes.table(recipe)
    if bounds.recipes_only and not (
        bounds.recipes or (recipes.layers > 1 and any(recipes.every()))
    ):
        raise OptionError(
            f"--for {bounds.framework} searches recipes, but none suits this search. A recipe "
            "needs a model with repeated layers, degrees that divide its batch, heads and "
            "positions, and an --optimizer that the framework has."
        )
