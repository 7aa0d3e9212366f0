"""Predicts a job's memory from the same memory plan by which devices lay their values out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.ir.box import coordinates
from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ir.job import Action, Job, Stage
from opgraph.ops.collectives import COLLECTIVES, STAGE_SEND
from opgraph.ops.fused import FUSED
from opgraph.ops.head_loss import HEAD_LOSS
from opgraph.ops.micro_batches import ACCUMULATE, is_repeated
from opgraph.ops.packing import PACK
from opgraph.structure.memory_plan import BLOCK_BYTES, Block, MemoryPlan
from strategy.cost.hardware import Hardware
from strategy.cost.head_loss import slices_of
from strategy.cost.other_frameworks import as_run_by
from strategy.cost.torch_kernels import CUBLAS_BYTES, memory_orders, scratch_blocks

_SCRATCH_BLOCKS = 4
"""About how many blocks fused kernels and their temporaries take."""
_CURVE_POINTS = 400


class Use(StrEnum):
    """What memory is used for."""

    WEIGHTS = "weights"
    """With the copies of them that a step gathers or casts."""
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    """The inputs, and the values that are saved or recomputed for the backward pass."""
    TEMPORARIES = "temporaries"
    BUFFERS = "buffers"
    """Of links, collectives and fused kernels."""


_FIRST, _EACH, _LAST = range(3)
"""The micro-batches in which a block is allocated or freed."""
COLUMN = {use: column for column, use in enumerate(Use)}


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory of one device during a step."""

    curve: np.ndarray
    """Bytes, with a row for each moment and a column for each `Use`. It includes the peak."""
    progress: np.ndarray
    """For each row, the share of the step's allocations and releases that have happened."""

    @property
    def peak(self) -> int:
        return int(self.curve.sum(axis=1).max())

    @property
    def at_peak(self) -> dict[Use, int]:
        return dict(zip(Use, self.curve[self.curve.sum(axis=1).argmax()].tolist(), strict=True))


class Allocation(NamedTuple):
    """A block of the memory plan, with its use."""

    block: Block
    column: int
    """Its use, as a column of a footprint's curve."""
    begins: int
    ends: int
    """In which micro-batches it is allocated, and in which it is freed."""
    value: str
    """The first that it holds. Empty for a kernel's own temporary."""

    @property
    def is_resident(self) -> bool:
        return bool(self.block.argument) or self.block.first < 0


class StageMemory(NamedTuple):
    """All the memory that a device of one stage takes at some time."""

    graph: Graph
    """The blocks' lifetimes count in its nodes."""
    allocations: list[Allocation]
    buffers: int
    """The bytes that libraries and fused kernels hold all the time."""


