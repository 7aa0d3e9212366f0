"""What to try next. Optuna drives, by ask and tell, in a study that lives in memory.

Only finished trials reach the study on disk (see `storage/runs/optuna_study.py`), so duplicates,
proposals that were passed over and interrupted trials leave nothing there.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

import optuna
from optuna.trial import Trial, TrialState

from opgraph.errors import StrategyError
from shardtune.planner.bounds import over_limit
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.ranking import leading_plans, leading_recipes
from shardtune.planner.recipe_search import RecipeSearch
from shardtune.planner.samplers import (
    Params,
    ResumingTPESampler,
    direct,
    grid,
    guided,
    near_defaults,
    one_operator,
    solver_defaults,
)
from shardtune.storage.runs.trials import Record

_DRAWS = 4
"""Fresh proposals to draw for a guided trial, unless one is promising. More would take longer
than to run the trial."""
_LARGE_GRAPH = 3000
"""Nodes. From here on a proposal takes seconds to make, so only one is drawn for a trial."""
_PROMISING = 1.05
"""Within this factor of the best prediction, the model cannot tell plans apart."""
_UNTIMED_DOUBT = 0.12
"""By this share, kernel calls that no trial has timed have been seen to beat their prediction."""
_LEAST_GAIN = 0.015
"""A smaller gain could not be told from noise."""
_REPEATS = 30
"""Duplicates in a row after which a sampler counts as used up. If a tenth of its plans were still
new, so many would be unlikely."""
_WAITING = 8
"""Proposals that are kept for later trials. Each holds a compiled job."""
_PATIENCE = 8
"""With `--trials auto`, the search ends after this many proposals in a row that cannot win.
That is about one for each optional pass, and those are tried first."""
_EVERY_MESH_UP_TO = 8
"""With more devices, meshes are many and each takes seconds to solve. The solver's first plan is
then on the most promising one alone."""
_MESHES_SHARE = 0.2
"""Of the time that is left, how much may go into comparing meshes before that plan runs. The
rest is for trials, without which a search has no result."""
_CHANGES: tuple[Params, ...] = (
    {},
    {"comm_weight": 0.25},  # The solver does not know which collectives will be hidden.
    {"shard_gradients": True, "comm_weight": 0.25},
    {"shard_weights": True},
    {"concat-matmul": True},
    {"bucket_kib": 32768},
)
"""What is tried first near the best recipe. With no change, the solver may shard less state."""

logger = logging.getLogger(__name__)
Sampler = Callable[[Trial, Planner], Candidate]


@dataclass(frozen=True)
class Proposal:
    """A compiled plan to try next, and where it came from."""

    origin: str
    candidate: Candidate
    trial: Trial | None = None
    is_required: bool = False
    """A baseline or a user's recipe, which is tried even if it cannot win."""


