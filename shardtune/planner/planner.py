"""Makes plans within what the user allows: graphs, meshes, passes, pins and the memory limit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from math import prod
from typing import Any

from opgraph.errors import OptionError
from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph
from opgraph.structure.repeats import Repeats
from passes.graph.micro_batch import MixesRows
from passes.variants import StepVariants
from shardtune.planner.bounds import Bounds, over_limit
from shardtune.planner.estimate import Estimate
from shardtune.planner.memory_limit import MemoryLimit
from shardtune.planner.predict import Candidate, Predictor
from shardtune.planner.table import CannotCompile, Table
from strategy.cost.model import CostModel
from strategy.layouts.batch import batch_size
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Mesh
from strategy.layouts.splits import Strategy
from strategy.plan import Plan, Rewrites, Variant
from strategy.recipe import Recipe
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.cutting import Blocks
from strategy.space.meshes import meshes
from strategy.space.pins import impossible_pins, pinned_choices, resolve_pins
from strategy.space.recipes import expert_counts, recipe_limits
from strategy.space.repeating import for_all_layers
from strategy.space.space import Request, Space

_USUAL_PASSES = ("fuse-attention", "chunk-loss", "fuse-collectives", "overlap")
"""What the frameworks that train by recipes do. A recipe has those that are not switched off."""
_SAVE_MEMORY = ("fuse-attention", "shard-optimizer")
"""The optional passes that change much how many micro-batches a step needs."""
_OVERLAP_SHARE = 1 / 8
"""The share of the memory limit that collectives in the background may take. That is room for a
layer or two of most models, which is all that prefetching needs."""
_MAY_BE_GIVEN = ("micro_batches", "recompute", "stages", "schedule", "backend")

Allowed = Mapping[int, Sequence[int]]


class Planner:
    """Turns a trial's few choices into a whole plan, with its price.

    It keeps the variants of the step and their spaces, which many trials share.
    """

    def __init__(
        self,
        variants: StepVariants,
        bounds: Bounds,
        cost: CostModel,
        link_bytes: int = 0,
        repeats: Repeats | None = None,
        whole: StepVariants | None = None,
    ) -> None:
        """`link_bytes` is what a device sets aside for talking to one peer.

        With `repeats`, the variants are those of a shortened model. Plans are then extended to the
        `whole` one and compiled or, without that, priced by their blocks.
        """
        self.bounds, self.cost, self.repeats = bounds, cost, repeats or Repeats()
        self._variants, self._whole = variants, whole
        self.prices_by_blocks = bool(repeats) and whole is None
        self._predictor = Predictor(cost, link_bytes, bounds.memory_limit)
        self.assess, self.rating = self._predictor.assess, self._predictor.rating
        self.compile = self._predictor.compile
        step = variants.graph(Variant())
        self.node_count, self.is_training = len(step.nodes), bool(step.gradients)
        self.memory = MemoryLimit(bounds, self._predictor, self.is_training)
        self._has_experts = bool(expert_counts(step))
        self.pinned = resolve_pins(variants.for_pins(bounds.pins), bounds.pins)
        self._with_pins = Rewrites(variants.with_nodes(bounds.pins).passes)
        self._factored, self.blocks = cache(FactoredGraph.of), cache(lambda g: Blocks(g, repeats))
        self._spaces: dict[Hashable, Space] = {}
        self._counts: dict[Hashable, int] = {}
        self._meshes: dict[int, list[Mesh]] = {}
        self.rows, self._mixes_rows = evaluate(batch_size(step), step.sizes), False
        self.most_chunks = len(self.blocks(step).sequence)
        self._check_stages()
        divisors = [n for n in range(1, self.most_chunks + 1) if bounds.devices % n == 0]
        self.stage_counts = [bounds.stages] if bounds.stages else divisors
        self.promising_stages: list[int] = []
        """The counts of stages, beside the first, that could beat the best plan."""
        self.starts: dict[str, Plan] = {}
        """If there are any, trials keep the mesh, the pipeline and the micro-batches of one."""
        self.refine_seconds = 0.0
        """How long the solver may refine an answer that it has not proven to be near the best."""
        self.meshes = self.meshes_for(self.stage_counts[0])
        if not self.meshes:
            spaces = [
                self.space_for(self._with_pins, m) for m in self._all_meshes(self.stage_counts[0])
            ]
            raise impossible_pins(spaces, self.pinned)

    def _check_stages(self) -> None:
        rewrites = self.rewrites()
        if cause := over_limit(rewrites.stages, rewrites.chunks, rewrites.micro_batches):
            raise OptionError(f"{cause}. Lower --micro-batches or --stages.")
        if rewrites.is_pipelined and rewrites.chunks > self.most_chunks:
            each = ""
            if rewrites.chunks > rewrites.stages:
                each = f", and the {rewrites.schedule} schedule needs {rewrites.chunks} parts"
            raise OptionError(
                f"--stages is {rewrites.stages}{each}, but the model can be cut into at most "
                f"{self.most_chunks}."
            )

    def meshes_for(self, stages: int) -> list[Mesh]:
        """The meshes of one stage on which the pins can hold, the most promising first."""

        def holds_pins(mesh: Mesh) -> bool:
            return all(pinned_choices(self.space_for(self._with_pins, mesh), self.pinned).values())

        if stages not in self._meshes:
            found = self._all_meshes(stages)
            self._meshes[stages] = list(filter(holds_pins, found)) if self.pinned else found
        return self._meshes[stages]

    def _all_meshes(self, stages: int) -> list[Mesh]:
        step, per_host = self._variants.graph(Variant()), self.cost.hardware.devices_per_domain
        return meshes(step, self.bounds.devices // stages, per_host)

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
        others["imbalance"], hardware = self.cost.imbalance, self.cost.hardware
        if self._has_experts:
            others["devices_per_host"] = hardware.devices_per_domain
            others["overlaps_experts"] = (
                hardware.software.is_shardtune and not self.bounds.framework
            )
        return Rewrites(passes, device_profile=self.bounds.device_profile, **others)

    def usual_rewrites(self, *chosen: str) -> Rewrites:
        return self.rewrites(*_USUAL_PASSES, *chosen)

    def near(self, plan: Plan, *passes: str) -> Rewrites:
        """The micro-batches and the pipeline of a plan, with these of the free passes."""
        kept = ("micro_batches", "stages", "schedule", "virtual", "recompute")
        return replace(
            self.rewrites(*passes), **{name: getattr(plan.rewrites, name) for name in kept}
        )

    def step_of(self, rewrites: Rewrites) -> Graph:
        return self._variants.graph(rewrites.variant, self.pinned)

    def factored(self, rewrites: Rewrites) -> FactoredGraph:
        return self._factored(self.step_of(rewrites))

    def space_for(self, rewrites: Rewrites, mesh: Mesh, recipe: Recipe | None = None) -> Space:
        """With a recipe, the space has only the choices that follow it."""
        factored, count = self.factored(rewrites), rewrites.micro_batches
        make = partial(Space, factored, mesh, self.cost, self.bounds.expressible, count)
        if recipe:
            return make(recipe_limits(factored, recipe), self.repeats)
        if (factored, mesh) not in self._spaces:
            self._spaces[factored, mesh] = make(None, self.repeats)
        return self._spaces[factored, mesh]

    def micro_batch_counts(self, rewrites: Rewrites) -> list[int]:
        """Counts that about double each time, and divide the rows if one nearby does. Only a
        memory limit or a pipeline has a use for them."""
        counts = [self.bounds.micro_batches or 1]
        is_useful = self.bounds.memory_limit or rewrites.is_pipelined
        if self.bounds.micro_batches or self._mixes_rows or not is_useful:
            return counts
        while counts[-1] < self.rows:
            double = min(2 * counts[-1], self.rows)
            near = range(counts[-1] * 3 // 2 + 1, double * 3 // 2 + 1)
            even = [count for count in near if self.rows % count == 0]
            counts.append(min(even, key=lambda count: abs(count - double), default=double))
            if over_limit(1, rewrites.chunks, counts[-1]):
                return counts[:-1]
        return counts

    def micro_batches(self, rewrites: Rewrites, mesh: Mesh) -> int:
        """The count with which the solver's plan is best.

        More micro-batches save memory and shrink a pipeline's bubble, but make kernels less
        efficient. So this moves up or down from a first count for as long as that gains.
        """
        counts = self.micro_batch_counts(rewrites)
        saving = tuple(name for name in rewrites.passes if name in _SAVE_MEMORY)
        key = mesh, saving, rewrites.stages

        @cache
        def estimate(index: int) -> Estimate:
            asked = replace(rewrites, micro_batches=counts[index])
            space = self.space_for(asked, mesh)
            return self._best_within_limit(space, self._bounded(space, Request(rewrites=asked)))

        def best() -> int:
            # With this many, a pipeline's bubble is about a fifth of the step.
            at = max(n for n, count in enumerate(counts) if count <= 4 * rewrites.stages - 3)
            if self.memory.leaves_room(estimate(at)) and not (
                rewrites.is_pipelined or any(estimate(at).rewrites.recomputed_layers)
            ):
                return counts[at]
            for direction in (1, -1):
                while 0 <= at + direction < len(counts):
                    here, there = (self.memory.rating(estimate(n)) for n in (at, at + direction))
                    if there >= here:
                        break
                    at += direction
            return counts[at]

        if len(counts) > 1 and key not in self._counts:
            try:
                self._counts[key] = best()
            except MixesRows:
                self._mixes_rows = True
            except CannotCompile:  # The trial will meet the same error, and record it.
                pass
        return self._counts.get(key, counts[0])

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
        for variable, choices in pinned_choices(space, self.pinned).items():
            allowed[variable] = [n for n in choices if n in allowed.get(variable, choices)]
            if not allowed[variable]:
                return None
        return allowed

    def solve(self, space: Space, request: Request) -> Candidate:
        """The solver's best plan that fits the memory limit or, if none does, its smallest."""
        request = self._bounded(space, request)
        if not (self.bounds.memory_limit or request.rewrites.is_pipelined):
            return self._without_limit(space, request)
        try:
            return self.candidate(self._best_within_limit(space, request))
        except CannotCompile as failure:
            return failure.candidate

    def _best_within_limit(self, space: Space, request: Request) -> Estimate:
        return self.memory.best(space, self.blocks(space.graph), request, bool(self.starts))

    def _without_limit(self, space: Space, request: Request) -> Candidate:
        """If there is a policy for recomputation, it applies to every layer."""
        rewrites = space.recomputing_all(request.rewrites)
        table = self.table(space, replace(request, rewrites=rewrites))
        return self.candidate(Estimate(table, rewrites).recomputing(rewrites.recompute))

    def table(self, space: Space, request: Request) -> Table:
        picks = space.solve(request, track_memory=False).picks
        return Table(space, picks, request.rewrites, self.blocks(space.graph), self._predictor)

    def candidate(self, estimate: Estimate) -> Candidate:
        try:
            if self.prices_by_blocks:
                return estimate.by_blocks()
            plan = estimate.plan
        except CannotCompile as failure:
            return failure.candidate
        if self._whole and self.repeats:
            plan = for_all_layers(
                plan, self._whole.graph(plan.rewrites.variant, self._pinned_whole)
            )
        return self.assess(plan)

    @cached_property
    def _pinned_whole(self) -> Mapping[str, Strategy]:
        assert self._whole
        return resolve_pins(self._whole.for_pins(self.bounds.pins), self.bounds.pins)

    def _bounded(self, space: Space, request: Request) -> Request:
        forced = self.bounds.passes.get("shard-optimizer") and prod(space.mesh) > 1
        state = sharded_state(space, weights=False) if forced else {}
        allowed = {**state, **request.allowed, **pinned_choices(space, self.pinned)}
        for variable in request.allowed.keys() & allowed.keys():
            both = [n for n in request.allowed[variable] if n in allowed[variable]]
            allowed[variable] = both or allowed[variable]
        return replace(request, allowed=allowed, refine_seconds=self.refine_seconds)
