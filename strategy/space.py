"""The plans of one graph on one mesh, as a problem for the solver.

There is a variable for each node, whose choices are its shardings, and one for the held layout of
each input, weight, result and value with several consumers.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.dims import Shape
from opgraph.graph import Graph, Value
from strategy.cost import CostModel
from strategy.factoring import Factoring, factor_graph
from strategy.layout import Layout, Mesh
from strategy.plan import Plan, Rewrites
from strategy.redistribution import LOCAL, redistribute
from strategy.sharding import Sharding, candidates
from strategy.solver import Problem, solve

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
    itemsize: int
    is_state: bool
    """It carries a trained weight, optimizer state, or a step of their update."""


@dataclass(frozen=True)
class Request:
    """What a trial asks of the solver."""

    allowed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For some variables, the only choices that may be taken."""
    rewrites: Rewrites = field(default_factory=Rewrites)
    comm_weight: float = 1.0


class Space:
    def __init__(self, factored: FactoredGraph, mesh: Mesh, cost: CostModel) -> None:
        self.factored, self.graph, self.mesh, self.cost = factored, factored.graph, mesh, cost
        self.choices: list[Sequence[Sharding]] = []
        """Per node. Variable i is node i."""
        self.held: dict[str, End] = {}
        self.routes: list[Route] = []
        self._ports: dict[tuple[Layout, ...], Port] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self._prices: dict[Hashable, float] = {}
        self._connect(*self._add_nodes())

    def complete(self, request: Request) -> Plan:
        """The plan of least modelled cost among those that the request allows."""
        costs = [*self.node_costs, *(np.zeros(len(end.port.layouts)) for end in self.held.values())]
        for variable, allowed in request.allowed.items():
            permitted = np.isin(np.arange(len(costs[variable])), allowed)
            costs[variable] = np.where(permitted, costs[variable], np.inf)
        widened = "shard-optimizer" in request.rewrites.passes
        scaled: dict[int, np.ndarray] = {}
        edges = []
        for route in self.routes:
            table = self._table(route, local_only=route.is_state and not widened)
            if id(table) not in scaled:
                scaled[id(table)] = table * request.comm_weight
            edges.append((route.source.variable, route.target.variable, scaled[id(table)]))
        picks = solve(Problem(costs, edges)).choices
        shardings = tuple(choices[pick] for choices, pick in zip(self.choices, picks, strict=False))
        held = {name: end.port.layouts[picks[end.variable]] for name, end in self.held.items()}
        return Plan(self.graph, self.mesh, shardings, held, request.rewrites)

    @cached_property
    def node_costs(self) -> list[np.ndarray]:
        known: dict[Hashable, np.ndarray] = {}
        costs = []
        for node, choices in zip(self.graph.nodes, self.choices, strict=True):
            if (key := (node.signature, id(choices))) not in known:
                known[key] = np.array(
                    [self.cost.sharded(node, c, self.graph.sizes) for c in choices]
                )
            costs.append(known[key])
        return costs

    def _port(self, layouts: Sequence[Layout]) -> Port:
        return self._ports.setdefault(tuple(layouts), Port(tuple(layouts)))

    def _add_nodes(self) -> tuple[dict[str, End], dict[str, list[End]]]:
        """Enumerate every node's choices. Returns each value's producer and consumers."""
        made: dict[str, End] = {}
        read: dict[str, list[End]] = {name: [] for name in self.graph.values}
        pending: set[str] = set()
        known: dict[Hashable, tuple[list[Sharding], list[Port], list[Port]]] = {}
        for variable, node in enumerate(self.graph.nodes):
            key = self.factored.factorings[variable], tuple(v.name in pending for v in node.inputs)
            if key not in known:
                found = candidates(key[0], self.mesh, key[1])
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
                made[value.name] = End(variable, port)
                if any(x.pending and x.reduction == "sum" for x in port.distinct[0]):
                    pending.add(value.name)
        return made, read

    def _connect(self, made: dict[str, End], read: dict[str, list[End]]) -> None:
        graph = self.graph
        collected = {value.name for value in (*graph.outputs.values(), *graph.probes.values())}
        updated = {value.name: name for name, value in graph.updates.items()}
        for name, value in graph.values.items():  # weights come before their updates
            source, users = made.get(name), read[name]
            if name in updated:
                users = [*users, self.held[updated[name]]]
            settled = source is None or name in collected
            shared = source is not None and len(users) > 1 and len(source.port.distinct[0]) > 1
            if settled or shared:
                hub = self._hold(value, [*filter(None, [source]), *users], settled)
                if source:
                    self.routes.append(
                        Route(source, hub, value.dtype.itemsize, graph.is_state(name))
                    )
                source = hub
            assert source
            is_state = graph.is_state(name)
            self.routes += [Route(source, user, value.dtype.itemsize, is_state) for user in users]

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
        key = route.source.port, route.target.port, route.itemsize, local_only
        if key not in self._tables:
            (sources, rows), (targets, columns) = key[0].distinct, key[1].distinct
            prices = [[self._price(a, b, *key[2:]) for b in targets] for a in sources]
            self._tables[key] = np.array(prices)[np.ix_(rows, columns)]
        return self._tables[key]

    def _price(self, source: Layout, target: Layout, itemsize: int, local_only: bool) -> float:
        key = source, target, itemsize, local_only
        if key not in self._prices:
            price = self.cost.redistribution(source, target, itemsize, self.graph.sizes)
            moves = local_only and any(s.op not in LOCAL for s in redistribute(source, target))
            self._prices[key] = price + _DISCOURAGED * moves
        return self._prices[key]