class Changes:
    """What one section allocates and frees, in order."""

    def __init__(self, nbytes: np.ndarray, columns: np.ndarray, turns: np.ndarray) -> None:
        """`nbytes` is negative for a release, and `turns` says in which micro-batches it is."""
        self._nbytes, self._columns, self._turns = nbytes, columns, turns
        self.extent = cache(self._extent)

    def __len__(self) -> int:
        return len(self._nbytes)

    def _made(self, first: int, last: int) -> np.ndarray:
        return np.where((first <= self._turns) & (self._turns <= last), self._nbytes, 0)

    def _extent(self, first: int, last: int) -> tuple[int, int]:
        """The most bytes that it has on top of those at its start, and the change in the end."""
        made = self._made(first, last)
        return int(made.cumsum().max(initial=0)), int(made.sum())

    def levels(self, first: int, last: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The fullest moment of every `stride` and the last one, with the change until each."""
        by_use = np.zeros((len(self), len(Use)), np.int64)
        by_use[np.arange(len(self)), self._columns] = self._made(first, last)
        levels = by_use.cumsum(axis=0)
        totals = np.pad(levels.sum(axis=1), (0, -len(self) % stride), mode="edge")
        fullest = totals.reshape(-1, stride).argmax(axis=1) + np.arange(0, len(self), stride)
        moments = np.append(fullest, len(self) - 1)
        return moments, levels[moments]


def footprints(job: Job, link_bytes: int = 0, hardware: Hardware | None = None) -> list[Footprint]:
    """For each stage, on its first rank, which has the largest shards.

    `link_bytes` is what a device sets aside for talking to one peer.
    """
    return [
        _footprint(
            stage, stage_memory(stage, job.backend, hardware), link_bytes * (job.devices - 1)
        )
        for stage in job.stages
    ]


def stage_memory(stage: Stage, backend: str, hardware: Hardware | None) -> StageMemory:
    """A block is new in every micro-batch, or else it is allocated only once and freed by the last
    micro-batch."""
    graph, on_torch, on_gpu = (
        stage.program.graph,
        backend != "numpy",
        bool(hardware and hardware.gpu),
    )
    if hardware and on_gpu:
        graph = as_run_by(hardware.software, graph)
    sizes = {**graph.sizes, **coordinates(stage.program.mesh, 0)}
    plan = MemoryPlan(graph, sizes, memory_orders(graph, on_gpu) if on_torch else None)
    uses = _uses(graph, plan)
    if on_torch:
        scratch = scratch_blocks(graph, plan, hardware or Hardware())
        uses |= dict.fromkeys(scratch, Use.TEMPORARIES)
    for index, node in enumerate(graph.nodes):
        if node.op is HEAD_LOSS:
            uses[Block(slices_of(node.at(sizes)).scratch_bytes, index, index)] = Use.TEMPORARIES
    values = {block: name for name, block in reversed(plan.own.items())}
    allocations = []
    for block, use in uses.items():
        maker = graph.nodes[block.first] if block.first >= 0 else None
        turns = _FIRST, _LAST
        if maker and is_repeated(maker):
            turns = _EACH, _EACH
        elif maker and maker.origin.section == Section.LAST_BACKWARD:
            turns = _LAST, _LAST
        allocations.append(Allocation(block, COLUMN[use], *turns, values.get(block, "")))
    buffers = _scratch_bytes(graph, plan) + _sending_bytes(graph, plan)
    return StageMemory(graph, allocations, buffers + (CUBLAS_BYTES if on_gpu else 0))


def _gradient_values(graph: Graph) -> set[str]:
    """The weights' gradients, and the terms and copies from which they are put together."""
    names = {value.name for value in graph.gradients.values()}
    for node in reversed(graph.nodes):
        moves = node.op.view or node.op in (*COLLECTIVES, ACCUMULATE) or node.op.name == "Cast"
        if moves and any(value.name in names for value in node.outputs):
            names.update(value.name for value in node.inputs)
    return names


def _uses(graph: Graph, plan: MemoryPlan) -> dict[Block, Use]:
    """A block that is written over in place keeps the use of its first value."""
    uses = {plan.own[value.name]: Use.ACTIVATIONS for value in graph.inputs}
    for name in graph.weights:
        uses[plan.own[name]] = Use.OPTIMIZER if graph.is_optimizer_state(name) else Use.WEIGHTS
    gradients = _gradient_values(graph)
    for node in graph.nodes:
        for name in (value.name for value in node.outputs if value.name in plan.own):
            block = plan.own[name]
            reader = graph.nodes[min(block.last, len(graph.nodes) - 1)]
            if name in graph.of_weights:
                use = Use.WEIGHTS
            elif name in gradients:
                use = Use.GRADIENTS
            elif node.op is PACK:
                use = Use.BUFFERS
            else:
                use = Use.ACTIVATIONS if _is_saved(node, reader) else Use.TEMPORARIES
            uses.setdefault(block, use)
    return uses


def _is_saved(maker: Node, last_reader: Node) -> bool:
    made_forward = maker.origin.phase in (Phase.FORWARD, Phase.RECOMPUTE)
    return made_forward and last_reader.origin.phase not in (Phase.FORWARD, maker.origin.phase)


def _scratch_bytes(graph: Graph, plan: MemoryPlan) -> int:
    """For the blocks of fused kernels."""
    results = (node.outputs[0] for node in graph.nodes if node.op is FUSED)
    largest = max((prod(plan.shapes[v.name]) * v.dtype.itemsize for v in results), default=0)
    return _SCRATCH_BLOCKS * min(largest, BLOCK_BYTES)


def _sending_bytes(graph: Graph, plan: MemoryPlan) -> int:
    """For the copy of a tensor that waits until another stage reads it."""
    sent = (node.inputs[0] for node in graph.nodes if node.op is STAGE_SEND)
    return max((prod(plan.shapes[v.name]) * v.dtype.itemsize for v in sent), default=0)


def _footprint(stage: Stage, memory: StageMemory, link_bytes: int) -> Footprint:
    nodes, level = memory.graph.nodes, np.zeros(len(Use), np.int64)
    level[COLUMN[Use.BUFFERS]] = memory.buffers + link_bytes
    sections: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
    for each in memory.allocations:
        block = each.block
        if each.is_resident:
            level[each.column] += block.nbytes
            continue
        for at, sign, turn in ((block.first, 1, each.begins), (block.last, -1, each.ends)):
            if at < len(nodes):
                section = nodes[at].origin.section.runs_in, nodes[at].origin.chunk
                sections[section].append((at, -sign, sign * block.nbytes, each.column, turn))

    @cache
    def changes(*section: Hashable) -> Changes:
        return Changes(*np.array(sorted(sections[section]), np.int64).reshape(-1, 5).T[2:])

    return replay(level, stage.actions, changes)


def turns_of(actions: Sequence[Action]) -> list[tuple[Section, int, int, int]]:
    """Each action's section and chunk, and the first and the last kind of turn that it is."""
    final = max(action.micro_batch for action in actions)
    return [
        (
            section,
            chunk,
            _EACH if micro else _FIRST,
            _EACH if micro < final and section.is_repeated else _LAST,
        )
        for section, micro, chunk in actions
    ]


def replay(
    level: np.ndarray, actions: Sequence[Action], changes: Callable[[Section, int], Changes]
) -> Footprint:
    """`level` has the bytes for each use at the start, and `changes` takes section and chunk."""
    turns = [(changes(kind, chunk), first, last) for kind, chunk, first, last in turns_of(actions)]
    stride = max(1, sum(len(each) for each, *_ in turns) // _CURVE_POINTS)
    levels_of = cache(Changes.levels)
    rows, moments, done = [level[None]], [np.zeros(1)], 0
    for section, first, last in turns:
        check_deadline()
        if len(section):
            indices, levels = levels_of(section, first, last, stride)
            rows.append(level + levels[:-1])
            moments.append(done + indices[:-1] + 1)
            level, done = level + levels[-1], done + len(section)
    return Footprint(np.concatenate(rows), np.concatenate(moments) / max(done, 1))