class Study:
    """Proposes the plans of a search in turn, and tells Optuna what they cost."""

    def __init__(
        self,
        planner: Planner,
        sampler: str,
        seed: int,
        history: Sequence[Record],
        stops_early: bool = False,
    ) -> None:
        """With `stops_early`, it proposes only plans that may win, and ends when it finds none."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._planner, self._kind = planner, sampler
        self.deadline = float("inf")
        """On the monotonic clock. No more proposals are drawn after it."""
        # The sampler's state is not stored. A new seed keeps it from repeating itself on resuming.
        seed = (seed + 7919 * len(history)) % 2**32
        self._random = optuna.samplers.RandomSampler(seed)
        tpe = ResumingTPESampler(history, seed, n_startup_trials=8)
        self._study = optuna.create_study(sampler=tpe if sampler == "tpe" else self._random)
        self._study.add_trials(record.as_trial() for record in history if record.params)
        self._seen = {record.key for record in history}
        self._done = {record.row["origin"] for record in history}
        self._earlier_recipes = [record.row.get("recipe") for record in history]
        self._waiting: list[Proposal] = []
        self._best: Candidate | None = None
        self._best_tried: Candidate | None = None
        predicted = (each.value for each in history if each.row["status"] == "predicted")
        self._earlier_seconds = min(filter(None, predicted), default=inf) / 1e3
        self._stops_early = stops_early
        self.why_ended = "no untried plan was left"
        self._proposals = self._propose()
        self._prepared: Proposal | None = None

    def prepare(self) -> None:
        """Make the next proposal ahead of `ask`, without the results of the trials under way."""
        self._prepared = self._prepared or next(self._proposals, None)

    def ask(self) -> Proposal | None:
        """A plan that has not been tried, or None when there is none left to try."""
        hopeless: list[Candidate] = []
        while len(hopeless) < _PATIENCE:
            self.prepare()
            proposal, self._prepared = self._prepared, None
            if not (proposal and self._stops_early) or self._is_worth_trying(proposal):
                return proposal
            hopeless.append(proposal.candidate)
            self._pass_over(proposal)
        self.why_ended = self._why_none_may_win(hopeless)
        return None

    def _is_worth_trying(self, proposal: Proposal) -> bool:
        return proposal.is_required or self._may_win(proposal.candidate)

    def add_tried(self, candidate: Candidate) -> None:
        """Note a plan that has run and fits, as the one to beat if it is the best."""
        self._best_tried = min(self._best_tried or candidate, candidate, key=self._planner.rating)

    @property
    def _seconds_to_beat(self) -> float:
        """By today's predictions, so that the machine's drift does not matter."""
        tried = self._planner.rating(self._best_tried)[1] if self._best_tried else inf
        return min(tried, self._earlier_seconds)

    def _at_best(self, candidate: Candidate) -> tuple[float, float]:
        """Its bytes above the memory limit, and the least seconds that it is likely to take."""
        excess, seconds = self._planner.rating(candidate)
        corrections = self._planner.cost.corrections
        untimed = corrections.untimed_share(candidate.costs) if corrections.has_timed_calls else 0
        return excess, seconds * (1 - _UNTIMED_DOUBT * untimed)

    def _may_win(self, candidate: Candidate) -> bool:
        """Until a plan fits, every plan may win."""
        seconds = self._seconds_to_beat * (1 - _LEAST_GAIN)
        return seconds == inf or self._at_best(candidate) < (0, seconds)

    def _why_none_may_win(self, candidates: Sequence[Candidate]) -> str:
        excess, seconds = min(map(self._planner.rating, candidates))
        said = f"none of {len(candidates)} more plans"
        if excess:
            return f"{said} was predicted to fit in memory"
        share = seconds / (self._seconds_to_beat or 1)
        return (
            f"{said} was likely to be {_LEAST_GAIN:.1%} faster than the best so far. The fastest "
            f"of them was predicted to take {share:.2f} of its time"
        )

    def tell(self, proposal: Proposal, record: Record) -> None:
        if record.value is not None and not record.excess_bytes:
            self.add_tried(proposal.candidate)
        if proposal.trial:
            self._finish(proposal.trial, record.value, record.excess_bytes)

    def _finish(self, trial: Trial, value: float | None, excess_bytes: float = 0) -> None:
        trial.set_constraint("memory", excess_bytes)
        self._study.tell(trial, value, TrialState.FAIL if value is None else TrialState.COMPLETE)

    def _propose(self) -> Iterator[Proposal]:
        planner, search = self._planner, RecipeSearch(self._planner)
        for recipe in planner.bounds.recipes:
            if (text := str(search.recipes.completed(recipe))) in self._earlier_recipes:
                self._earlier_recipes.remove(text)
                continue
            self._is_fresh(given := search.recipes.follow(recipe))
            yield Proposal("recipe", given, is_required=True)
        if planner.bounds.recipes_only:
            yield from self._required(leading_recipes(planner, search))
            self.why_ended = "no other recipe is faster"
            if not self._stops_early:
                yield from self._fresh(search.ranked())
            return
        yield from self._baselines(search)
        if planner.prices_by_blocks:
            yield from self._required(leading_plans(planner, search))
        best = self._best if planner.prices_by_blocks and self._kind == "tpe" else None
        if best and best.plan.devices > 1 and not planner.rating(best)[0]:
            if self._stops_early:
                self.why_ended = "no other recipe is faster, and the solver has refined the best"
                return
            yield from self._near(best, search)
        else:
            yield from self._on_every_mesh(search)
        self._study.sampler = self._random  # TPE is slow and blind among so many parameters
        for sampler in {"tpe": (one_operator, direct), "random": (direct,), "grid": ()}[self._kind]:
            while proposal := self._draw_fresh(sampler):
                yield proposal
        planner.starts = {}
        for params in grid(planner):
            if time.monotonic() > self.deadline:
                return
            if proposal := self._draw(direct, params):
                yield proposal

    def _baselines(self, search: RecipeSearch) -> Iterator[Proposal]:
        """Of a deep model that is only predicted, one that cannot fit is not worth its time."""
        planner = self._planner
        for origin, make in (("single", planner.single), ("data_parallel", planner.data_parallel)):
            if origin in self._done:
                continue
            if (
                planner.prices_by_blocks
                and search.recipes.lower_bounds.state_bytes() > planner.memory.aim
            ):
                continue
            candidate = self._unless_ruled_out(make)
            if candidate and self._is_fresh(candidate):
                yield Proposal(origin, candidate, is_required=True)

    def _required(self, plans: Iterable[tuple[str, Candidate]]) -> Iterator[Proposal]:
        for origin, candidate in plans:
            if self._is_fresh(candidate):
                yield Proposal(origin, candidate, is_required=True)

    def _fresh(self, recipes: Iterable[Candidate]) -> Iterator[Proposal]:
        return (Proposal("recipe", candidate) for candidate in filter(self._is_fresh, recipes))

    def _near(self, best: Candidate, search: RecipeSearch) -> Iterator[Proposal]:
        """For a deep model whose plans are only predicted. Recipes have found where to look.

        To price a plan is all that a trial does here, so none is passed over.
        """
        planner, rewrites = self._planner, best.plan.rewrites
        name = rewrites.recipe or f"{best.plan.mesh} in {rewrites.stages} stages"
        planner.starts = {name: best.plan}
        start, others = near_defaults(planner, name), self._fresh(search.ranked())
        for change in _CHANGES:
            yield from islice(others, 1)
            yield from filter(None, [self._draw(guided, start | change)])
        while proposal := self._draw_fresh(guided):
            yield proposal
            yield from islice(others, 1)

    def _on_every_mesh(self, search: RecipeSearch) -> Iterator[Proposal]:
        """The solver's optimum, the best recipes, and then the likeliest of Optuna's proposals."""
        planner, bounds = self._planner, self._planner.bounds
        few = bounds.devices <= _EVERY_MESH_UP_TO
        optima = [solver_defaults(planner, mesh) for mesh in planner.meshes]
        best = self._solve(optima if few else optima[:1])
        if best and not best.error and planner.stage_counts[1:]:
            excess, seconds = planner.rating(min(best, self._best or best, key=planner.rating))
            least = search.recipes.lower_bounds.with_stages
            planner.promising_stages = counts = [
                count
                for count in planner.stage_counts[1:]
                if excess or least(count, bounds.devices) < seconds / _PROMISING
                if count < bounds.devices or not bounds.passes.get("shard-optimizer")
                if not over_limit(count, count, 1) and planner.meshes_for(count)
            ]
            tried = dict.fromkeys(counts[:1] + counts[len(counts) // 2 :][:1] + counts[-1:] * few)
            pipelines = [solver_defaults(planner, planner.meshes_for(n)[0]) for n in tried]
            best = min(best, self._solve(pipelines if few else []) or best, key=planner.rating)
            optima += pipelines
        is_new = best and self._waiting and self._promise(self._waiting[0]) <= planner.rating(best)
        has_recipes = search.recipes.layers > 1 or not bounds.is_measured
        has_recipes = has_recipes and "sampled" not in self._done and bounds.devices > 1
        if has_recipes and best and planner.rating(best)[0]:
            # A search of few trials must not end without a plan while a recipe fits.
            for proposal in self._fresh(islice(search.ranked(), 1)):
                yield replace(proposal, is_required=True)
        if is_new and self._done <= {"single", "data_parallel", "recipe", "balanced"}:
            yield replace(self._waiting.pop(0), origin="solver", is_required=True)
        if has_recipes:
            yield from self._required(leading_recipes(planner, search))
        if self._kind == "tpe":
            yield from self._guided(best, optima)
            while self._waiting:
                yield self._waiting.pop(0)
        while self._waiting:
            self._pass_over(self._waiting.pop())

    def _solve(self, optima: list[Params]) -> Candidate | None:
        """Queue the optimum of each mesh. The best of them may be a plan that was tried already."""
        found: list[Candidate] = []

        def noting(trial: Trial, planner: Planner) -> Candidate:
            found.append(guided(trial, planner))
            return found[-1]

        start = time.monotonic()
        for params in optima:
            self._waiting += filter(None, [self._draw(noting, params)])
            if time.monotonic() - start > _MESHES_SHARE * (self.deadline - start):
                break
        self._waiting.sort(key=self._promise)
        return min(found, key=self._planner.rating, default=None)

    def _guided(self, best: Candidate | None, optima: list[Params]) -> Iterator[Proposal]:
        """First each pass switched on its own, then Optuna's choices; the likeliest go first."""
        start = solver_defaults(self._planner, best.plan.mesh if best else self._planner.meshes[0])
        switched = [{**start, name: not start[name]} for name in self._planner.free_passes]
        for params in (*switched, *optima):
            if time.monotonic() < self.deadline and (proposal := self._draw(guided, params)):
                self._waiting.append(proposal)
        while True:
            is_costly = self._stops_early or self._planner.node_count >= _LARGE_GRAPH
            for _ in range(1 if is_costly else _DRAWS):
                if any(map(self._is_promising, self._waiting)):
                    break
                if not (proposal := self._draw_fresh(guided)):
                    return
                self._waiting.append(proposal)
            self._waiting.sort(key=lambda each: self._at_best(each.candidate))
            yield self._waiting.pop(0)
            while len(self._waiting) > _WAITING:
                self._pass_over(self._waiting.pop())

    def _pass_over(self, proposal: Proposal) -> None:
        """Steer the sampler with the prediction. It is never stored or shown."""
        self._seen.remove(proposal.candidate.key)
        if proposal.trial:
            excess, seconds = self._promise(proposal)
            self._finish(proposal.trial, seconds * 1e3, excess)

    def _promise(self, proposal: Proposal) -> tuple[float, float]:
        return self._planner.rating(proposal.candidate)

    def _is_promising(self, proposal: Proposal) -> bool:
        if self._planner.cost.corrections.has_timed_calls:
            return self._may_win(proposal.candidate)
        excess, seconds = self._planner.rating(self._best or proposal.candidate)
        return self._promise(proposal) <= (excess, seconds * _PROMISING)

    def _is_fresh(self, candidate: Candidate) -> bool:
        self._best = min(self._best or candidate, candidate, key=self._planner.rating)
        fresh = candidate.key not in self._seen
        self._seen.add(candidate.key)
        return fresh

    def _unless_ruled_out(self, make: Callable[[], Candidate | None]) -> Candidate | None:
        try:
            return make()
        except StrategyError as error:
            logger.info("a plan is ruled out: %s", error)
            return None

    def _draw(self, sampler: Sampler, params: Params | None = None) -> Proposal | None:
        """A proposal, or None if it turns out to be a plan that was already proposed."""
        if params:
            self._study.enqueue_trial(params)
        trial = self._study.ask()
        candidate = self._unless_ruled_out(lambda: sampler(trial, self._planner))
        if candidate and self._is_fresh(candidate):
            return Proposal("sampled", candidate, trial)
        # TPE ignores a failed trial. Told the old value, it would propose the same plan for ever.
        self._finish(trial, None)
        return None

    def _draw_fresh(self, sampler: Sampler) -> Proposal | None:
        for _ in range(_REPEATS):
            if time.monotonic() > self.deadline:
                break
            if proposal := self._draw(sampler):
                return proposal
        return None
