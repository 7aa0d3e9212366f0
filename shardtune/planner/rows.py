"""A row of the table: the job of one plan without a pipeline, taken apart by blocks.

Each call and each allocation of the job belongs to one block. Blocks overlap in time, since one's
weights are gathered while the one before computes. So an event's *position* counts the matrix
products since its block's first, and may lie before the block's start or past its end. Blocks can
then be put in any sequence, and sorting by position gives the order in which that would run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import Any, NamedTuple

import numpy as np

from opgraph.ir.box import coordinates
from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ops.collectives import AMONG_RANKS, COLLECTIVES, WAIT, awaited
from opgraph.ops.packing import PACK
from opgraph.ops.record import nbytes
from opgraph.ops.routing import READ_COUNTS
from opgraph.structure.chunks import main_nodes
from shardtune.planner.predict import Candidate
from strategy.cost.memory import COLUMN, Use, stage_memory
from strategy.space.cutting import Blocks

_NODE_STEP = 2.0**-20
"""What each node after a product adds to the position. No graph has enough nodes to reach 1."""
_BACKWARDS = (Phase.RECOMPUTE, Phase.BACKWARD)
_IN_ORDER = (Section.SETUP, Section.FORWARD)
"""The other sections go through the blocks from the last to the first."""


class Kind(IntEnum):
    KERNEL, BLOCKING, START, WAIT, READ = range(5)
    """The last is a kernel whose result the host waits for."""


class Call(NamedTuple):
    """An event of a section's time. The fields are numbers, or arrays of them for many calls."""

    position: Any
    kind: Any
    seconds: Any
    launch: Any
    """The host's seconds."""
    axes: Any
    """Of a collective, as a set of bits."""
    number: Any
    """Equal for the start of a collective and for the wait for it."""
    is_late: Any
    """Whether only the last micro-batch makes it."""
    hands_on: Any
    """Whether its result is for another block."""


class Events(NamedTuple):
    """What one block does in one section."""

    table: np.ndarray
    """A row for each event, whose first column is its position."""
    products: int


