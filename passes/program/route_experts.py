"""Runs the products of experts on rows that are sorted by expert, on the ranks that have them.

Each product becomes a sort, a grouped product, and the way back. Under expert parallelism the sort
includes an all-to-all. Nodes that work on each row alone, such as the activation, do not care where
a row lies, so they run on the *routed* rows too. A layer thus needs one trip a pass. Any other
reader gets the rows back in the tokens' order, so an unusual layer is slower but still right.

Ranks that split the experts' hidden features all need the same rows. If those come from other
hosts, each rank fetches only its share of the columns, and they gather those within the host.

The rows that a rank gets from others depend on the data. PyTorch's devices allocate what arrives,
and the program has the number that `imbalance` predicts. numpy devices fix their arrays ahead, so
they have room for all rows of the group. No token is dropped in either case.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import Any

from opgraph.build.rewrite import Rewriter, without_dead_code
from opgraph.ir.box import Box, chunk, coordinate, position_in
from opgraph.ir.dims import Dim, evaluate, product, substitute, symbols_in
from opgraph.ir.graph import Graph, Node, Origin, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.experts import COMBINE, DISPATCH, EXPERT_PRODUCTS, stack_of
from opgraph.ops.routing import with_rows
from opgraph.ops.shapes import with_dim
from strategy.cost.collectives import shares_trips
from strategy.layouts.factoring import factor_node
from strategy.layouts.layout import Axes, Mesh

_PRECISION = 256
"""The planned rows are a whole number of these parts of a group's rows."""


def route_experts(
    graph: Graph, mesh: Mesh, imbalance: float, has_arena: bool, devices_per_host: int | None
) -> Graph:
    if all(node.op not in EXPERT_PRODUCTS for node in graph.nodes):
        return graph
    return _Router(graph, mesh, imbalance, has_arena, devices_per_host).result()


@dataclass(frozen=True, eq=False)
class _Routing:
    """Where one tensor of ids sends the rows. The values are those of `opgraph/ops/routing.py`."""

    order: Tensor
    places: Tensor
    counts: Tensor
    rows: Dim
    """How many a routed tensor has."""
    owned: Dim
    """How many experts the rank has."""
    grouped: dict[str, Any]
    exchange: dict[str, Any]
    """The attributes of its grouped products, and of its all-to-alls if it has any."""

    @cached_property
    def read(self) -> Tensor:
        """This and `arrivals` are made at their first use, so that the device has work while the
        host waits for the counts, and while it launches the small kernels."""
        return self.counts.apply("ReadCounts")

    @cached_property
    def arrivals(self) -> tuple[Tensor, ...]:
        attrs = {"first": self.grouped["first"], "experts": self.owned, "rows": self.rows}
        return self.counts.apply("Arrivals", self.read, **attrs)


def _operands_with_rows(node: Node) -> tuple[int, ...]:
    """Their positions, if each row of the results comes from the same row of these alone."""
    is_placed = node.op.localize and not node.op.view  # Its attributes may say where a row lies.
    if is_placed or node.op.product or node.op.name == "Check" or not node.op.rule:
        return ()
    if not all(value.rank > 1 for value in node.outputs) or not (
        node.op.kernel or node.op.view or node.op.expansion
    ):
        return ()
    factoring = factor_node(node)
    rows = factoring.outputs[0][0]
    if len(rows) > 1 or rows[0].factor is None or any(y[0] != rows for y in factoring.outputs):
        return ()
    found = []
    for position, operand in enumerate(factoring.inputs):
        if any(rows[0] in parts for parts in operand):
            if operand[0] != rows or len(operand) < 2:
                return ()
            found.append(position)
    return tuple(found)


