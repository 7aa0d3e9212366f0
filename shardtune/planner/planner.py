"""Makes plans within what the user allows: graphs, meshes, passes, pins and the memory limit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import ceil, inf, prod
from typing import Any

from opgraph.ir.graph import Graph
from opgraph.training.recompute import POLICIES
from passes.depths import DeepModel
from passes.graph.micro_batch import MixesRows
from passes.variants import StepVariants
from shardtune.planner.fitting import Fitted, Fitter
from shardtune.planner.folded_space import FoldedSpace
from shardtune.planner.micro_batches import (
    best_count,
    best_pipeline_count,
    least_without_recomputing,
    rows_of,
    usual_counts,
)
from shardtune.planner.predict import Candidate, Predictor
from shardtune.planner.stages import check_stages, could_win, stage_counts, with_cuts
from strategy.cost.model import CostModel
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.splits import Strategy
from strategy.plan import Plan, Rewrites, Variant
from strategy.recipe import Recipe
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.meshes import meshes
from strategy.space.pins import impossible_pins, pinned_choices, resolve_pins
from strategy.space.recipes import recipe_limits
from strategy.space.space import FactoredGraph, Request, Space

SAVE_MEMORY = ("fuse-attention", "shard-optimizer")
"""The optional passes that change much how many micro-batches a step needs."""
_FITS_KEPT = 3
_OVERLAP_SHARE = 1 / 8
"""The share of the memory limit that collectives in the background may take."""
_MAY_BE_GIVEN = ("micro_batches", "recompute", "stages", "schedule", "backend")

Allowed = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Bounds:
    """What shapes the search space."""

    devices: int
    passes: Mapping[str, bool | None] = field(default_factory=dict)
    """The optional passes that apply to the model: on, off, or None for the search to decide."""
    pins: Mapping[str, Strategy] = field(default_factory=dict)
    memory_limit: int | None = None
    device_profile: str = "cpu"
    expressible: Callable[[Layout], bool] | None = None
    """If given, only layouts that it accepts are used."""
    micro_batches: int | None = None
    recompute: str | None = None
    stages: int | None = None
    schedule: str | None = None
    """For these four, None leaves the choice to the search."""
    backend: str = "numpy"
    recipes: Sequence[Recipe] = ()
    """The user's, which are the first trials."""
    recipes_only: bool = False
    """The search is for Megatron, so all of its plans are recipes that Megatron can follow."""


