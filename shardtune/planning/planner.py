"""Makes plans within what the user allows: graphs, meshes, passes, pins and the memory limit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

from opgraph.ir.graph import Graph
from opgraph.training.recompute import POLICIES
from passes.graph.micro_batch import MixesRows
from passes.variants import StepVariants
from shardtune.planning.fitting import Fitted, Fitter
from shardtune.planning.micro_batches import (
    best_count,
    least_without_recomputing,
    rows_of,
    usual_counts,
)
from shardtune.planning.predict import Candidate, Predictor
from strategy.cost.model import CostModel
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.splits import Strategy
from strategy.plan import Rewrites, Variant
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.pins import impossible_pins, pinned_choices, resolve_pins
from strategy.space.space import FactoredGraph, Request, Space

_THREE_AXES_UP_TO = 100
"""Nodes. A third axis multiplies every node's choices, so only small graphs on 8 devices get it."""
_FITS_KEPT = 3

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
    """For these two, None leaves the choice to the search."""


def meshes(devices: int, devices_per_host: int, nodes: int) -> list[Mesh]:
    """The meshes to search, the most promising first. Within a host their order is no matter."""
    divisors = [count for count in range(2, devices) if devices % count == 0]
    found: list[Mesh] = [(count, devices // count) for count in divisors]
    if devices_per_host < devices:
        found.sort(key=lambda mesh: abs(mesh[1] - devices_per_host))
    else:
        found = [mesh for mesh in found if mesh[0] <= mesh[1]]
    if devices == 8 and nodes <= _THREE_AXES_UP_TO:
        found.append((2, 2, 2))
    return [*found, (devices,)] if devices_per_host < devices else [(devices,), *found]


class Planner:
    """Turns a trial's few choices into a whole plan, compiled and priced.

    It keeps the variants of the step and their spaces, which many trials share.
    """

    def __init__(
        self, variants: StepVariants, bounds: Bounds, cost: CostModel, link_bytes: int
    ) -> None:
        """`link_bytes` is what a device sets aside for talking to one peer."""
        self.bounds, self.cost = bounds, cost
        self._variants = variants
        self._predictor = Predictor(cost, link_bytes, bounds.memory_limit)
        self.rating = self._predictor.rating
        step = variants.graph(Variant())
        self.is_training = bool(step.probes)
        self._pinned = resolve_pins(step, bounds.pins)
        self._factored: dict[Graph, FactoredGraph] = {}
        self._spaces: dict[tuple[Graph, Mesh], Space] = {}
        self._counts: dict[tuple[Graph, Mesh, bool], int] = {}
        self._last_fits: dict[Hashable, Fitted] = {}
        self.meshes = meshes(bounds.devices, cost.hardware.devices_per_host, len(step.nodes))
        if self._pinned:
            spaces = [self.space_for(Rewrites(), mesh) for mesh in self.meshes]
            self.meshes = [s.mesh for s in spaces if all(pinned_choices(s, self._pinned).values())]
            if not self.meshes:
                raise impossible_pins(spaces, self._pinned)

    @cached_property
    def free_passes(self) -> list[str]:
        return [name for name, state in self.bounds.passes.items() if state is None]

    def rewrites(self, *chosen: str, **others: Any) -> Rewrites:
        """The passes that are forced on, and those of `chosen` that are free."""
        states = self.bounds.passes.items()
        passes = tuple(name for name, on in states if on or (on is None and name in chosen))
        given = {name: getattr(self.bounds, name) for name in ("micro_batches", "recompute")}
        others |= {name: value for name, value in given.items() if value is not None}
        return Rewrites(passes, device_profile=self.bounds.device_profile, **others)

    def space_for(self, rewrites: Rewrites, mesh: Mesh) -> Space:
        graph = self._variants.graph(rewrites.variant, self._pinned)
        if graph not in self._factored:
            self._factored[graph] = FactoredGraph.of(graph)
        if (graph, mesh) not in self._spaces:
            space = Space(
                self._factored[graph],
                mesh,
                self.cost,
                self.bounds.expressible,
                rewrites.micro_batches,
            )
            self._spaces[graph, mesh] = space
        return self._spaces[graph, mesh]

    @cached_property
    def micro_batch_counts(self) -> list[int]:
        """Those among which the search chooses. More than one only ever serves a memory limit."""
        if self.bounds.micro_batches or not self.bounds.memory_limit:
            return [self.bounds.micro_batches or 1]
        return usual_counts(rows_of(self._variants.graph(Variant())))

    def micro_batches(self, rewrites: Rewrites, mesh: Mesh) -> int:
        """The count of micro-batches with which the solver's plan is best."""
        counts, limit = self.micro_batch_counts, self.bounds.memory_limit
        if len(counts) == 1 or not limit:
            return counts[0]
        whole = self._variants.graph(rewrites.variant, self._pinned)
        if (key := (whole, mesh, "shard-optimizer" in rewrites.passes)) not in self._counts:

            def fit(count: int) -> Fitted:
                asked = replace(rewrites, micro_batches=count)
                return self._fit(self.space_for(asked, mesh), Request(rewrites=asked), limit)

            least = least_without_recomputing(whole, prod(mesh), limit)
            per_device = rows_of(whole) / prod(mesh)
            try:
                self._counts[key] = best_count(counts, least, per_device, fit, self._predictor)
            except MixesRows:
                self.micro_batch_counts = [1]
                return 1
        return self._counts[key]

    def choices(self, space: Space) -> dict[int, Sequence[int]]:
        """What the pins and a forced `shard-optimizer` leave of each node's choices."""
        every = {variable: range(len(choices)) for variable, choices in enumerate(space.choices)}
        bounded = self._bounded(space, Request()).allowed
        return {variable: bounded.get(variable, choices) for variable, choices in every.items()}

    def single(self) -> Candidate | None:
        return self._baseline((1,), lambda space: {})

    def data_parallel(self) -> Candidate | None:
        return self._baseline((self.bounds.devices,), data_parallel)

    def _baseline(self, mesh: Mesh, restrict: Callable[[Space], Allowed]) -> Candidate | None:
        """A baseline is what it is, whatever the memory limit. None if it breaks a pin."""
        space = self.space_for(self.rewrites(), mesh)
        allowed = dict(restrict(space))
        for variable, choices in pinned_choices(space, self._pinned).items():
            allowed[variable] = [n for n in choices if n in allowed.get(variable, choices)]
            if not allowed[variable]:
                return None
        return self._without_limit(space, Request(allowed, self.rewrites()))

    def solve(self, space: Space, request: Request) -> Candidate:
        """The solver's best plan that fits the memory limit or, if none does, its smallest."""
        if limit := self.bounds.memory_limit:
            return self._fit(space, request, limit).candidate
        return self._without_limit(space, request)

    def _without_limit(self, space: Space, request: Request) -> Candidate:
        """If there is a policy for recomputation, it applies to every layer."""
        layers = len(space.recomputable(request.rewrites.recompute))
        request = replace(request, rewrites=replace(request.rewrites, recomputed_layers=layers))
        return self._predictor.assess(space.complete(self._bounded(space, request)))

    def _fit(self, space: Space, request: Request, limit: int) -> Fitted:
        """The last few answers are kept, since choosing the micro-batches has asked the same."""
        allowed = tuple((variable, tuple(each)) for variable, each in request.allowed.items())
        key = space, allowed, request.rewrites, request.comm_weight, self.cost.corrections.version
        if key not in self._last_fits:
            policies = [request.rewrites.recompute]
            if policies == ["none"] and not self.bounds.recompute:
                policies += filter(space.recomputable, POLICIES)
            fewest = int(bool(self.bounds.recompute))
            fitter = Fitter(space, self._predictor, limit)
            self._last_fits = dict(list(self._last_fits.items())[-_FITS_KEPT:])
            self._last_fits[key] = fitter.fit(self._bounded(space, request), policies, fewest)
        return self._last_fits[key]

    def _bounded(self, space: Space, request: Request) -> Request:
        forced = self.bounds.passes.get("shard-optimizer") and prod(space.mesh) > 1
        state = sharded_state(space, weights=False) if forced else {}
        allowed = {**state, **request.allowed, **pinned_choices(space, self._pinned)}
        for variable in request.allowed.keys() & allowed.keys():
            both = [n for n in request.allowed[variable] if n in allowed[variable]]
            allowed[variable] = both or allowed[variable]
        return replace(request, allowed=allowed)
