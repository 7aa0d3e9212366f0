"""Cuts a lowered program into one program for each stage of a pipeline.

Where a stage reads what another computes, each rank sends its shard to the rank with the same
coordinates there, so the value has one layout on both sides. A value goes straight to the stage
that needs it, past any in between. A weight that two stages read is held and updated by both, and
for that they exchange their parts of its gradient once a step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from opgraph.ir.graph import Graph, Node, Origin, Section, Value
from opgraph.ir.program import Program
from opgraph.ops.collectives import STAGE_RECEIVE, STAGE_SEND
from opgraph.structure.chunks import main_nodes

Place = tuple[Section, int]
"""A section and a chunk."""


def split_stages(program: Program, stages: int) -> list[Program]:
    if stages == 1:
        return [program]
    splitter = _Splitter(program.graph, stages)
    return [program.with_graph(splitter.graph_of(stage)) for stage in range(stages)]


class _Splitter:
    def __init__(self, graph: Graph, stages: int) -> None:
        self._graph, self._stages = graph, stages
        self._main = main_nodes(graph) | {n for n in graph.nodes if n.origin.on_one_stage}
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._nodes: list[list[tuple[float, Node]]] = [[] for _ in range(stages)]
        """Each stage's nodes, with their positions within their sections."""
        self._has: list[set[str]] = [set() for _ in range(stages)]
        self._channels = 0
        for node in sorted(self._main, key=lambda each: (each.origin.when, self._positions[each])):
            stage, place = node.origin.chunk % stages, (node.origin.section, node.origin.chunk)
            self._provide(stage, node.inputs, place)
            self._add(stage, node, place)
        last = stages - 1
        self._provide(last, graph.outputs.values(), (Section.FINISH, last))
        for stage in range(stages):
            self._complete(stage)
        self._has[last] |= graph.updates.keys() - set().union(*self._has)
        self._complete(last)

    def graph_of(self, stage: int) -> Graph:
        graph, has = self._graph, self._has[stage]
        ordered = sorted(self._nodes[stage], key=lambda pair: (pair[1].origin.when, pair[0]))
        return replace(
            graph,
            inputs=tuple(value for value in graph.inputs if value.name in has),
            weights={name: weight for name, weight in graph.weights.items() if name in has},
            nodes=tuple(node for _, node in ordered),
            outputs=graph.outputs if stage == self._stages - 1 else {},
            updates=self._of_held(stage, graph.updates),
            gradients=self._of_held(stage, graph.gradients),
        )

    def _of_held(self, stage: int, values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in values.items() if name in self._has[stage]}

    def _complete(self, stage: int) -> None:
        """Add the gradient and the update of each weight that the stage holds, and of its state."""
        count = None
        while count != (count := len(self._has[stage])):
            for group in (self._graph.gradients, self._graph.updates):
                self._provide(stage, self._of_held(stage, group).values(), (Section.FINISH, stage))

    def _add(self, stage: int, node: Node, place: Place, position: float | None = None) -> None:
        position = self._positions[node] if position is None else position
        origin = replace(node.origin, section=place[0], chunk=place[1])
        self._nodes[stage].append((position, replace(node, origin=origin)))
        self._has[stage].update(value.name for value in node.outputs)

    def _provide(self, stage: int, values: Iterable[Value], place: Place) -> None:
        """Have these values on a stage for a reader at `place`, by computing or receiving them."""
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()).name in self._has[stage]:
                continue
            maker = self._graph.producers.get(value.name)
            if maker is None:
                self._has[stage].add(value.name)
            elif maker in self._main:
                self._transfer(value, maker, stage, place)
            else:
                is_early = maker.origin.section == Section.SETUP
                self._add(stage, maker, (Section.SETUP, stage) if is_early else place)
                waiting += maker.inputs

    def _transfer(self, value: Value, maker: Node, stage: int, place: Place) -> None:
        made = maker.origin.section, maker.origin.chunk
        source, (section, chunk) = made[1] % self._stages, place
        sent: Place
        if section == Section.FINISH:
            sent = section, source
        elif made[0] == Section.FORWARD and chunk > made[1]:  # with the forward pass, and is kept
            sent, place = made, (Section.FORWARD, chunk)
        else:
            sent = Section.BACKWARD, made[1]
        self._channels += 1
        name, position = f"{value.name}/to{stage}", self._positions[maker] + 0.5
        origin = Origin(maker.origin.scope, phase=maker.origin.phase, planned=maker.origin.planned)
        attrs = {"channel": self._channels, "peer": stage}
        token = Value(name, *STAGE_SEND.output_types([value], attrs)[0])
        send = Node(f"{name}/send", STAGE_SEND, (value,), (token,), attrs, origin)
        self._add(source, send, sent, position if sent == made else -1)
        attrs = {**attrs, "peer": source, "shape": value.shape, "dtype": value.dtype.name}  # type: ignore[dict-item]
        receive = Node(f"{name}/receive", STAGE_RECEIVE, (), (value,), attrs, origin)
        self._add(stage, receive, place, position)
