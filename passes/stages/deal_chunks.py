"""Makes the stages of a folded pipeline, in which one chunk stands for several of the model's.

Such a chunk has a single folded layer, and exchanges values only with its two neighbours. Its
lowered program is copied for each chunk that it stands for, and the copies are dealt out to the
stages. Stages that get the same copies go through the remaining passes only once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import TypeVar

from opgraph.build.rewrite import map_values
from opgraph.ir.graph import Node, Origin, Section, Value
from opgraph.ir.job import Job, Stage
from opgraph.ir.program import Program
from opgraph.ops.collectives import STAGE_RECEIVE, STAGE_SEND, STAGE_TRANSFERS
from passes.stages.split_stages import split_stages
from strategy.plan import Plan

_Item = TypeVar("_Item")


def chunks_stood_for(plan: Plan) -> list[range]:
    """For each chunk of the plan's graph, the chunks of the pipeline that it stands for."""
    rewrites = plan.rewrites
    firsts = {node.origin.layers[0] for node in plan.graph.nodes if node.origin.layers}
    inside = {n for n, cut in enumerate(rewrites.layer_cuts, 1) if cut not in firsts}
    starts = [number for number in range(rewrites.chunks + 1) if number not in inside]
    return [range(start, end) for start, end in pairwise(starts)]


def dealt(plan: Plan, lowered: Program, optimized: Callable[[Program], Program]) -> list[Program]:
    """The program of each stage. `optimized` runs the passes on one."""
    dealer, programs = _Dealer(plan, lowered), list[Program]()
    first_alike: dict[Hashable, int] = {}
    for stage in range(plan.rewrites.stages):
        first = first_alike.setdefault(dealer.kind_of(stage), stage)
        if first == stage:
            programs.append(optimized(dealer.assembled(stage)))
        else:
            programs.append(dealer.moved(programs[first], stage - first))
    return programs


class _Dealer:
    def __init__(self, plan: Plan, lowered: Program) -> None:
        self._stages, self._ranges = plan.rewrites.stages, chunks_stood_for(plan)
        self._parts = split_stages(lowered, len(self._ranges))
        self._part_of = [part for part, chunks in enumerate(self._ranges) for _ in chunks]
        self._bounds = 0, *plan.rewrites.layer_cuts
        self._channels: dict[tuple[int, int, int], int] = {}
        """By the chunk that sends, the chunk that receives, and a count among their transfers."""

    def _chunks(self, stage: int) -> range:
        return range(stage, len(self._part_of), self._stages)

    def _layers(self, first: int, end: int) -> tuple[int, int]:
        """The first layer of a range of chunks, and how many it has."""
        return self._bounds[first], self._bounds[end] - self._bounds[first]

    def _resized(self, chunk: int) -> dict[tuple[int, ...], tuple[int, int]]:
        """What becomes of the folded layer in the copy for one chunk."""
        chunks = self._ranges[self._part_of[chunk]]
        if len(chunks) == 1:
            return {}
        return {self._layers(chunks.start, chunks.stop): self._layers(chunk, chunk + 1)}

    def kind_of(self, stage: int) -> Hashable:
        return tuple(
            (self._part_of[chunk], *(count for _, count in self._resized(chunk).values()))
            for chunk in self._chunks(stage)
        )

    def assembled(self, stage: int) -> Program:
        copies = [self._copy(chunk) for chunk in self._chunks(stage)]
        joined = Job(tuple(Stage(copy, ()) for copy in copies)).program
        nodes = {node.name: node for node in joined.graph.nodes}.values()
        ordered = tuple(sorted(nodes, key=lambda node: node.origin.when))
        return replace(joined, graph=replace(joined.graph, nodes=ordered))

    def _copy(self, chunk: int) -> Program:
        """Its weights and values get names of their own, but for the tables that a stage shares."""
        program, resized = self._parts[self._part_of[chunk]], self._resized(chunk)
        graph, own = program.graph, set(program.graph.weights)
        for node in graph.nodes:
            is_table = node.origin.section == Section.SETUP and node.op is not STAGE_RECEIVE
            if not is_table or any(value.name in own for value in node.inputs):
                own.update([node.name], (value.name for value in node.outputs))

        def renamed(name: str) -> str:
            return f"{chunk}/{name}" if name in own else name

        @cache
        def placed(origin: Origin) -> Origin:
            number = chunk if origin.section.is_repeated else chunk % self._stages
            return replace(origin, chunk=number, layers=resized.get(origin.layers, origin.layers))

        transfers = dict(self._transfers(chunk))
        graph = map_values(graph, cache(lambda v: Value(renamed(v.name), v.dtype, v.shape)))
        nodes = (
            Node(
                renamed(node.name),
                node.op,
                node.inputs,
                node.outputs,
                {**node.attrs, **transfers.get(node.name, {})},
                placed(node.origin),
            )
            for node in graph.nodes
        )

        def rekeyed(group: Mapping[str, _Item]) -> dict[str, _Item]:
            return {renamed(name): item for name, item in group.items()}

        graph = replace(
            graph,
            nodes=tuple(nodes),
            weights=rekeyed(graph.weights),
            updates=rekeyed(graph.updates),
            gradients=rekeyed(graph.gradients),
        )
        return replace(
            program,
            graph=graph,
            arguments=rekeyed(program.arguments),
            gradients=rekeyed(program.gradients),
        )

    def _transfers(self, chunk: int) -> Iterator[tuple[str, dict[str, int]]]:
        """The name of each transfer in a chunk's copy, with its new channel and peer."""
        part, seen = self._part_of[chunk], Counter[Hashable]()
        nodes = [node for node in self._parts[part].graph.nodes if node.op in STAGE_TRANSFERS]
        for node in sorted(nodes, key=lambda each: each.attrs["channel"]):
            step = node.attrs["peer"] - part
            peer = chunk + step if abs(step) == 1 else self._ranges[node.attrs["peer"]].start
            ends = (chunk, peer) if node.op is STAGE_SEND else (peer, chunk)
            seen[ends] += 1
            yield node.name, self._connection(node, ends[0], ends[1], seen[ends])

    def _connection(self, node: Node, source: int, target: int, count: int) -> dict[str, int]:
        channel = self._channels.setdefault((source, target, count), len(self._channels))
        peer = target if node.op is STAGE_SEND else source
        return {"channel": channel, "peer": peer % self._stages}

    def moved(self, program: Program, stages: int) -> Program:
        """The same program for the stage that is `stages` further on."""
        channels = list(self._channels)
        placed = cache(lambda origin: replace(origin, chunk=origin.chunk + stages))

        def moved_node(node: Node) -> Node:
            attrs = node.attrs
            if node.op in STAGE_TRANSFERS:
                source, target, count = channels[attrs["channel"]]
                attrs = {**attrs, **self._connection(node, source + stages, target + stages, count)}
            return Node(node.name, node.op, node.inputs, node.outputs, attrs, placed(node.origin))

        nodes = tuple(map(moved_node, program.graph.nodes))
        return replace(program, graph=replace(program.graph, nodes=nodes))