@dataclass(eq=False)
class BlockCost:
    """What one block costs on one device."""

    number: int
    calls: dict[Section, Events] = field(default_factory=dict)
    changes: dict[Section, Events] = field(default_factory=dict)
    """Of memory. The columns after the position are those of `Changes`."""
    resident: np.ndarray = field(default_factory=lambda: np.zeros(len(Use), np.int64))
    crossing: dict[Section, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The bytes of each value that would be sent over a cut before the block."""
    borrows: set[int] = field(default_factory=set)
    """The earlier blocks whose weights it reads too, as a tied head does."""
    gradient_bytes: int = 0
    """Of its largest gradient."""


def in_sequence(events: Sequence[Events], section: Section) -> tuple[np.ndarray, np.ndarray]:
    """The columns of these blocks' events in the order in which they happen, and which block each
    is of."""
    events = events if section in _IN_ORDER else events[::-1]
    table = np.concatenate([each.table for each in events])
    blocks = np.repeat(np.arange(len(events)), [len(each.table) for each in events])
    starts = np.cumsum([0, *(each.products for each in events)])
    order = np.argsort(table[:, 0] + starts[blocks], kind="stable")
    return table[order].T, blocks[order]


class _Places:
    """For each node of a program: its section, its position, and the blocks that it works for."""

    def __init__(self, graph: Graph, block_of: Mapping[str, int], sizes: Mapping[str, int]) -> None:
        """`block_of` has the blocks of the plan's nodes and of its weights."""
        self.shares = list(_shares(graph, block_of, sizes))
        self.blocks = [max(shares, key=shares.__getitem__) for shares in self.shares]
        products = [index for index, node in enumerate(graph.nodes) if node.op.product]
        self.turn = next((n for n in products if graph.nodes[n].origin.phase in _BACKWARDS), inf)
        """The first product of the backward pass."""
        self.sections = [  # A step of one micro-batch has no sections yet.
            node.origin.section.runs_in
            or (
                Section.BACKWARD
                if index >= self.turn or node.origin.phase in _BACKWARDS
                else Section.FORWARD
            )
            for index, node in enumerate(graph.nodes)
        ]
        keys = list(zip(self.sections, self.blocks, strict=True))
        counted = set(products)
        has_products = {keys[index] for index in counted}
        for index, node in enumerate(graph.nodes):  # Without products, a first node stands in.
            if keys[index] not in has_products and not node.op.view:
                has_products.add(keys[index])
                counted.add(index)
        self.positions: list[float] = []
        self.running: list[int] = []
        """For each node, the block of the latest product."""
        self._starts: dict[tuple[Section, int], int] = {}
        self.products: dict[tuple[Section, int], int] = defaultdict(int)
        passed, latest = 0, 0
        for index, key in enumerate(keys):
            if index in counted:
                passed, latest = passed + 1, index
                self._starts.setdefault(key, passed)
                self.products[key] += 1
            self.positions.append(passed + (index - latest) * _NODE_STEP)
            self.running.append(self.blocks[latest])
        self._events: dict[tuple[Section, int], list[tuple[float, ...]]] = defaultdict(list)

    def add(self, index: int, block: int, *columns: float, later: float = 0.0) -> None:
        """Note an event of a block, at a node or by `later` after it."""
        key, position = (self.sections[index], block), self.positions[index]
        start = self._starts.setdefault(key, int(position))
        self._events[key].append((position - start + later, *columns))

    def events(self, block: int, width: int) -> dict[Section, Events]:
        return {
            section: Events(
                np.array(self._events[section, block], float).reshape(-1, width),
                self.products[section, block],
            )
            for section in Section
        }


def _shares(
    graph: Graph, block_of: Mapping[str, int], sizes: Mapping[str, int]
) -> Iterator[dict[int, float]]:
    """A bucket of fused collectives is shared among its tensors' blocks, by their bytes."""
    owners = {value.name: {block_of.get(value.name, 0): 1.0} for value in graph.arguments}
    for node in graph.nodes:
        shares = owners[node.inputs[0].name] if node.inputs else {0: 1.0}
        if node.op is PACK:
            amounts = {value.name: nbytes(value.at(sizes)) or 1 for value in node.inputs}
            shares, total = defaultdict(float), sum(amounts.values())
            for name, amount in amounts.items():
                for block, share in owners[name].items():
                    shares[block] += share * amount / total
        elif node.origin.planned and (len(shares) == 1 or node.op not in (*COLLECTIVES, WAIT)):
            shares = {block_of[node.origin.planned]: 1.0}
        owners |= {value.name: shares for value in node.outputs}
        yield shares


def _on_activations(graph: Graph) -> set[Node]:
    """The main nodes but for those that only carry a weight's gradient to its update."""
    found, main = set[Node](), main_nodes(graph)
    for node in reversed(graph.nodes):
        readers = (reader for value in node.outputs for reader in graph.consumers[value.name])
        is_needed = node.origin.phase == Phase.FORWARD or node.op.product
        if node in main and (is_needed or not found.isdisjoint(readers)):
            found.add(node)
    return found


class Row:
    """The cost of each block of the graph, under one plan and one policy for recomputation."""

    def __init__(self, candidate: Candidate, blocks: Blocks, stages: int) -> None:
        """The job is priced as one of so many `stages`, which may share their cores."""
        self.candidate, planned, graph = candidate, candidate.plan.graph, candidate.program.graph
        self.blocks = [BlockCost(number) for number in range(max(blocks.sequence) + 1)]
        self._counts = np.bincount(blocks.sequence).tolist()
        self._sizes = {**graph.sizes, **coordinates(candidate.plan.mesh, 0)}
        self._block_of = {
            node.name: blocks.of_nodes[
                node.origin.forward if node.origin.phase == Phase.RECOMPUTE else node.name
            ]
            for node in planned.nodes
        }
        for name, weight in planned.weights.items():
            first, *others = sorted({self._block_of[n.name] for n in planned.consumers[name]}) or [
                0
            ]
            self._block_of.setdefault(name, first)
            for number in others if weight.value.rank > 1 else ():
                self.blocks[number].borrows.add(first)
        self.places = _Places(graph, self._block_of, self._sizes)
        self._add_calls(graph, stages)
        self._add_memory()

    def _add_calls(self, graph: Graph, stages: int) -> None:
        job, cost, places = self.candidate.job, self.candidate.predictor.cost, self.places
        costs, self.launching = cost.costs_and_launches(job)
        crowding = cost.crowding((job.devices, stages)) / cost.crowding((job.devices,))
        self.seconds = [
            crowding * each for each in cost.predict([c._replace(repeats=1) for c in costs])
        ]
        """Of one call of each of the job's nodes."""
        background, self.on_activations = awaited(graph.nodes), _on_activations(graph)
        numbers = {value.name: n for n, node in enumerate(graph.nodes) for value in node.outputs}
        for index, node in enumerate(graph.nodes):
            kind, number, axes = Kind.READ if node.op is READ_COUNTS else Kind.KERNEL, index, 0
            if node.op is WAIT:
                kind, number = Kind.WAIT, numbers[node.inputs[0].name]
            elif node.op in AMONG_RANKS:
                kind = Kind.START if node.outputs[0].name in background else Kind.BLOCKING
                axes = sum(1 << axis for axis in node.attrs["axes"])
            hands_on = node in self.on_activations and self._add_crossings(node, index, numbers)
            flags = node.origin.section == Section.LAST_BACKWARD, hands_on
            if kind != Kind.KERNEL or hands_on or self.seconds[index] or self.launching[index]:
                for block, share in places.shares[index].items():
                    times = share * self.seconds[index], share * self.launching[index]
                    places.add(index, block, kind, *times, axes, number, *flags)
        for owner in self.blocks:
            owner.calls = places.events(owner.number, len(Call._fields))

    def _add_crossings(self, node: Node, index: int, numbers: Mapping[str, int]) -> bool:
        """Returns whether another block reads one of the node's results."""
        graph, places, found = self.candidate.program.graph, self.places, False
        own, section = places.blocks[index], places.sections[index]
        for value in node.outputs:
            readers = [numbers[each.outputs[0].name] for each in graph.consumers[value.name]]
            ends = [own, *(places.blocks[n] for n in readers if places.sections[n] == section)]
            for block in self.blocks[min(ends) + 1 : max(ends) + 1]:
                block.crossing[section].append(nbytes(value.at(self._sizes)))
                found = True
        return found

    def _add_memory(self) -> None:
        job, hardware = self.candidate.job, self.candidate.predictor.cost.hardware
        self.memory = stage_memory(job.stages[0], job.backend, hardware)
        nodes = self.memory.graph.nodes
        places = self.memory_places = _Places(self.memory.graph, self._block_of, self._sizes)
        # A static buffer is resident too, and belongs to the block of the node that fills it.
        makers = zip(nodes, places.blocks, strict=True)
        owners = {value.name: block for node, block in makers for value in node.outputs}
        owners |= self._block_of
        for each in self.memory.allocations:
            first, last, size = each.block.first, each.block.last, each.block.nbytes
            if each.is_resident:
                self.blocks[owners.get(each.value, 0)].resident[each.column] += size
                continue
            shares, is_freed = places.shares[first], last < len(nodes)
            is_saved = is_freed and each.column == COLUMN[Use.ACTIVATIONS]
            if is_saved and places.blocks[last] > places.blocks[first]:
                shares = places.shares[last]  # Past a cut, it is the reader's stage that keeps it.
            for block, share in shares.items():
                amount = round(share * size)
                places.add(first, block, amount, each.column, each.begins)
                if is_freed:
                    later = self._left_out(places, block, last) + _NODE_STEP / 2
                    places.add(last, block, -amount, each.column, each.ends, later=later)
                if each.column == COLUMN[Use.GRADIENTS]:
                    owner = self.blocks[block]
                    owner.gradient_bytes = max(owner.gradient_bytes, amount)
        for owner in self.blocks:
            owner.changes = places.events(owner.number, 4)

    def _left_out(self, places: _Places, block: int, index: int) -> float:
        """A value may outlive all layers, as the head's term of a tied gradient does. In the whole
        model it then lives past more products than the graph has."""
        section, running = places.sections[index], places.running[index]
        is_later = running > block if section in _IN_ORDER else running < block
        if not is_later or self._counts[block] > 1 or self._counts[running] > 1:
            return 0.0
        between = range(min(block, running) + 1, max(block, running))
        return sum((self._counts[n] - 1) * places.products[section, n] for n in between)
