"""The plans of one graph on one mesh, as a problem for the solver: what each choice costs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.ir.graph import Graph
from opgraph.ops.experts import EXPERT_PRODUCTS
from opgraph.structure.chunks import in_chunks
from opgraph.structure.repeats import Repeats
from opgraph.training.recompute import Recomputation, recomputable_layers
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.redistribution import is_local
from strategy.layouts.sharding import expert_axes
from strategy.plan import Plan, Rewrites, recomputing
from strategy.solver import Memory, Problem, solve
from strategy.space.factor_kinds import Limit
from strategy.space.meshes import axis_roles
from strategy.space.tying import roles, tie
from strategy.space.usage import Usage, chunk_of, usage
from strategy.space.variables import Route, Variables

_TIED_ABOVE = 2000
"""Variables. In a larger problem, repeated layers get the same strategies."""
_DISCOURAGED = 1e3
"""Seconds. Not infinite, so that a plan still exists when pins leave no other way."""


@dataclass(frozen=True)
class Request:
    """What a trial asks of the solver."""

    allowed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For some variables, the only choices that may be taken."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    comm_weight: float = 1.0
    memory_limit: int | None = None
    refine_seconds: float = 0.0


class Solved(NamedTuple):
    """The solver's answer, with the figures of its own coarse model."""

    picks: Sequence[int]
    seconds: float
    peak_bytes: int
    """0 unless memory was tracked."""


