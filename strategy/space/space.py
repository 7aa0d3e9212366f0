"""The plans of one graph on one mesh, as a problem for the solver.

There is a variable for each node, whose choices are its shardings, and one for the held layout of
each input, weight, result and value with several consumers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.ir.dims import Shape
from opgraph.ir.graph import Graph, Value
from strategy.cost.model import CostModel
from strategy.layouts.factoring import Factoring, factor_graph
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.redistribution import is_local
from strategy.layouts.sharding import Sharding, candidates
from strategy.plan import Plan, Rewrites
from strategy.solver import Memory, Problem, solve
from strategy.space.tying import roles, tie
from strategy.space.usage import in_use, usage

_TIED_ABOVE = 2000
"""Variables. In a larger problem, repeated layers get the same strategies."""
_DISCOURAGED = 1e3
"""Seconds. Not infinite, so that a plan still exists when pins leave no other way."""


@dataclass(frozen=True, eq=False)
class FactoredGraph:
    graph: Graph
    factorings: Sequence[Factoring]
    shapes: Mapping[str, tuple[Shape, ...]]

    @classmethod
    def of(cls, graph: Graph) -> FactoredGraph:
        return cls(graph, *factor_graph(graph))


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
    variable: int
    port: Port


class Route(NamedTuple):
    source: End
    target: End
    dtype: np.dtype
    is_state: bool
    """It carries a trained weight, optimizer state, or a step of their update."""


@dataclass(frozen=True)
class Request:
    """What a trial asks of the solver."""

    allowed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For some variables, the only choices that may be taken."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    comm_weight: float = 1.0
    memory_limit: int | None = None


class Space:
    def __init__(
        self,
        factored: FactoredGraph,
        mesh: Mesh,
        cost: CostModel,
        expressible: Callable[[Layout], bool] | None = None,
    ) -> None:
        self.factored, self.graph, self.mesh, self.cost = factored, factored.graph, mesh, cost
        self.choices: list[Sequence[Sharding]] = []
        """Per node. Variable i is node i."""
        self.made: dict[str, End] = {}
        self.held: dict[str, End] = {}
        self.routes: list[Route] = []
        self._layouts: dict[Layout, Layout] = {}
        self._ports: dict[tuple[Layout, ...], Port] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self._prices: dict[Hashable, float] = {}
        self._expressible = expressible
        self._node_costs: tuple[int, list[np.ndarray]] = -1, []
        self._connect(self._add_nodes())

    def complete(self, request: Request) -> Plan:
        """The plan of least modelled cost among those that the request allows."""
        return self.solve(request, track_memory=False)[0]

    def solve(self, request: Request, track_memory: bool) -> tuple[Plan, int]:
        """That plan and, if memory is tracked, its peak in the solver's model."""
        costs = [*self.node_costs, *(np.zeros(len(end.port.layouts)) for end in self.held.values())]
        for variable, allowed in request.allowed.items():
            restricted = np.full(len(costs[variable]), np.inf)
            restricted[list(allowed)] = costs[variable][list(allowed)]
            costs[variable] = restricted
        widened = "shard-optimizer" in request.rewrites.passes
        scaled: dict[int, np.ndarray] = {}
        edges = []
        for route in self.routes:
            table = self._table(route, local_only=route.is_state and not widened)
            if id(table) not in scaled:
                scaled[id(table)] = table * (request.comm_weight * self.cost.comm_correction)
            edges.append((route.source.variable, route.target.variable, scaled[id(table)]))
        limit = request.memory_limit
        problem = Problem(costs, edges, None if limit is None else Memory(*self._usage, limit))
        if len(costs) > _TIED_ABOVE:
            problem, shared = tie(problem, self._roles)
            picks = np.array(solve(problem).choices)[shared].tolist()
        else:
            picks = solve(problem).choices
        shardings = tuple(choices[pick] for choices, pick in zip(self.choices, picks, strict=False))
        held = {name: end.port.layouts[picks[end.variable]] for name, end in self.held.items()}
        plan = Plan(self.graph, self.mesh, shardings, held, request.rewrites)
        return plan, int(in_use(*self._usage, picks).max()) if track_memory else 0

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
    def _usage(self) -> tuple[list[np.ndarray], list[tuple[int, int]]]:
        return usage(self)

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
        known: dict[Hashable, tuple[list[Sharding], list[Port], list[Port]]] = {}
        for variable, node in enumerate(self.graph.nodes):
            key = self.factored.factorings[variable], tuple(v.name in pending for v in node.inputs)
            if key not in known:
                found = candidates(key[0], self.mesh, key[1])
                if self._expressible:
                    found = [c for c in found if all(map(self._expressible, c.inputs + c.outputs))]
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
        collected = {value.name for value in (*graph.outputs.values(), *graph.probes.values())}
        updated = {value.name: name for name, value in graph.updates.items()}
        for name, value in graph.values.items():  # weights come before their updates
            source, users = self.made.get(name), read[name]
            if name in updated:
                users = [*users, self.held[updated[name]]]
            settled = source is None or name in collected
            shared = source is not None and len(users) > 1 and len(source.port.distinct[0]) > 1
            if settled or shared:
                hub = self._hold(value, [*filter(None, [source]), *users], settled)
                if source:
                    self.routes.append(Route(source, hub, value.dtype, graph.is_state(name)))
                source = hub
            assert source
            is_state = graph.is_state(name)
            self.routes += [Route(source, user, value.dtype, is_state) for user in users]

    def _hold(self, value: Value, ends: Sequence[End], settled: bool) -> End:
        """Add a variable for a held layout: any that a neighbour can have, or replicated."""
        layouts = {Layout.replicated(self.mesh, self.factored.shapes[value.name]): None}
        for port in dict.fromkeys(end.port for end in ends):
            layouts |= dict.fromkeys(port.distinct[0])
        # Users that summed two axes in different orders would not see the same value.
        most = 0 if settled else 1
        layouts = dict.fromkeys(x.with_pending(()) if len(x.pending) > most else x for x in layouts)
        self.held[value.name] = End(len(self.choices) + len(self.held), self._port(list(layouts)))
        return self.held[value.name]

    def _table(self, route: Route, local_only: bool) -> np.ndarray:
        key = route.source.port, route.target.port, route.dtype, local_only
        if key not in self._tables:
            (sources, rows), (targets, columns) = key[0].distinct, key[1].distinct
            prices = [[self._price(a, b, *key[2:]) for b in targets] for a in sources]
            self._tables[key] = np.array(prices)[np.ix_(rows, columns)]
        return self._tables[key]

    def _price(self, source: Layout, target: Layout, dtype: np.dtype, local_only: bool) -> float:
        key = source, target, dtype
        if key not in self._prices:
            self._prices[key] = self.cost.redistribution(*key, self.graph.sizes)
        return self._prices[key] + _DISCOURAGED * (local_only and not is_local(source, target))
