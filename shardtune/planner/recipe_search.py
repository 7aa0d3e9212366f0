"""The outer search: every recipe, from the fastest that fits on, by branch and bound.

A recipe waits in a queue under a lower bound on its time. When it comes first, it is looked at more
closely, which raises its bound: its row of the table is made, then its pipeline is cut and its
recomputation chosen, and then its schedule is played. So a recipe that comes first with its real
price is the best, and most recipes never get a row.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice
from math import inf

from opgraph.deadline import check_deadline
from opgraph.errors import StrategyError
from passes.graph.micro_batch import MixesRows
from shardtune.planner.estimate import Estimate
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.recipes import RecipeClash, RecipePlanner
from shardtune.planner.table import CannotCompile
from strategy.recipe import Recipe

_TOLERANCE = 0.003
"""A recipe is not priced if it could gain no more than this share. Many differ by less."""
_TABLE_ERROR = 0.03
"""By this share a pipeline's compiled job may be faster than the table says."""
_MOST_MEASURED_TABLES = 8
"""Where trials are measured, they decide, and the prices are too rough to be worth more rows."""
_MOST_BALANCED_TABLES = 2
"""Balancing gains a few percent, so it looks mostly at the recipes that were near the best."""
_MOST_BALANCED_VIRTUAL = 8
"""Each count needs cuts of its own, and more chunks than these balance a stage no better."""

_Entry = tuple[float, "Candidate | Callable[[], Iterable[_Entry]]"]
"""A lower bound in seconds, with a priced plan or with what looks at it more closely."""