class Space:
    """Every way to shard one graph on one mesh, with the modelled cost of each choice."""

    def __init__(
        self,
        factored: FactoredGraph,
        mesh: Mesh,
        cost: CostModel,
        expressible: Callable[[Layout], bool] | None = None,
        micro_batches: int = 1,
        limits: Sequence[Limit] | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        """`limits` narrows each node's choices. By default only a third mesh axis does that.

        In a shortened graph, a layer costs as much as all those for which it stands.
        """
        self.repeats = repeats or Repeats()
        self.factored, self.graph, self.mesh, self.cost = factored, factored.graph, mesh, cost
        self._variables = variables = Variables(
            factored,
            mesh,
            limits or axis_roles(factored, mesh),
            expressible,
            micro_batches,
            self.repeats,
        )
        self.choices, self.hubs, self.routes = variables.choices, variables.hubs, variables.routes
        self.made, self.held = variables.made, variables.held
        self._chunked: dict[tuple[str, ...], Graph] = {}
        self._recomputable: dict[tuple[Graph, str], list[Recomputation]] = {}
        self._usages: dict[Rewrites, Usage] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self._prices: dict[Hashable, float] = {}
        self._node_costs: tuple[int, list[np.ndarray]] = -1, []

    @property
    def choice_counts(self) -> list[int]:
        return [*map(len, self.choices), *(len(end.port.layouts) for _, end in self.hubs)]

    def in_chunks(self, rewrites: Rewrites) -> Graph:
        """The graph with each node's chunk of a pipeline. Its variables are the same."""
        if rewrites.cuts not in self._chunked:
            self._chunked[rewrites.cuts] = in_chunks(self.graph, rewrites.cuts)
        return self._chunked[rewrites.cuts]

    def recomputable(self, rewrites: Rewrites) -> list[list[Recomputation]]:
        """For each stage, the layers in which the policy for recomputation saves memory."""
        if (key := (self.in_chunks(rewrites), rewrites.recompute)) not in self._recomputable:
            self._recomputable[key] = [] if key[1] == "none" else recomputable_layers(*key)
        return [
            [layer for layer in self._recomputable[key] if layer.chunk % rewrites.stages == stage]
            for stage in range(rewrites.stages)
        ]

    def recomputing_all(self, rewrites: Rewrites) -> Rewrites:
        return replace(rewrites, recomputed_layers=tuple(map(len, self.recomputable(rewrites))))

    def recomputed(self, rewrites: Rewrites) -> Recomputation:
        pairs = zip(self.recomputable(rewrites), rewrites.recomputed_layers, strict=False)
        return Recomputation.of_all([layer for layers, count in pairs for layer in layers[:count]])

    def complete(self, request: Request) -> Plan:
        """The plan of least modelled cost among those that the request allows."""
        return self.plan(self.solve(request, track_memory=False).picks, request.rewrites)

    def solve(self, request: Request, track_memory: bool) -> Solved:
        recomputed = self.recomputed(request.rewrites)
        costs = self._variable_costs(recomputed)
        for variable, allowed in request.allowed.items():
            restricted = np.full(len(costs[variable]), np.inf)
            restricted[list(allowed)] = costs[variable][list(allowed)]
            costs[variable] = restricted
        limit = request.memory_limit
        held = self._usage(request.rewrites) if track_memory or limit is not None else None
        memory = Memory(held.sizes, held.spans, limit) if held and limit is not None else None
        problem = Problem(costs, self._edges(request, recomputed), memory)
        shared: Sequence[int] = range(len(costs))
        if self._ties_layers:
            problem, shared = tie(
                problem, self._stage_roles(request.rewrites), held.window if held else 0
            )
        solution = solve(problem, refine_seconds=request.refine_seconds)
        picks = [solution.choices[variable] for variable in shared]
        peak = int(held.over_time(picks).max()) if held else 0
        return Solved(picks, solution.cost, peak)

    def plan(self, picks: Sequence[int], rewrites: Rewrites) -> Plan:
        chosen = zip(self.graph.nodes, self.choices, picks, strict=False)
        shardings = {node.name: choices[pick] for node, choices, pick in chosen}
        held = {name: end.port.layouts[picks[end.variable]] for name, end in self.held.items()}
        graph, recomputed = self.in_chunks(rewrites), self.recomputed(rewrites)
        plan = recomputing(graph, recomputed, self.mesh, shardings, held, rewrites)
        return replace(plan, repeats=self.repeats)

    @property
    def _ties_layers(self) -> bool:
        return bool(self.repeats) or len(self.choice_counts) > _TIED_ABOVE

    def _usage(self, rewrites: Rewrites) -> Usage:
        if (key := replace(rewrites, passes=(), bucket_bytes=0)) not in self._usages:
            self._usages[key] = usage(self, rewrites)
        return self._usages[key]

    def _stage_roles(self, rewrites: Rewrites) -> list[Hashable]:
        """Layers are tied only within a stage, so that each stage can have its own sharding."""
        if not rewrites.cuts:
            return self._roles
        graph = self.in_chunks(rewrites)
        names = [node.outputs[0].name for node in self.graph.nodes] + [n for n, _ in self.hubs]
        stages = (chunk_of(graph, name) % rewrites.stages for name in names)
        return list(zip(self._roles, stages, strict=True))

    def _variable_costs(self, recomputed: Recomputation) -> list[np.ndarray]:
        costs = [np.zeros(count) for count in self.choice_counts[len(self.choices) :]]
        runs = (
            self._variables.runs(node) * (1 + (node.name in recomputed.nodes))
            for node in self.graph.nodes
        )
        return [each * count for each, count in zip(self.node_costs, runs, strict=True)] + costs

    def _edges(
        self, request: Request, recomputed: Recomputation
    ) -> list[tuple[int, int, np.ndarray]]:
        state_may_move = "shard-optimizer" in request.rewrites.passes
        weight = request.comm_weight * self.cost.comm_correction
        scaled: dict[Hashable, np.ndarray] = {}
        edges = []
        tables = [
            self._table(route, route.is_state and not state_may_move, request.allowed)
            for route in self.routes
        ]
        for route, table in zip(self.routes, tables, strict=True):
            count = route.repeats * (1 + (route.nodes <= recomputed.nodes))
            if (key := (id(table), count)) not in scaled:
                choices = np.ix_(route.source.port.distinct[1], route.target.port.distinct[1])
                scaled[key] = np.nan_to_num(table)[choices] * (weight * count)
            edges.append((route.source.variable, route.target.variable, scaled[key]))
        return edges + self._expert_edges

    @cached_property
    def _expert_edges(self) -> list[tuple[int, int, np.ndarray]]:
        """Products with the same ids share their all-to-alls, and are priced so. That holds only
        if they all send the rows to the same ranks."""

        def trips(variable: int) -> list[Hashable]:
            node = self.graph.nodes[variable]
            pairs = ((expert_axes(node, each), each.inputs[2]) for each in self.choices[variable])
            return [(axes, ids.axes) if axes else None for axes, ids in pairs]

        edges, firsts, tables = [], dict[str, int](), dict[Hashable, np.ndarray]()
        for variable, node in enumerate(self.graph.nodes):
            if node.op in EXPERT_PRODUCTS:
                first = firsts.setdefault(node.inputs[2].name, variable)
                key = self.classes[first], self.classes[variable]
                if key not in tables:
                    own = trips(variable)
                    differs = [[a != b for b in own] for a in trips(first)]
                    tables[key] = np.where(differs, _DISCOURAGED, 0.0)
                if first != variable:
                    edges.append((first, variable, tables[key]))
        return edges

    @property
    def node_costs(self) -> list[np.ndarray]:
        """Each node's time under each of its choices, by what the cost model knows now."""
        if self._node_costs[0] != self.cost.corrections.version:
            known: dict[Hashable, np.ndarray] = {}
            for node, choices, key in zip(
                self.graph.nodes, self.choices, self.classes, strict=True
            ):
                if key not in known:
                    times = [self.cost.sharded(node, each, self.graph.sizes) for each in choices]
                    known[key] = np.array(times)
            self._node_costs = self.cost.corrections.version, [known[key] for key in self.classes]
        return self._node_costs[1]

    @cached_property
    def classes(self) -> list[int]:
        """For each node, the first that does the same work and has the same choices."""
        first: dict[Hashable, int] = {}
        pairs = enumerate(zip(self.graph.nodes, self.choices, strict=True))
        return [first.setdefault((node.signature, id(choices)), i) for i, (node, choices) in pairs]

    @cached_property
    def _roles(self) -> list[Hashable]:
        return roles(self)

    def _table(
        self, route: Route, local_only: bool, allowed: Mapping[int, Sequence[int]]
    ) -> np.ndarray:
        """The prices between the distinct layouts of a route's ends. Only those that some request
        has allowed are worked out, and the others are NaN."""
        key = route.source.port, route.target.port, route.dtype, local_only
        (sources, _), (targets, _) = key[0].distinct, key[1].distinct
        if key not in self._tables:
            self._tables[key] = np.full((len(sources), len(targets)), np.nan)
        table = self._tables[key]
        rows, columns = (
            {port.distinct[1][choice] for choice in allowed[variable]}
            if variable in allowed
            else range(len(port.distinct[0]))
            for variable, port in (route.source, route.target)
        )
        for row, column in np.argwhere(np.isnan(table)).tolist():
            if row in rows and column in columns:
                table[row, column] = self._price(sources[row], targets[column], *key[2:])
        return table

    def _price(self, source: Layout, target: Layout, dtype: np.dtype, local_only: bool) -> float:
        key = source, target, dtype
        if key not in self._prices:
            self._prices[key] = self.cost.redistribution(*key, self.graph.sizes)
        return self._prices[key] + _DISCOURAGED * (local_only and not is_local(source, target))
