"""The plans of one graph on one mesh, as a problem for the solver.

There is a variable for each node, whose choices are its shardings. A *hub* is one more variable,
whose choices are layouts that a value passes through on the way to several consumers. Each input,
weight, result and value with several consumers has a hub for the layout in which it is held.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Graph, Node, Phase, Value
from opgraph.ops.experts import EXPERT_PRODUCTS
from opgraph.ops.matmul import MATMUL
from opgraph.ops.micro_batches import is_repeated
from opgraph.structure.chunks import in_chunks
from opgraph.structure.repeats import Repeats
from opgraph.training.recompute import Recomputation, recomputable_layers
from strategy.cost.model import CostModel
from strategy.layouts.factoring import FactoredGraph, Factoring
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.redistribution import is_local
from strategy.layouts.sharding import Sharding, candidates, expert_axes
from strategy.plan import Plan, Rewrites, recomputing
from strategy.solver import Memory, Problem, solve
from strategy.space.factor_kinds import Limit
from strategy.space.meshes import axis_roles
from strategy.space.tying import roles, tie
from strategy.space.usage import Usage, chunk_of, usage

_TIED_ABOVE = 2000
"""Variables. In a larger problem, repeated layers get the same strategies."""
_DISCOURAGED = 1e3
"""Seconds. Not infinite, so that a plan still exists when pins leave no other way."""


@dataclass(frozen=True, eq=False)
class Port:
    """The layout that one tensor has under each choice of a variable. Repeated layers share
    their ports, and with them their edge tables."""

    layouts: tuple[Layout, ...]

    @cached_property
    def distinct(self) -> tuple[list[Layout], list[int]]:
        """The distinct layouts, and which of them each choice has."""
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(self.layouts))}
        return list(numbers), [numbers[layout] for layout in self.layouts]


class End(NamedTuple):
    """One end of a route: a variable, and the value's layout under each of its choices."""

    variable: int
    port: Port


class Route(NamedTuple):
    """The way of a value from one variable to another, which costs a redistribution."""

    source: End
    target: End
    dtype: np.dtype
    is_state: bool
    """It carries a trained weight, optimizer state, or a step of their update."""
    repeats: int
    """How often it is taken in a step."""
    nodes: frozenset[str]
    """The nodes at its ends. If all of them are recomputed, it is taken twice as often."""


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


