"""The outer search: every recipe, from the fastest that fits on, by branch and bound.

A recipe waits in a queue under a lower bound on its time. When it comes first, it is looked at more
closely, which raises its bound: its row of the table is made, then its recomputation is chosen, and
then its schedule is played. So a recipe that comes first with its real price is the best, and most
recipes never get a row.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from math import inf

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.errors import StrategyError
from passes.graph.micro_batch import MixesRows
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.recipes import RecipeClash, RecipePlanner
from shardtune.planner.table import CannotCompile
from strategy.recipe import Recipe

_TOLERANCE = 0.003
"""A recipe is not priced if it could gain no more than this share. Many differ by less."""
_TABLE_ERROR = 0.05
"""By this share a pipeline's compiled job may be faster than the table says."""
_MOST_MEASURED_TABLES = 8
"""Where trials are measured, they decide, and the prices are too rough to be worth more rows."""
_MOST_BALANCED_TABLES = 1
"""Balancing gains a few percent, so it looks mostly at the recipes that were near the best."""
_MOST_BALANCED_VIRTUAL = 8
"""Each count needs cuts of its own, and more chunks than these balance a stage no better."""

_Closer = Iterator["float | Candidate"]
"""Yields ever higher bounds on one recipe's seconds and then, if it fits, its plan."""


class RecipeSearch:
    def __init__(self, planner: Planner) -> None:
        self._planner, self.recipes = planner, RecipePlanner(planner)
        self._mixes_rows, self._learned = False, set[tuple[Recipe, str]]()
        self._latest_bounds = cache(lambda recipe, even: self._bounds([recipe], even)[0])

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

    def smallest(self) -> Candidate | None:
        """For when none fits: the recipe with the least bound on its memory, recomputing all."""
        policy, peaks = self._planner.memory.policies()[-1], dict[Recipe, float]()
        for group in self._by_stages(self.every):
            fewest = self.recipes.virtuals(group[0].pp)[0]
            found = (replace(each, virtual=fewest, recompute=policy) for each in group)
            peaks |= zip(found, self._bounds(group, True)[1][-1, :, 0].tolist(), strict=True)
        for recipe in sorted(peaks, key=peaks.__getitem__):
            if self.recipes.is_valid(recipe) and self._has_row(recipe, "none"):
                return self.recipes.follow(recipe)
        return None

    def _by_stages(self, recipes: Iterable[Recipe]) -> list[list[Recipe]]:
        groups = defaultdict(list)
        for recipe in recipes:
            groups[recipe.pp].append(recipe)
        return [group for pp, group in groups.items() if self.recipes.virtuals(pp)]

    def _bounds(self, recipes: list[Recipe], even: bool) -> tuple[np.ndarray, np.ndarray]:
        virtuals = self.recipes.virtuals(recipes[0].pp)[: None if even else _MOST_BALANCED_VIRTUAL]
        return self.recipes.lower_bounds.of(recipes, virtuals, self._planner.memory.aim, even)

    def _best_first(
        self, recipes: Iterable[Recipe], even: bool, below: float
    ) -> Iterator[Candidate]:
        order, queue = count(), list[tuple[float, int, _Closer | Candidate]]()
        most = _MOST_MEASURED_TABLES if self._planner.bounds.is_measured else inf
        most_tables = len(self.recipes.tables) + (most if even else _MOST_BALANCED_TABLES)
        for group in self._by_stages(recipes):
            bounds = self._bounds(group, even)[0]
            for policy, number, virtual in np.argwhere(bounds < below).tolist():
                closer = self._closer(group[number], (policy, 0, virtual), even, most_tables)
                queue.append((bounds.item(policy, number, virtual), next(order), closer))
        heapq.heapify(queue)
        while queue:
            check_deadline()
            key, _, entry = heapq.heappop(queue)
            if isinstance(entry, Candidate):
                yield entry
            elif isinstance(found := next(entry, inf), Candidate):
                excess, seconds = self._planner.rating(found)
                if not excess and seconds < below:
                    heapq.heappush(queue, (seconds * (1 - _TOLERANCE), next(order), found))
            elif found < below:
                heapq.heappush(queue, (max(key, found), next(order), entry))

    def _closer(self, recipe: Recipe, at: tuple[int, ...], even: bool, most: float) -> _Closer:
        """For the policy and the `virtual` at this place in the recipe's bounds."""
        planner, recipes = self._planner, self.recipes
        policy, virtual = recipes.policies[at[0]], recipes.virtuals(recipe.pp)[at[2]]
        # A short model's trial is priced by its compiled job, and not by the table.
        is_compiled = recipe.pp > 1 and not (planner.repeats or planner.bounds.is_measured)
        doubt = 1 - _TABLE_ERROR if is_compiled else 1

        def latest() -> Iterator[float]:
            """Each row that is compiled meanwhile may raise the bound."""
            learned = -1
            while learned < len(self._learned):
                learned = len(self._learned)
                yield self._latest_bounds(recipe, even)[at]

        yield from latest()
        own = replace(recipe, virtual=virtual)
        may_open = recipe in recipes.tables or len(recipes.tables) < most
        if not (may_open and recipes.is_valid(own) and self._has_row(recipe, "none")):
            return
        yield from latest()
        estimate = recipes.estimate(own)
        if not even:
            estimate = replace(estimate, rewrites=replace(estimate.rewrites, recipe="")).balanced()
        is_enough = (
            estimate.peak_bytes <= planner.memory.aim and "none" in planner.memory.policies()
        )
        if is_enough != (policy == "none"):
            return
        if policy != "none":
            yield estimate.least_seconds * doubt  # Recomputation only adds time.
            yield estimate.simulation.step * doubt
            yield from latest()
            if not self._has_row(recipe, policy):
                return
            yield from latest()
            estimate = planner.memory.fitted(estimate, policy, alike=even)
            if even:
                own = recipes.with_layers(replace(own, recompute=policy), estimate)
                estimate = recipes.estimate(own)
        if estimate.peak_bytes <= planner.memory.aim and not recipes.objection(own):
            yield estimate.least_seconds * doubt
            yield estimate.simulation.step * doubt * (1 - _TOLERANCE)
            yield planner.candidate(estimate)

    def _has_row(self, recipe: Recipe, policy: str) -> bool:
        """A recipe may contradict a pin, and the model may not allow micro-batches."""
        if self._mixes_rows and self.recipes.micro_batches(recipe) > 1:
            return False
        try:
            if (recipe, policy) not in self._learned:
                self.recipes.table(recipe).row(policy)
                self.recipes.lower_bounds.costs.learn(recipe, self.recipes.table(recipe), policy)
                self._learned.add((recipe, policy))
                self._latest_bounds.cache_clear()
        except MixesRows:
            self._mixes_rows = True
            return False
        except (RecipeClash, StrategyError, CannotCompile):
            return False
        return True