class _Router:
    def __init__(
        self, graph: Graph, mesh: Mesh, imbalance: float, has_arena: bool, per_host: int | None
    ) -> None:
        self._graph, self._b, self._per_host = graph, Rewriter(graph), per_host
        self._mesh, self._imbalance, self._has_arena = mesh, imbalance, has_arena
        self._routings: dict[Hashable, _Routing] = {}
        self._made: dict[str, tuple[Tensor, _Routing, Origin]] = {}
        """The values that were computed on routed rows."""
        self._copies: dict[Hashable, Tensor] = {}
        self._restored: set[str] = set()
        self._under_way: dict[str, Callable[[], None]] = {}
        """What ends each value's way back. It waits for a reader, so that kernels may run while
        the rows travel."""

    def result(self) -> Graph:
        results = {value.name for value in self._graph.results}
        for node in self._graph.nodes:
            if node.op in EXPERT_PRODUCTS:
                self._product(node)
            elif not self._on_routed_rows(node):
                for value in node.inputs:
                    self._in_order(value, node.origin)
                self._b.keep(node)
            for value in node.outputs:
                if value.name in results:
                    self._in_order(value, node.origin)
        return without_dead_code(self._b.result())

    def _routing(self, node: Node) -> _Routing:
        ids, first = node.inputs[2], node.attrs.get("first", 0)
        total, owned = node.attrs.get("total"), stack_of(node).shape[0]
        key = ids.name, first, total or owned, node.origin.section.is_repeated
        if key not in self._routings:
            with self._b.naming(f"{ids.name}/Route", node.origin):
                sorting = self._in_order(ids, node.origin).apply("Route", experts=total or owned)
                if total:
                    self._routings[key] = self._between_ranks(sorting, first, owned, total)
                else:
                    grouped = {"first": 0, "filled": 1.0}
                    order, places, counts = sorting
                    routing = _Routing(order, places, counts, ids.size, owned, grouped, {})
                    self._routings[key] = routing
        return self._routings[key]

    def _axes_in(self, place: Dim) -> Axes:
        names = set(symbols_in(place))
        return tuple(axis for axis in range(len(self._mesh)) if str(coordinate(axis)) in names)

    def _members(self, axes: Axes) -> tuple[int, Dim]:
        """How many ranks a group has, and which of them this one is."""
        return prod(self._mesh[axis] for axis in axes), position_in(self._mesh, axes)

    def _sharing(self, node: Node, routing: _Routing, width: Dim) -> Axes:
        """The axes among whose ranks the columns of a product's tokens are dealt out to travel."""
        axes, trip = self._axes_in(node.attrs.get("hidden", 0)), routing.exchange.get("axes", ())
        return axes if shares_trips(self._mesh, trip, axes, width, self._per_host) else ()

    def _own_columns(self, rows: Dim, width: Dim, sharing: Axes) -> tuple[Box, Box]:
        """The rank's share of a matrix, and all of it."""
        start, count = chunk(width, *self._members(sharing))
        factors = (rows,), (width,)
        return Box(factors, (0, start), (rows, count)), Box(factors, (0, 0), (rows, width))

    def _on_rows(self, origin: Origin, routing: _Routing, positions: tuple[int, ...]) -> Origin:
        """The origin of a node whose operands at these positions have routed rows."""
        varies = routing.exchange and not self._has_arena
        return replace(origin, varying_rows=positions if varies else ())

    def _between_ranks(
        self, sorting: tuple[Tensor, ...], first: Dim, owned: Dim, total: int
    ) -> _Routing:
        """Every member learns all members' counts, from which each works out what it exchanges."""
        (order, places, counts), axes = sorting, self._axes_in(first)
        members, member = self._members(axes)
        factors = (members,), (total,)
        have, want = Box(factors, (member, 0), (1, total)), Box(factors, (0, 0), (members, total))
        counts = counts.apply("AllGather", axes=axes, have=have, want=want)
        most = substitute(order.shape[0], {str(coordinate(axis)): 0 for axis in axes})
        share = min(1.0, self._imbalance * ceil(total / members) / total)
        parts = ceil(share * members * _PRECISION)
        rows = most * members if self._has_arena else (most * parts + _PRECISION - 1) // _PRECISION
        grouped = {"first": first, "filled": share if self._has_arena else 1.0}
        exchange = {"axes": axes, "first": first, "imbalance": share * members}
        return _Routing(order, places, counts, rows, owned, grouped, exchange)

    def _product(self, node: Node) -> None:
        routing, (first, second, ids), (result,) = self._routing(node), node.inputs, node.outputs
        slots, origin = evaluate(ids.shape[1], {}), node.origin
        sharing = self._sharing(node, routing, (result if node.op is COMBINE else first).shape[1])
        if node.op is COMBINE:
            rows = self._routed(first, routing, origin, 1)
        else:
            rows = self._routed(first, routing, origin, slots, sharing)
        if node.op in (DISPATCH, COMBINE):
            operands = rows, self._in_order(second, origin)
            name, attrs = "GroupedMatMul", {"transposed": node.attrs["transposed"]}
        else:
            pair = rows, self._routed(second, routing, origin, 1)
            operands = pair[::-1] if node.attrs["transposed"] else pair
            name, attrs = "GroupedGradient", {"experts": node.attrs["experts"]}
        with self._b.naming(f"{node.name}/{name}", origin):
            y = self._b.apply(name, *operands, routing.counts, **attrs, **routing.grouped)
        if node.op is DISPATCH:
            self._made[result.name] = y, routing, origin
        elif node.op is COMBINE:
            self._bring_back(y, routing, origin, slots, result, sharing)
        else:
            self._b.name_last(result)

    def _on_routed_rows(self, node: Node) -> bool:
        """Adds the node there, unless it mixes rows, or more would have to be routed for it than
        is routed already."""
        routing = next((self._made[v.name][1] for v in node.inputs if v.name in self._made), None)
        positions = _operands_with_rows(node) if routing else ()
        if (
            not routing
            or not positions
            or not all(v.is_float or v.dtype == bool for v in node.inputs)
        ):
            return False
        widths = [0, 0]
        for value in (node.inputs[position] for position in positions):
            is_there = value.name in self._made and self._made[value.name][1] is routing
            widths[is_there] += evaluate(product(value.shape[1:]), self._graph.sizes)
        if not widths[True] or widths[False] > widths[True]:
            return False
        inputs = tuple(
            self._routed(value, routing, node.origin, 1).value
            if position in positions
            else self._in_order(value, node.origin).value
            for position, value in enumerate(node.inputs)
        )
        outputs = tuple(
            Value(f"{value.name}/routed", value.dtype, with_dim(value.shape, 0, routing.rows))
            for value in node.outputs
        )
        attrs = with_rows(node.attrs, routing.rows)
        origin = self._on_rows(node.origin, routing, positions)
        made = self._b.keep(Node(node.name, node.op, inputs, outputs, attrs, origin))
        for value, rows in zip(node.outputs, made, strict=True):
            self._made[value.name] = rows, routing, node.origin
        return True

    def _routed(
        self, value: Value, routing: _Routing, origin: Origin, slots: int, sharing: Axes = ()
    ) -> Tensor:
        """A copy that took an all-to-all is kept for the backward pass. Others are made again."""
        if slots == 1 and value.name in self._made and self._made[value.name][1] is routing:
            return self._made[value.name][0]
        key = value.name, routing, slots, None if routing.exchange else origin.phase
        if key not in self._copies:
            x = self._in_order(value, origin)
            with self._b.naming(f"{value.name}/SortRows", origin):
                if sharing:
                    own, whole = self._own_columns(value.shape[0], value.shape[1], sharing)
                    x = x.apply("LocalSlice", have=whole, want=own)
                x = x.apply("SortRows", routing.order, slots=slots)
            if routing.exchange:
                with self._b.naming(f"{value.name}/ToExperts", origin):
                    x = x.apply(
                        "ToExperts",
                        routing.read,
                        rows=routing.rows,
                        slots=slots,
                        **routing.exchange,
                    )
                    x = x.apply("SortRows", routing.arrivals[0], slots=1)
            if sharing:
                own, whole = self._own_columns(routing.rows, value.shape[1], sharing)
                with self._b.naming(f"{value.name}/columns", self._on_rows(origin, routing, (0,))):
                    x = x.apply("AllGather", axes=sharing, have=own, want=whole)
            self._copies[key] = x
        return self._copies[key]

    def _in_order(self, value: Value, reader: Origin) -> Tensor:
        """The value as the lowered program had it."""
        if value.name in self._made and value.name not in self._restored:
            rows, routing, maker = self._made[value.name]
            self._restored.add(value.name)
            self._bring_back(
                rows, routing, reader if reader.when == maker.when else maker, 1, value
            )
        if value.name in self._under_way:
            self._under_way.pop(value.name)()
        return Tensor(self._b, value)

    def _bring_back(
        self,
        rows: Tensor,
        routing: _Routing,
        origin: Origin,
        slots: int,
        result: Value,
        sharing: Axes = (),
    ) -> None:
        """Over the axes `sharing`, the result is a pending sum. So a rank may give the whole sum of
        some columns, and zeros for the others."""
        if sharing:
            own, whole = self._own_columns(rows.shape[0], rows.shape[1], sharing)
            with self._b.naming(f"{result.name}/columns", self._on_rows(origin, routing, (0,))):
                rows = rows.apply(
                    "ReduceScatter", axes=sharing, reduction="sum", have=whole, want=own
                )
        if routing.exchange:
            with self._b.naming(f"{result.name}/FromExperts", origin):
                count = routing.order.shape[0]
                rows = rows.apply("SortRows", routing.arrivals[1], slots=1)
                rows = rows.apply(
                    "FromExperts", routing.read, rows=count, slots=slots, **routing.exchange
                )

        def unsort() -> None:
            with self._b.naming(f"{result.name}/UnsortRows", origin):
                y = rows.apply("UnsortRows", routing.places, slots=slots)
                if sharing:
                    y.apply("Unslice", axis=1, start=own.offset(1), step=1, size=result.shape[1])
            self._b.name_last(result)

        self._under_way[result.name] = unsort
        if not routing.exchange:
            self._in_order(result, origin)
