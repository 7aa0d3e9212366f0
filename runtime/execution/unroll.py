"""Writes a stage's actions out as one plain graph, with a copy of a section per micro-batch.

The executor then needs to know nothing of micro-batches, and its memory plan frees each
micro-batch's values at the earliest moment under any schedule.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opgraph.build.rewrite import map_values
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import substitute
from opgraph.ir.graph import Graph, Node, Section, Value
from opgraph.ir.job import MICRO, Job, Message
from opgraph.ops.collectives import STAGE_RECEIVE
from opgraph.ops.elementwise import CAST
from opgraph.ops.joining import CONCAT
from opgraph.ops.micro_batches import ACCUMULATE, JOIN_MICRO_BATCHES
from opgraph.ops.record import Operator
from opgraph.ops.shapes import like_first

_ADD_INTO = Operator("AddInto", like_first, kernel=np.add, blockwise=True)
"""Adds a term to an accumulator, which may be of a wider type."""


class _Unroller:
    def __init__(self, micro_batches: int) -> None:
        self.nodes: dict[Node, Node] = {}
        """Each new node, and the node of the stage that it is a copy of."""
        self._count = micro_batches
        self._copies: list[dict[str, Value]] = [{} for _ in range(micro_batches)]
        self._terms: dict[Node, list[Value]] = {}

    def add(self, node: Node, micro_batch: int) -> None:
        if node.origin.section == Section.LAST_BACKWARD:
            self.nodes[self._copy(node, micro_batch, "")] = node
        elif node.origin.once or not node.origin.section.is_repeated:
            if micro_batch == 0:
                self.nodes[self._copy(node, 0 if node.origin.once else -1, "")] = node
        elif node.op in (ACCUMULATE, JOIN_MICRO_BATCHES):
            self._collect(node, micro_batch)
        else:
            self.nodes[self._copy(node, micro_batch, f"#{micro_batch}")] = node

    def _copy(self, node: Node, micro_batch: int, suffix: str) -> Node:
        copies, number = self._copies[micro_batch], {MICRO: micro_batch % self._count}

        def renamed(value: Value) -> Value:
            shape = tuple(substitute(dim, number) for dim in value.shape)
            return copies.get(value.name) or replace(value, shape=shape)

        def bound(attrs: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: map_values(each, renamed, bound) if isinstance(each, Graph) else each
                for name, each in bind_attrs(attrs, number).items()
            }

        for value in node.outputs:
            copies[value.name] = replace(renamed(value), name=value.name + suffix)
        inputs, outputs = tuple(map(renamed, node.inputs)), tuple(map(renamed, node.outputs))
        return Node(node.name + suffix, node.op, inputs, outputs, bound(node.attrs), node.origin)

    def _collect(self, node: Node, micro_batch: int) -> None:
        """The node for the last micro-batch defines the value that later sections read."""
        (operand,), (result,) = node.inputs, node.outputs
        terms = self._terms.setdefault(node, [])
        terms.append(self._copies[micro_batch].get(operand.name, operand))
        suffix = "" if micro_batch == self._count - 1 else f"#{micro_batch}"
        result = replace(result, name=result.name + suffix)
        if node.op is JOIN_MICRO_BATCHES:
            if suffix:
                return
            op, attrs = CONCAT, {"axis": node.attrs["axis"]}
        else:
            op, attrs = (_ADD_INTO, {}) if micro_batch else (CAST, {"dtype": result.dtype.name})
        self.nodes[Node(node.name + suffix, op, tuple(terms), (result,), attrs, node.origin)] = node
        terms[:] = [result]

    def final(self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: self._copies[-1].get(value.name, value) for name, value in values.items()}


def _in_order(job: Job, number: int) -> Iterator[tuple[Node, int]]:
    """A stage's nodes as they run, with their micro-batches.

    A link delivers in order, so a receive first takes whatever was sent ahead of its message.
    """
    stage = job.stages[number]
    receives = {n.attrs["channel"]: n for n in stage.program.graph.nodes if n.op is STAGE_RECEIVE}
    peers = {node.attrs["peer"] for node in receives.values()}
    arriving = {peer: iter(job.messages(peer, number)) for peer in peers}
    received: set[Message] = set()
    for action in stage.actions:
        for node in stage.nodes(action):
            if node.op is not STAGE_RECEIVE:
                yield node, action.micro_batch
                continue
            while Message(node.attrs["channel"], action.micro_batch) not in received:
                received.add(message := next(arriving[node.attrs["peer"]]))
                yield receives[message.channel], message.micro_batch


def unroll(job: Job, number: int) -> tuple[Graph, list[Node]]:
    """One stage's whole step, and for each of its nodes the node of the job that it copies."""
    stage = job.stages[number]
    graph = stage.program.graph
    if stage.actions[0].section == Section.WHOLE:
        return graph, list(graph.nodes)
    unroller = _Unroller(job.micro_batches)
    for node, micro_batch in _in_order(job, number):
        unroller.add(node, micro_batch)
    plain = (replace(n, origin=replace(n.origin, section=Section.WHOLE)) for n in unroller.nodes)
    groups = {
        kind: unroller.final(getattr(graph, kind)) for kind in ("outputs", "updates", "gradients")
    }
    return replace(graph, nodes=tuple(plain), **groups), list(unroller.nodes.values())  # type: ignore[arg-type]
