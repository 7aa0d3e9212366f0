"""Makes plans within what the user allows: graphs, meshes, passes, pins and the memory limit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, prod
from typing import Any

from opgraph.ir.graph import Graph
from passes.variants import StepVariants
from shardtune.planning.predict import Candidate, assess
from strategy.cost.model import CostModel
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.splits import Strategy
from strategy.plan import Plan, Rewrites, Variant
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.pins import impossible_pins, pinned_choices, resolve_pins
from strategy.space.space import FactoredGraph, Request, Space

_MEMORY_ROUNDS = 4
_HOPELESS = 1.5
"""A plan this far over the limit in the solver's own model is not worth compiling."""
_THREE_AXES_UP_TO = 100
"""Nodes. A third axis multiplies every node's choices, so only small graphs on 8 devices get it."""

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
        self._variants, self._link_bytes = variants, link_bytes
        step = variants.graph(Variant())
        self._pinned = resolve_pins(step, bounds.pins)
        self._factored: dict[Graph, FactoredGraph] = {}
        self._spaces: dict[tuple[Graph, Mesh], Space] = {}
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
        return Rewrites(passes, device_profile=self.bounds.device_profile, **others)

    def space_for(self, rewrites: Rewrites, mesh: Mesh) -> Space:
        graph = self._variants.graph(rewrites.variant, self._pinned)
        if graph not in self._factored:
            self._factored[graph] = FactoredGraph.of(graph)
        if (graph, mesh) not in self._spaces:
            space = Space(self._factored[graph], mesh, self.cost, self.bounds.expressible)
            self._spaces[graph, mesh] = space
        return self._spaces[graph, mesh]

    def assess(self, plan: Plan) -> Candidate:
        return assess(plan, self.cost, self._link_bytes)

    def rating(self, candidate: Candidate) -> tuple[float, float]:
        """By how many bytes it is predicted to exceed the limit, and its predicted seconds.

        A plan that could not be compiled is worse than any other on both counts.
        """
        if candidate.error:
            return inf, inf
        excess = candidate.peak_bytes - (self.bounds.memory_limit or candidate.peak_bytes)
        return max(excess, 0), candidate.predict(self.cost).seconds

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
        return self.assess(space.complete(self._bounded(space, Request(allowed, self.rewrites()))))

    def solve(self, space: Space, request: Request) -> Candidate:
        """The solver's best plan that fits the memory limit or, if none does, its smallest."""
        request = self._bounded(space, request)
        limit = self.bounds.memory_limit
        plan, modelled = space.solve(request, track_memory=limit is not None)
        if limit is not None and modelled > _HOPELESS * limit:
            plan, modelled = space.solve(replace(request, memory_limit=limit), track_memory=True)
        best = candidate = self.assess(plan)
        for _ in range(_MEMORY_ROUNDS):
            if limit is None or candidate.error or best.peak_bytes <= limit:
                break
            # The solver's model of memory is coarse, so its limit is scaled by how far off it was.
            budget = int(modelled * limit / candidate.peak_bytes * 0.99)
            plan, modelled = space.solve(replace(request, memory_limit=budget), track_memory=True)
            candidate = self.assess(plan)
            best = min(best, candidate, key=self.rating)
            if modelled > budget:
                break
        return best

    def _bounded(self, space: Space, request: Request) -> Request:
        forced = self.bounds.passes.get("shard-optimizer") and prod(space.mesh) > 1
        state = sharded_state(space, weights=False) if forced else {}
        allowed = {**state, **request.allowed, **pinned_choices(space, self._pinned)}
        for variable in request.allowed.keys() & allowed.keys():
            both = [n for n in request.allowed[variable] if n in allowed[variable]]
            allowed[variable] = both or allowed[variable]
        return replace(request, allowed=allowed)