def choices_within(
    factoring: Factoring,
    mesh: Mesh,
    may_be_pending: Sequence[bool],
    limit: Limit,
    expressible: Callable[[Layout], bool] | None = None,
) -> list[Sharding]:
    """The shardings of one node that a limit leaves."""
    of_experts = () if expressible else limit.expert_axes  # Placements cannot say an all-to-all.
    found = candidates(factoring, mesh, may_be_pending, limit.axes, of_experts)
    if expressible:
        found = [each for each in found if all(map(expressible, each.inputs + each.outputs))]
    if limit.merit:
        most = max(map(limit.merit, found))
        found = [each for each in found if limit.merit(each) == most]
    return found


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
        self._counts = {node: self.repeats.count(node) for node in factored.graph.nodes}
        self.factored, self.graph, self.mesh, self.cost = factored, factored.graph, mesh, cost
        self.choices: list[Sequence[Sharding]] = []
        """Per node. Variable i is node i."""
        self.made: dict[str, End] = {}
        self.held: dict[str, End] = {}
        self.hubs: list[tuple[str, End]] = []
        """Each hub's value and variable, in the order of the variables."""
        self.routes: list[Route] = []
        self._micro_batches = micro_batches
        self._chunked: dict[tuple[str, ...], Graph] = {}
        self._recomputable: dict[tuple[Graph, str], list[Recomputation]] = {}
        self._usages: dict[Rewrites, Usage] = {}
        self._layouts: dict[Layout, Layout] = {}
        self._ports: dict[tuple[Layout, ...], Port] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self._prices: dict[Hashable, float] = {}
        self._expressible = expressible
        self._node_costs: tuple[int, list[np.ndarray]] = -1, []
        self._limits = limits or axis_roles(factored, mesh)
        self._connect(self._add_nodes())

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

    def _repeats(self, repeated: bool) -> int:
        return self._micro_batches if repeated else 1

    def _variable_costs(self, recomputed: Recomputation) -> list[np.ndarray]:
        costs = [np.zeros(count) for count in self.choice_counts[len(self.choices) :]]
        runs = (
            self._repeats(node.origin.section.is_repeated)
            * self._counts[node]
            * (1 + (node.name in recomputed.nodes))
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

    def _port(self, layouts: Sequence[Layout]) -> Port:
        """Equal layouts become one object, which makes them quick to look up."""
        shared = tuple(self._layouts.setdefault(layout, layout) for layout in layouts)
        return self._ports.setdefault(shared, Port(shared))

    def _add_nodes(self) -> dict[str, list[End]]:
        """Enumerate every node's choices. Returns each value's consumers."""
        read: dict[str, list[End]] = {name: [] for name in self.graph.values}
        pending: set[str] = set()
        known: dict[tuple, tuple[list[Sharding], list[Port], list[Port]]] = {}
        for variable, (node, limit) in enumerate(zip(self.graph.nodes, self._limits, strict=True)):
            check_deadline()
            arrives_pending = tuple(value.name in pending for value in node.inputs)
            key = self.factored.factorings[variable], arrives_pending, limit
            if key not in known:
                found = choices_within(key[0], self.mesh, arrives_pending, limit, self._expressible)
                inputs = [self._port(each) for each in zip(*(c.inputs for c in found), strict=True)]
                outputs = [
                    self._port(each) for each in zip(*(c.outputs for c in found), strict=True)
                ]
                known[key] = found, inputs, outputs
            found, inputs, outputs = known[key]
            self.choices.append(found)
            for value, port in zip(node.inputs, inputs, strict=True):
                read[value.name].append(End(variable, port))
            for value, port in zip(node.outputs, outputs, strict=True):
                self.made[value.name] = End(variable, port)
                if any(x.pending and x.reduction == "sum" for x in port.distinct[0]):
                    pending.add(value.name)
        return read

    def _connect(self, read: dict[str, list[End]]) -> None:
        graph = self.graph
        collected = {value.name for value in (*graph.outputs.values(), *graph.gradients.values())}
        updated = {value.name: name for name, value in graph.updates.items()}
        for name, value in graph.values.items():  # weights come before their updates
            check_deadline()
            source, users, maker = self.made.get(name), read[name], graph.producers.get(name)
            is_made_once = not (maker and is_repeated(maker))
            rereads = is_made_once and any(self._is_repeated(user) for user in users)
            if name in updated:
                users = [*users, self.held[updated[name]]]
            settled = source is None or name in collected
            may_move = source is not None and any(x.used for x in source.port.distinct[0])
            if settled or (may_move and (len(users) > 1 or rereads)):
                renewed = self.made.get(graph.updates[name].name) if name in graph.updates else None
                neighbours = [*filter(None, [source]), *users, *filter(None, [renewed])]
                hub = self.held[name] = self._hub(value, neighbours, settled)
                if source:
                    self._route(value, source, hub, [], not is_made_once)
                source = hub
            assert source
            self._fan_out(value, source, users)

    def _fan_out(self, value: Value, source: End, users: Sequence[End]) -> None:
        """Lowering shares a gathered copy among the readers of one phase, but does not keep it for
        the backward pass. So forward products that read one saved value get a hub of their own.
        That prices sequence parallelism: the value is held split, and gathered once for them."""
        nodes = {user: self._node_of(user) for user in users}
        products = [
            user
            for user, node in nodes.items()
            if node and node.op is MATMUL and node.origin.phase == Phase.FORWARD
        ]
        is_saved = any(node and node.origin.phase == Phase.BACKWARD for node in nodes.values())
        shared = products if len(products) > 1 and is_saved and value.name in self.held else []
        if shared:
            gathered = self._hub(value, shared, settled=True)
            self._route(value, source, gathered, shared, self._is_repeated(shared[0]))
        for user in users:
            start = gathered if user in shared else source
            self._route(value, start, user, [user], self._is_repeated(user))

    def _node_of(self, end: End) -> Node | None:
        return self.graph.nodes[end.variable] if end.variable < len(self.choices) else None

    def _is_repeated(self, end: End) -> bool:
        node = self._node_of(end)
        return node is not None and node.origin.section.is_repeated

    def _route(
        self, value: Value, source: End, target: End, readers: Sequence[End], repeated: bool
    ) -> None:
        ends = [self.graph.producers.get(value.name), *map(self._node_of, readers)]
        names = frozenset(node.name if node else "" for node in ends)
        is_state = self.graph.is_state(value.name)
        copies = (
            self._counts[ends[-1]]
            if ends[-1]
            else self.repeats.count_of_value(self.graph, value.name)
        )
        count = self._repeats(repeated) * copies
        dtype = min(value.dtype, self.graph.at_rest(value.name).dtype, key=lambda x: x.itemsize)
        self.routes.append(Route(source, target, dtype, is_state, count, names))

    def _hub(self, value: Value, ends: Sequence[End], settled: bool) -> End:
        """Add a variable for a layout: any that a neighbour can have, or replicated.

        A `settled` layout has no pending reduction.
        """
        layouts = {Layout.replicated(self.mesh, self.factored.shapes[value.name]): None}
        for port in dict.fromkeys(end.port for end in ends):
            layouts |= dict.fromkeys(port.distinct[0])
        # Users that summed two axes in different orders would not see the same value.
        most = 0 if settled else 1
        layouts = dict.fromkeys(x.with_pending(()) if len(x.pending) > most else x for x in layouts)
        is_frozen = value.name in self.graph.weights and value.name not in self.graph.updates
        if is_frozen and ends:
            layouts |= dict.fromkeys(self._shards_of(list(layouts), ends[0].variable))
        end = End(len(self.choices) + len(self.hubs), self._port(list(layouts)))
        self.hubs.append((value.name, end))
        return end

    def _shards_of(self, layouts: Sequence[Layout], reader: int) -> list[Layout]:
        """Further layouts for a frozen weight. A trained one gets its shards from its update."""
        axes = self._limits[reader].frozen_axes
        axes = tuple(range(len(self.mesh))) if axes is None else axes
        shards = [layout.spread_over(axes) for layout in layouts]
        return [x for x in shards if self._expressible is None or self._expressible(x)]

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
