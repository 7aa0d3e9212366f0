"""Finds the best recipe, by pricing the few that guesses say could be the best.

Recipes with the same degrees form a *family*. Each priced recipe shows how far the guesses are off
for its family, and corrects them. A family that has not been priced gets the benefit of the doubt.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import ceil, inf
from statistics import median
from typing import NamedTuple

from opgraph.errors import OptionError, StrategyError
from opgraph.training.recompute import POLICIES
from passes.graph.micro_batch import MixesRows
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.recipe_guesses import Guess, Guesser, Saving
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.stages import over_limit
from strategy.cost.hardware import MAX_MICRO_BATCHES
from strategy.plan import Rewrites
from strategy.recipe import Recipe

_MOST_PRICED = 10
_MOST_VIRTUAL = 8
_MOST_TENSOR, _MOST_CONTEXT = 16, 64
_DOUBT = 0.97
"""A family that has not been priced may beat its corrected guess by this factor."""
_GAIN = 0.995
"""Recipes are priced for as long as one may take less than this share of the best one's time."""
_MARGIN = 0.99
"""The share of the memory limit at which the amount of recomputation aims."""

Family = tuple[int, ...]


class _Option(NamedTuple):
    """A recipe with its corrected guess. Options sort from best to worst."""

    excess: float
    seconds: float
    number: int
    recipe: Recipe
    peak: float


def _divisors(number: int, most: float = inf) -> list[int]:
    return [each for each in range(1, int(min(number, most)) + 1) if number % each == 0]


def _family(recipe: Recipe) -> Family:
    return *recipe.degrees, recipe.pp