class Planner:
    """Turns a trial's few choices into a whole plan, compiled and priced.

    It keeps the variants of the step and their spaces, which many trials share.
    """

    def __init__(
        self, variants: StepVariants | DeepModel, bounds: Bounds, cost: CostModel, link_bytes: int
    ) -> None:
        """`link_bytes` is what a device sets aside for talking to one peer. The plans of a deep
        model are folded."""
        self.bounds, self.cost = bounds, cost
        self._variants = variants
        self._predictor = Predictor(cost, link_bytes, bounds.memory_limit)
        self.assess, self.rating = self._predictor.assess, self._predictor.rating
        self.compile = self._predictor.compile
        self._pinned: dict[str, Strategy] = {}
        step = self._graph(Variant())
        self.node_count = len(step.nodes)
        self.is_training = bool(step.gradients)
        self._pinned = resolve_pins(step, bounds.pins)
        self._factored: dict[Graph, FactoredGraph] = {}
        self._spaces: dict[Hashable, Space] = {}
        self._counts: dict[Hashable, int] = {}
        self._last_fits: dict[Hashable, Fitted] = {}
        self._meshes: dict[int, list[Mesh]] = {}
        self.rows, self._mixes_rows = rows_of(step), False
        check_stages(step, self.rewrites())
        self.stage_counts = [bounds.stages] if bounds.stages else stage_counts(step, bounds.devices)
        self.promising_stages: list[int] = []
        """The counts of stages, beside the first, that `screen_stages` found worth trying."""
        self.is_deep = isinstance(variants, DeepModel)
        self.near: dict[str, Plan] = {}
        """If there are any, trials keep the mesh, the pipeline, the micro-batches and the policy
        for recomputation of one of these recipes' plans."""
        self.seconds_to_beat = inf
        """Plans that are slower than this are not worth fitting into the memory limit."""
        self.headroom = 0.0
        """The share of the memory limit that plans leave free, since measured peaks are higher."""
        self.refine_seconds = 0.0
        """How long the solver may refine an answer that it has not proven to be near the best."""
        self.meshes = self.meshes_for(self.stage_counts[0])
        if not self.meshes:
            spaces = [self.space_for(Rewrites(), m) for m in self._all_meshes(self.stage_counts[0])]
            raise impossible_pins(spaces, self._pinned)

    def _graph(self, variant: Variant) -> Graph:
        if isinstance(self._variants, DeepModel):
            return self._variants.shallowest(variant)
        return self._variants.graph(variant, self._pinned)

    def meshes_for(self, stages: int) -> list[Mesh]:
        """The meshes of one stage on which the pins can hold, the most promising first."""

        def holds_pins(mesh: Mesh) -> bool:
            return all(pinned_choices(self.space_for(Rewrites(), mesh), self._pinned).values())

        if stages not in self._meshes:
            found = self._all_meshes(stages)
            self._meshes[stages] = list(filter(holds_pins, found)) if self._pinned else found
        return self._meshes[stages]

    def _all_meshes(self, stages: int) -> list[Mesh]:
        step, per_host = self._graph(Variant()), self.cost.hardware.devices_per_host
        return meshes(step, self.bounds.devices // stages, per_host)

    def screen_stages(self, best: Candidate) -> None:
        """Note which pipelines could beat the best plan that has none."""
        excess, seconds = self.rating(best)
        space = self.space_for(best.plan.rewrites, best.plan.mesh)
        pairs = zip(space.graph.nodes, space.node_costs, strict=True)
        unsplit = best.job.micro_batches * sum(n.origin.copies * costs[0] for n, costs in pairs)
        exposed = 0 if best.error else best.predict(self.cost).simulation.exposed_comm
        ideal = min(unsplit, (seconds - exposed) * best.job.devices) / self.bounds.devices
        rows = self.bounds.micro_batches or self.rows
        hardware = self.cost.hardware
        kernels = sum(node.origin.copies for node in space.graph.nodes if not node.op.view)
        launches = kernels * hardware.kernel_overhead
        messages = (1 + self.is_training) * hardware.within_host.latency
        self.promising_stages = [
            count
            for count in self.stage_counts[1:]
            if excess or could_win(count, rows, ideal, launches / count + messages, seconds)
            if self.meshes_for(count)
            if count < self.bounds.devices or not self.bounds.passes.get("shard-optimizer")
        ]

    @cached_property
    def free_passes(self) -> list[str]:
        return [name for name, state in self.bounds.passes.items() if state is None]

    def rewrites(self, *chosen: str, **others: Any) -> Rewrites:
        """The passes that are forced on, and those of `chosen` that are free."""
        states = self.bounds.passes.items()
        passes = tuple(name for name, on in states if on or (on is None and name in chosen))
        given = {name: getattr(self.bounds, name) for name in _MAY_BE_GIVEN}
        others |= {name: value for name, value in given.items() if value is not None}
        if "overlap" in passes and self.bounds.memory_limit:
            others["overlap_bytes"] = int(_OVERLAP_SHARE * self.bounds.memory_limit)
        return Rewrites(passes, device_profile=self.bounds.device_profile, **others)

    def step_of(self, rewrites: Rewrites) -> Graph:
        return self._graph(rewrites.variant)

    def factored(self, rewrites: Rewrites) -> FactoredGraph:
        graph = self.step_of(rewrites)
        if graph not in self._factored:
            self._factored[graph] = FactoredGraph.of(graph)
        return self._factored[graph]

    def space_for(self, rewrites: Rewrites, mesh: Mesh, recipe: Recipe | None = None) -> Space:
        """With a recipe, the space has only the choices that follow it."""
        factored = self.factored(rewrites)
        key = factored, mesh, recipe and (recipe.degrees, recipe.zero, recipe.sp)
        if key not in self._spaces:
            limits = recipe_limits(factored, recipe) if recipe else None
            model = self._variants
            make = partial(FoldedSpace, model) if isinstance(model, DeepModel) else Space
            self._spaces[key] = make(
                factored, mesh, self.cost, self.bounds.expressible, rewrites.micro_batches, limits
            )
        return self._spaces[key]

    def micro_batch_counts(self, rewrites: Rewrites) -> list[int]:
        """Those among which the search chooses. They serve only a memory limit or a pipeline."""
        is_useful = self.bounds.memory_limit or rewrites.is_pipelined
        if self.bounds.micro_batches or self._mixes_rows or not is_useful:
            return [self.bounds.micro_batches or 1]
        return usual_counts(self.rows)

    def micro_batches(self, rewrites: Rewrites, mesh: Mesh) -> int:
        """The count of micro-batches with which the solver's plan is best."""
        if len(counts := self.micro_batch_counts(rewrites)) == 1:
            return counts[0]
        saving = tuple(name for name in rewrites.passes if name in SAVE_MEMORY)
        key = mesh, saving, rewrites.stages, rewrites.chunks, rewrites.schedule

        def fit(count: int) -> Fitted:
            asked = replace(rewrites, micro_batches=count)
            return self._fit(self.space_for(asked, mesh), Request(rewrites=asked))

        def best() -> int:
            per_device = self.rows / prod(mesh)
            if rewrites.is_pipelined:
                return best_pipeline_count(
                    counts, rewrites.stages, per_device, lambda n: self.rating(fit(n).candidate)
                )
            whole = self._graph(rewrites.variant)
            least = least_without_recomputing(whole, prod(mesh), self.bounds.memory_limit or 0)
            return best_count(counts, least, per_device, fit, self._predictor)

        try:
            self._counts[key] = self._counts.get(key) or best()
        except MixesRows:
            self._mixes_rows = True
        return self._counts.get(key, 1)

    def choices(self, space: Space) -> dict[int, Sequence[int]]:
        """What the pins and a forced `shard-optimizer` leave of each node's choices."""
        every = {variable: range(len(choices)) for variable, choices in enumerate(space.choices)}
        bounded = self._bounded(space, Request()).allowed
        return {variable: bounded.get(variable, choices) for variable, choices in every.items()}

    def single(self) -> Candidate | None:
        return self._baseline((1,), lambda space: {})

    def data_parallel(self) -> Candidate | None:
        devices, rewrites = self.bounds.devices, self.rewrites()
        rows, left = divmod(self.rows, devices * rewrites.micro_batches)
        zero = int("shard-optimizer" in rewrites.passes)
        recipe = Recipe(devices, zero=zero, micro_batch=rows, recompute=rewrites.recompute)
        return self._baseline((devices,), data_parallel, "" if left else str(recipe))

    def _baseline(
        self, mesh: Mesh, restrict: Callable[[Space], Allowed], recipe: str = ""
    ) -> Candidate | None:
        """A baseline is what it is, whatever the memory limit. None if it breaks a pin, or if
        the user asked for stages."""
        if self.rewrites().is_pipelined:
            return None
        space = self.space_for(self.rewrites(), mesh)
        if (allowed := self.within_pins(space, restrict(space))) is None:
            return None
        request = Request(allowed, self.rewrites(recipe=recipe))
        return self._without_limit(space, self._bounded(space, request))

    def within_pins(self, space: Space, wanted: Allowed) -> Allowed | None:
        """The wanted choices that keep the pins, or None if a node has none."""
        allowed = dict(wanted)
        for variable, choices in pinned_choices(space, self._pinned).items():
            allowed[variable] = [n for n in choices if n in allowed.get(variable, choices)]
            if not allowed[variable]:
                return None
        return allowed

    def solve(self, space: Space, request: Request) -> Candidate:
        """The solver's best plan that fits the memory limit or, if none does, its smallest."""
        return self._fit(space, request).candidate

    def _without_limit(self, space: Space, request: Request) -> Candidate:
        """If there is a policy for recomputation, it applies to every layer."""
        request = replace(request, rewrites=space.recomputing_all(request.rewrites))
        return self._predictor.assess(space.complete(request))

    def _fit(self, space: Space, request: Request) -> Fitted:
        """The last few answers are kept, since choosing the micro-batches has asked the same."""
        allowed = tuple((variable, tuple(each)) for variable, each in request.allowed.items())
        learned = self.cost.corrections.version, self.headroom
        key = space, allowed, request.rewrites, request.comm_weight, learned
        if key not in self._last_fits:
            self._last_fits = dict(list(self._last_fits.items())[-_FITS_KEPT:])
            self._last_fits[key] = self._fit_anew(space, self._bounded(space, request))
        return self._last_fits[key]

    def _fit_anew(self, space: Space, request: Request) -> Fitted:
        limit = self.bounds.memory_limit
        request = with_cuts(space, request, limit)
        if not limit:
            return Fitted(self._without_limit(space, request), is_free=True)
        policies = [request.rewrites.recompute]
        if policies == ["none"] and not self.bounds.recompute:
            variants = (replace(request.rewrites, recompute=policy) for policy in POLICIES)
            policies += [
                each.recompute
                for each in variants
                if any(space.recomputing_all(each).recomputed_layers)
            ]
        fewest = int(bool(self.bounds.recompute))
        aim = ceil(limit * (1 - self.headroom))
        fitter = Fitter(
            space, replace(self._predictor, memory_limit=aim), aim, self.seconds_to_beat
        )
        return fitter.fit(request, policies, fewest)

    def _bounded(self, space: Space, request: Request) -> Request:
        forced = self.bounds.passes.get("shard-optimizer") and prod(space.mesh) > 1
        state = sharded_state(space, weights=False) if forced else {}
        allowed = {**state, **request.allowed, **pinned_choices(space, self._pinned)}
        for variable in request.allowed.keys() & allowed.keys():
            both = [n for n in request.allowed[variable] if n in allowed[variable]]
            allowed[variable] = both or allowed[variable]
        return replace(request, allowed=allowed, refine_seconds=self.refine_seconds)
