"""The variables of a space, their choices, and the routes that values take between them.

There is a variable for each node, whose choices are its shardings. A *hub* is one more variable,
whose choices are layouts that a value passes through on the way to several consumers. Each input,
weight, result and value with several consumers has a hub for the layout in which it is held.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Node, Phase, Value
from opgraph.ops.matmul import MATMUL
from opgraph.ops.micro_batches import is_repeated
from opgraph.structure.repeats import Repeats
from strategy.layouts.factoring import FactoredGraph, Factoring
from strategy.layouts.layout import Layout, Mesh
from strategy.layouts.sharding import Sharding, candidates
from strategy.space.factor_kinds import Limit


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


class Variables:
    def __init__(
        self,
        factored: FactoredGraph,
        mesh: Mesh,
        limits: Sequence[Limit],
        expressible: Callable[[Layout], bool] | None,
        micro_batches: int,
        repeats: Repeats,
    ) -> None:
        self.factored, self.graph, self.mesh, self.repeats = factored, factored.graph, mesh, repeats
        self.choices: list[Sequence[Sharding]] = []
        """Per node. Variable i is node i."""
        self.made: dict[str, End] = {}
        self.held: dict[str, End] = {}
        self.hubs: list[tuple[str, End]] = []
        """Each hub's value and variable, in the order of the variables."""
        self.routes: list[Route] = []
        self._limits, self._expressible, self._micro_batches = limits, expressible, micro_batches
        self._counts = {node: repeats.count(node) for node in self.graph.nodes}
        self._layouts: dict[Layout, Layout] = {}
        self._ports: dict[tuple[Layout, ...], Port] = {}
        self._connect(self._add_nodes())

    def runs(self, node: Node) -> int:
        """How often a step runs a node, or one for which it stands, without recomputation."""
        return self._repeats(node.origin.section.is_repeated) * self._counts[node]

    def _repeats(self, repeated: bool) -> int:
        return self._micro_batches if repeated else 1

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