class RecipeSearch:
    """Prices the recipes that the search's options allow, the most promising first."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._bounds = planner, planner.bounds
        self._priced: set[Recipe] = set()
        self._errors: dict[Family, tuple[float, float]] = {}
        """The priced time and peak of a family's latest recipe, each over its guess."""

    def __bool__(self) -> bool:
        """Whether the model has repeated layers, and any recipe suits it."""
        return bool(self._guesses)

    def best(self) -> list[Candidate]:
        """The recipes that were priced in looking for the best, which comes first."""
        found: list[Candidate] = []
        most = min(_MOST_PRICED, 2 * self._bounds.devices.bit_length() - 1)
        for _ in range(most):
            best = min(map(self._planner.rating, found), default=(inf, inf))
            option = self._most_promising()
            if not option or (not best[0] and option[:2] >= (0, _GAIN * best[1])):
                break
            found += filter(None, [self._price(option)])
        return sorted(found, key=self._planner.rating)

    def other_families(self) -> Iterator[Candidate]:
        """The most promising recipe of each family that has not been priced, if it may fit."""
        while (option := self._most_promising(without=self._errors)) and not option.excess:
            yield from filter(None, [self._price(option)])

    def others(self) -> Iterator[Candidate]:
        while option := self._most_promising():
            yield from filter(None, [self._price(option)])

    @cached_property
    def _recipes(self) -> RecipePlanner:
        return RecipePlanner(self._planner)

    @cached_property
    def _usual(self) -> Rewrites:
        return self._recipes.rewrites(Recipe(dp=1, micro_batch=self._planner.rows))

    @cached_property
    def _guesser(self) -> Guesser:
        space = self._planner.space_for(self._usual, (1,))
        return Guesser(space, self._usual, self._bounds.devices, self._planner.rows)

    @cached_property
    def _guesses(self) -> dict[Recipe, Guess]:
        recipes = self._every_recipe() if self._recipes.layers > 1 else ()
        return {recipe: self._guesser.guess(recipe) for recipe in recipes}

    @cached_property
    def _savings(self) -> dict[str, Saving]:
        """For each policy that the search may use."""
        given, is_useful = self._bounds.recompute, self._bounds.memory_limit is not None
        policies = [given] if given else POLICIES if is_useful else ()
        return {
            policy: self._guesser.saving(replace(self._usual, recompute=policy))
            for policy in policies
            if policy != "none" and self._planner.is_training
        }

    def _every_recipe(self) -> Iterator[Recipe]:
        """Without recomputation, which is added as the memory limit needs it."""
        bounds, rows, model = self._bounds, self._planner.rows, self._recipes
        levels: Sequence[int] = range(4) if self._planner.is_training else (0, 3)
        if self._planner.is_training and bounds.passes["shard-optimizer"] is not None:
            levels = (1, 2, 3) if bounds.passes["shard-optimizer"] else (0,)
        for dp, cp, tp, pp in self._families():
            may_cut = bounds.memory_limit or pp > 1
            counts = _divisors(rows // dp, MAX_MICRO_BATCHES) if may_cut else [1]
            if bounds.micro_batches:
                counts = [bounds.micro_batches] * (rows // dp % bounds.micro_batches == 0)
            fewest = 2 if bounds.schedule == "interleaved" and pp > 1 else 1
            may_interleave = pp > 1 and bounds.schedule in (None, "interleaved")
            most = min(_MOST_VIRTUAL, model.layers // pp) if may_interleave else 1
            sp = tp > 1 and model.positions % (cp * tp) == 0
            for zero, count, virtual in product(levels, counts, range(fewest, most + 1)):
                is_distinct = (dp * cp > 1 or zero == levels[0]) and (zero != 2 or count > 1)
                is_allowed = not over_limit(pp, pp * virtual, count)
                if is_distinct and is_allowed and (virtual == 1 or count % pp == 0):
                    yield Recipe(dp, tp, pp, cp, zero, sp, rows // (dp * count), virtual)

    def _families(self) -> Iterator[Family]:
        bounds, model = self._bounds, self._recipes
        for pp in [bounds.stages] if bounds.stages else _divisors(bounds.devices, model.layers):
            for tp in _divisors(bounds.devices // pp, _MOST_TENSOR):
                for cp in _divisors(bounds.devices // (pp * tp), _MOST_CONTEXT):
                    dp = bounds.devices // (pp * tp * cp)
                    parts = (self._planner.rows % dp, model.positions % cp, pp > model.layers)
                    if not any(parts) and not any(heads % tp for heads in model.heads):
                        yield dp, cp, tp, pp

    def _corrections(self, family: Family) -> tuple[float, float]:
        if family in self._errors or not self._errors:
            return self._errors.get(family, (1.0, 1.0))
        times, peaks = zip(*self._errors.values(), strict=True)
        return _DOUBT * median(times), median(peaks)

    def _most_promising(self, without: Container[Family] = ()) -> _Option | None:
        families = {family: self._corrections(family) for family in map(_family, self._guesses)}
        limit, best = self._bounds.memory_limit or inf, None
        for number, (recipe, guess) in enumerate(self._guesses.items()):
            slower, larger = families[_family(recipe)]
            if _family(recipe) in without or (best and best[:2] <= (0, slower * guess.seconds)):
                continue
            for each, seconds, peak in self._with_recomputation(recipe, guess, limit / larger):
                option = _Option(
                    max(0, larger * peak - limit), slower * seconds, number, each, peak
                )
                is_better = not best or option[:3] < best[:3]
                if is_better and each not in self._priced and not self._recipes.objection(each):
                    best = option
        return best

    def _with_recomputation(
        self, recipe: Recipe, guess: Guess, limit: float
    ) -> Iterator[tuple[Recipe, float, float]]:
        """The recipe under each policy, for as few layers as fit, with its time and its peak."""
        if not self._bounds.recompute or not self._savings:
            yield recipe, guess.seconds, guess.peak
            if guess.peak <= limit and recipe not in self._priced:
                return
        layers = ceil(self._recipes.layers / recipe.pp)
        for policy, saving in self._savings.items():
            if spared := saving.nbytes * guess.share_of_saved:
                needed = (guess.peak - _MARGIN * limit) / spared if limit < inf else 1
                least = min(max(1, ceil(needed * layers)), layers)
                for count in dict.fromkeys((least, layers)):
                    share, some = count / layers, count if count < layers else None
                    yield (
                        replace(recipe, recompute=policy, recompute_layers=some),
                        guess.seconds + share * saving.seconds * guess.share_of_work,
                        guess.peak - share * spared,
                    )

    def _price(self, option: _Option) -> Candidate | None:
        """None if the recipe cannot be followed. Those like it are then ruled out too."""
        recipe, family, rows = option.recipe, _family(option.recipe), self._planner.rows
        self._priced.add(recipe)
        try:
            candidate = self._recipes.follow(recipe)
        except MixesRows:
            whole = (each for each in self._guesses if each.micro_batch == rows // each.degrees[0])
            self._guesses = {each: self._guesses[each] for each in whole}
            return None
        except (OptionError, StrategyError):
            candidate = None
        if not candidate or candidate.error:
            self._guesses = {r: guess for r, guess in self._guesses.items() if _family(r) != family}
            return candidate
        guessed = option.seconds / self._corrections(family)[0]
        seconds = self._planner.rating(candidate)[1]
        self._errors[family] = seconds / guessed, candidate.peak_bytes / option.peak
        return candidate


def check_recipes(planner: Planner) -> None:
    """Raise the clash of any of the user's recipes now, and not after other trials have run."""
    for recipe in planner.bounds.recipes:
        recipes = RecipePlanner(planner)
        planner.factored(recipes.rewrites(recipes.completed(recipe)))  # The rows may mix.
        if planner.bounds.pins or not recipes.layers:
            recipes.follow(recipe)
    if planner.bounds.recipes_only and not (planner.bounds.recipes or RecipeSearch(planner)):
        raise OptionError(
            "--for megatron searches recipes, but none suits this search. A recipe needs a model "
            "with repeated layers, and degrees that divide its batch, heads and positions."
        )
