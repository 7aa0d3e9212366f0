"""What to try next. Optuna drives, by ask and tell, in a study that lives in memory.

Only finished trials reach the study on disk (see `optuna_study.py`), so duplicates, proposals
that were passed over and interrupted trials leave nothing there.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import optuna
from optuna.trial import Trial, TrialState

from opgraph.errors import StrategyError
from shardtune.planner.best_recipe import RecipeSearch
from shardtune.planner.planner import Planner
from shardtune.planner.predict import Candidate
from shardtune.planner.prospects import Prospects
from shardtune.planner.recipes import RecipePlanner
from shardtune.planner.resuming import ResumingTPESampler
from shardtune.planner.samplers import (
    Params,
    direct,
    grid,
    guided,
    near_defaults,
    nudged,
    solver_defaults,
)
from shardtune.storage.runs.trials import Record
from strategy.plan import Plan

_DRAWS = 4
"""Fresh proposals to draw for a guided trial, unless one is promising."""
_LARGE_GRAPH = 3000
"""Nodes. From here on a proposal takes seconds to make, so only one is drawn for a trial."""
_PROMISING = 1.05
"""Within this factor of the best prediction, the model cannot tell plans apart."""
_REPEATS = 30
"""Duplicates in a row after which a sampler counts as used up."""
_WAITING = 8
_PATIENCE = 8
"""With `--trials auto`, the search ends after this many proposals in a row that cannot win."""
_EVERY_MESH_UP_TO = 8
"""With more devices, the solver's first plan is on the most promising mesh alone."""
_MESHES_SHARE = 0.2
"""Of the time that is left, how much may go into comparing meshes before that plan runs."""
_HOPELESS = 1.1
"""No plan is looked for near a recipe that is this much slower than the best one."""
_NEAR = 2
"""The recipes, each with another mesh or other stages, near which a deep model's trials stay."""
_CHANGES: tuple[Params, ...] = (
    {"comm_weight": 0.25},  # The solver does not know which collectives will be hidden.
    {"shard_gradients": True, "comm_weight": 0.25},
    {"shard_weights": True},
    {"concat-matmul": True},
    {"bucket_kib": 32768},
)
"""What is tried first there, after the solver's own optimum."""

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
        self.prospects = Prospects(planner)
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
        self.why_ended = self.prospects.why_none_may_win(hopeless)
        return None

    def _is_worth_trying(self, proposal: Proposal) -> bool:
        return proposal.is_required or self.prospects.may_win(proposal.candidate)

    def tell(self, proposal: Proposal, record: Record) -> None:
        if record.value is not None and not record.excess_bytes:
            self.prospects.add_tried(proposal.candidate)
        if proposal.trial:
            self._finish(proposal.trial, record.value, record.excess_bytes)

    def _finish(self, trial: Trial, value: float | None, excess_bytes: float = 0) -> None:
        trial.set_constraint("memory", excess_bytes)
        self._study.tell(trial, value, TrialState.FAIL if value is None else TrialState.COMPLETE)

    def _propose(self) -> Iterator[Proposal]:
        planner = self._planner
        for recipe in planner.bounds.recipes:
            if (text := str(RecipePlanner(planner).completed(recipe))) in self._earlier_recipes:
                self._earlier_recipes.remove(text)
                continue
            self._is_fresh(given := RecipePlanner(planner).follow(recipe))
            yield Proposal("recipe", given, is_required=True)
        recipes = RecipeSearch(planner)
        if planner.bounds.recipes_only:
            yield from self._fresh_recipes(
                chain(recipes.best(), recipes.other_families(), recipes.others())
            )
            return
        for origin, make in (("single", planner.single), ("data_parallel", planner.data_parallel)):
            candidate = None if origin in self._done else self._unless_ruled_out(make)
            if candidate and self._is_fresh(candidate):
                yield Proposal(origin, candidate, is_required=True)
        priced = recipes.best() if planner.is_deep else []
        if self._kind == "tpe" and priced and not planner.rating(priced[0])[0]:
            yield from self._near_recipes(recipes, priced)
        else:
            yield from self._on_every_mesh(lambda: priced or recipes.best())
        self._study.sampler = self._random  # TPE is slow and blind among so many parameters
        for sampler in {"tpe": (nudged, direct), "random": (direct,), "grid": ()}[self._kind]:
            while proposal := self._draw_fresh(sampler):
                yield proposal
        planner.near = {}
        for params in grid(planner):
            if time.monotonic() > self.deadline:
                return
            if proposal := self._draw(direct, params):
                yield proposal

    def _fresh_recipes(self, priced: Iterable[Candidate]) -> Iterator[Proposal]:
        """The first recipe of a run is a baseline."""
        for candidate in filter(self._is_fresh, priced):
            is_first = "recipe" not in self._done
            self._done.add("recipe")
            yield Proposal("recipe", candidate, is_required=is_first)

    @property
    def _lacks_solver(self) -> bool:
        return self._done <= {"single", "data_parallel", "recipe"}

    def _near_recipes(
        self, recipes: RecipeSearch, priced: Sequence[Candidate]
    ) -> Iterator[Proposal]:
        """For a deep model whose plans are only predicted. Recipes have found where to look.

        To price a plan is all that a trial does here, so none is passed over.
        """
        planner, frames = self._planner, dict[Hashable, Plan]()
        priced = [each for each in priced if not planner.rating(each)[0]]
        planner.seconds_to_beat = planner.rating(priced[0])[1]
        limit = _HOPELESS * planner.seconds_to_beat
        for plan in (each.plan for each in priced if planner.rating(each)[1] <= limit):
            frames.setdefault((plan.mesh, plan.rewrites.stages), plan)
        planner.near = {plan.rewrites.recipe: plan for plan in islice(frames.values(), _NEAR)}
        yield from self._fresh_recipes(priced[:1])
        start = near_defaults(planner, priced[0].plan)
        if self._lacks_solver and (proposal := self._draw(guided, start)):
            yield replace(proposal, origin="solver", is_required=True)
        yield from self._fresh_recipes(priced[1:])
        for change in _CHANGES:
            if proposal := self._draw(guided, start | change):
                yield proposal
        others = self._fresh_recipes(recipes.other_families())
        while proposal := self._draw_fresh(guided):
            yield proposal
            yield from islice(others, 1)

    def _on_every_mesh(self, recipes: Callable[[], list[Candidate]]) -> Iterator[Proposal]:
        """The solver's optimum, the best recipe, and then the likeliest of Optuna's proposals."""
        planner = self._planner
        few = planner.bounds.devices <= _EVERY_MESH_UP_TO
        optima = [solver_defaults(planner, mesh) for mesh in planner.meshes]
        best = self._solve(optima if few else optima[:1])
        if best:
            planner.screen_stages(min(best, self._best or best, key=planner.rating))
            counts = planner.promising_stages
            tried = dict.fromkeys(counts[:1] + counts[len(counts) // 2 :][:1] + counts[-1:] * few)
            pipelines = [solver_defaults(planner, planner.meshes_for(n)[0]) for n in tried]
            best = min(best, self._solve(pipelines if few else []) or best, key=planner.rating)
            optima += pipelines
        is_new = best and self._waiting and self._promise(self._waiting[0]) <= planner.rating(best)
        if is_new and self._lacks_solver:
            yield replace(self._waiting.pop(0), origin="solver", is_required=True)
        if "sampled" not in self._done and planner.bounds.devices > 1:
            yield from self._fresh_recipes(recipes()[:1])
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

    def _with_best_schedule(self, best: Candidate, start: Params) -> Params:
        """Queue `best` under the other schedules, and go on from one that is clearly faster.

        On a slow link 1F1B waits for each gradient's round trip, which GPipe hides.
        """
        other = self._solve([{**start, "schedule": name} for name in ("interleaved", "gpipe")])
        excess, seconds = self._planner.rating(best)
        if other and self._planner.rating(other) < (excess, seconds / _PROMISING):
            return {**start, "schedule": other.plan.rewrites.schedule}
        return start

    def _guided(self, best: Candidate | None, optima: list[Params]) -> Iterator[Proposal]:
        """First each pass switched on its own, then Optuna's choices; the likeliest go first."""
        start = solver_defaults(self._planner, best.plan.mesh if best else self._planner.meshes[0])
        is_free = start["stages"] > 1 and not self._planner.bounds.schedule
        if best and is_free and time.monotonic() < self.deadline:
            start = self._with_best_schedule(best, start)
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
            self._waiting.sort(key=lambda each: self.prospects.at_best(each.candidate))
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
            return self.prospects.may_win(proposal.candidate)
        excess, seconds = self._planner.rating(self._best or proposal.candidate)
        return self._promise(proposal) <= (excess, seconds * _PROMISING)

    def _is_fresh(self, candidate: Candidate) -> bool:
        self._best = min(self._best or candidate, candidate, key=self._planner.rating)
        if self._planner.near:
            self._planner.seconds_to_beat = self._planner.rating(self._best)[1]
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