class RecipeSearch:
    def __init__(self, planner: Planner, slack: float = 0.0) -> None:
        """With `slack`, fewer recipes are priced, and the first may be that share off the best."""
        self._planner, self.recipes, self._slack = planner, RecipePlanner(planner), slack
        self._mixes_rows = False

    @cached_property
    def every(self) -> list[Recipe]:
        return list(self.recipes.every())

    def ranked(self, among: Callable[[Recipe], bool] = lambda recipe: True) -> Iterator[Candidate]:
        """The recipes that fit, from the fastest on. Each recomputes as few layers as it must."""
        return self._best_first(filter(among, self.every), True, inf)

    def balanced(self, seconds: float) -> Iterator[Candidate]:
        """The pipelines under `seconds` that are recipes, but for cuts and recomputation that suit
        each stage."""
        return self._best_first((each for each in self.every if each.pp > 1), False, seconds)

    def smallest(self, among: Callable[[Recipe], bool] = lambda recipe: True) -> Candidate | None:
        """For when none fits: the recipe with the least bound on its memory, recomputing all."""
        policy, bounds = self._planner.policies()[-1], self.recipes.lower_bounds
        for recipe in sorted(filter(among, self.every), key=lambda each: bounds.of(each).peak):
            full = replace(recipe, recompute=policy)
            if self._table_exists(recipe) and not self.recipes.objection(full):
                least = next(self.recipes.interleavings(full), None)
                if least:
                    return self.recipes.follow(least)
        return None

    def _best_first(
        self, recipes: Iterable[Recipe], even: bool, below: float
    ) -> Iterator[Candidate]:
        order, queue = count(), list[tuple[float, int, object]]()
        tables = self.recipes.tables
        most = _MOST_MEASURED_TABLES if self._planner.bounds.is_measured else inf
        most_tables = len(tables) + (most if even else _MOST_BALANCED_TABLES)

        def add(entries: Iterable[_Entry], floor: float) -> None:
            for seconds, entry in entries:
                if seconds < below:
                    is_priced = isinstance(entry, Candidate)
                    key = seconds * (1 - _TOLERANCE) if is_priced else max(seconds, floor)
                    heapq.heappush(queue, (key, next(order), entry))

        def opening(recipe: Recipe, bound: float) -> Iterator[_Entry]:
            """Recipes that were priced meanwhile may have raised its bound."""
            raised = self._bound(recipe, even)
            if raised > bound:
                yield raised, partial(opening, recipe, raised)
            elif (recipe in tables or len(tables) < most_tables) and self._table_exists(recipe):
                yield from self._pipelines(recipe, even)

        bounds = ((self._bound(recipe, even), recipe) for recipe in recipes)
        add(((bound, partial(opening, recipe, bound)) for bound, recipe in bounds), 0)
        while queue:
            check_deadline()
            key, _, entry = heapq.heappop(queue)
            if isinstance(entry, Candidate):
                yield entry
            elif callable(entry):
                add(entry(), key)

    def _bound(self, recipe: Recipe, even: bool) -> float:
        """Infinite if no policy for recomputation can make it fit."""
        bounds = self.recipes.lower_bounds
        if bounds.resident(recipe) > self._planner.aim:
            return inf
        bound, policies = bounds.of(recipe), self._planner.policies()
        if even and min(bound.peak, bound.recomputed_peak) > self._planner.aim:
            return inf
        excess = bound.peak - self._planner.aim
        extra = min(bounds.recomputing(recipe, policy, excess, even) for policy in policies)
        return ((bound.seconds if even else bound.balanced_seconds) + extra) * (1 + self._slack)

    def _table_exists(self, recipe: Recipe) -> bool:
        """A recipe may contradict a pin, and the model may not allow micro-batches."""
        if self._mixes_rows and self.recipes.micro_batches(recipe) > 1:
            return False
        try:
            self.recipes.table(recipe).row("none")
        except MixesRows:
            self._mixes_rows = True
            return False
        except (RecipeClash, StrategyError, CannotCompile):
            return False
        self.recipes.lower_bounds.learn(recipe, self.recipes.table(recipe))
        return True

    def _pipelines(self, recipe: Recipe, even: bool) -> Iterator[_Entry]:
        """An entry for each number of chunks in a stage."""
        most = None if even else _MOST_BALANCED_VIRTUAL
        for each in islice(self.recipes.interleavings(recipe), most):
            plain = self.recipes.estimate(each)
            if not even:
                plain = replace(plain, rewrites=replace(plain.rewrites, recipe="")).balanced()
            yield (
                plain.least_seconds * self._doubt(each),
                partial(self._policies, each, plain, even),
            )

    def _policies(self, recipe: Recipe, plain: Estimate, even: bool) -> Iterator[_Entry]:
        """Recomputation only adds time, so it is tried only if the plan needs it."""
        planner, doubt = self._planner, self._doubt(recipe)
        excess = plain.peak_bytes - planner.aim
        if excess <= 0 and planner.policies()[0] == "none":
            yield from self._played(recipe, plain, even)
            return
        for policy in planner.policies():
            extra = self.recipes.lower_bounds.recomputing(recipe, policy, excess, even)
            each = replace(recipe, recompute=policy)
            yield (plain.least_seconds + extra) * doubt, partial(self._fitted, each, plain, even)

    def _fitted(self, recipe: Recipe, plain: Estimate, even: bool) -> Iterator[_Entry]:
        planner = self._planner
        estimate = planner.fitted(plain, recipe.recompute, alike=even)
        if even:
            counts, most = (
                each.rewrites.recomputed_layers
                for each in (estimate, plain.recomputing(recipe.recompute))
            )
            some = replace(recipe, recompute_layers=max(counts))
            if counts != most and not self.recipes.objection(some):
                recipe = some
            estimate = self.recipes.estimate(recipe)
        if estimate.peak_bytes <= planner.aim:
            seconds = estimate.least_seconds * self._doubt(recipe)
            yield seconds, partial(self._played, recipe, estimate, even)

    def _played(self, recipe: Recipe, estimate: Estimate, even: bool) -> Iterator[_Entry]:
        def priced() -> Iterator[_Entry]:
            candidate = self._planner.candidate(estimate)
            excess, seconds = self._planner.rating(candidate)
            if not excess:
                yield seconds, candidate

        if not (even and self.recipes.objection(recipe)):
            seconds = estimate.simulation.step * self._doubt(recipe)
            yield seconds * (1 - _TOLERANCE), priced

    def _doubt(self, recipe: Recipe) -> float:
        """A short model's trial is priced by its compiled job, and not by the table."""
        is_compiled = recipe.pp > 1 and not (
            self._planner.repeats or self._planner.bounds.is_measured
        )
        return 1 - _TABLE_ERROR if is_compiled else 1.0
