"""Predicts a job's memory from the same memory plan by which devices lay their values out."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from math import prod

import numpy as np

from opgraph.deadline import check_deadline
from opgraph.ir.box import coordinates
from opgraph.ir.graph import Graph, Node, Phase, Section
from opgraph.ir.job import Job, Stage
from opgraph.ops.collectives import COLLECTIVES, STAGE_SEND
from opgraph.ops.fused import FUSED
from opgraph.ops.micro_batches import ACCUMULATE, is_repeated
from opgraph.ops.packing import PACK
from opgraph.structure.memory_plan import BLOCK_BYTES, Block, MemoryPlan
from strategy.cost.hardware import Hardware
from strategy.cost.other_frameworks import as_run_by
from strategy.cost.torch_kernels import CUBLAS_BYTES, memory_orders, scratch_blocks
from strategy.cost.unfolding import unfolded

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
_COLUMN = {use: column for column, use in enumerate(Use)}


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory of one device during a step."""

    curve: np.ndarray
    """Bytes, with a row for each moment and a column for each `Use`. It includes the peak."""
    progress: np.ndarray
    """For each row, the share of the step's nodes that have run."""

    @property
    def peak(self) -> int:
        return int(self.curve.sum(axis=1).max())

    @property
    def at_peak(self) -> dict[Use, int]:
        return dict(zip(Use, self.curve[self.curve.sum(axis=1).argmax()].tolist(), strict=True))


def footprints(job: Job, link_bytes: int = 0, hardware: Hardware | None = None) -> list[Footprint]:
    """For each stage, on its first rank, which has the largest shards.

    `link_bytes` is what a device sets aside for talking to one peer.
    """
    on_gpu = bool(hardware and hardware.gpu)
    if hardware and on_gpu:
        job = job.map_graphs(partial(as_run_by, hardware.software))
    buffers = link_bytes * (job.devices - 1) + (CUBLAS_BYTES if on_gpu else 0)
    return [_footprint(stage, buffers, job.backend != "numpy", on_gpu) for stage in job.stages]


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
    gradients, of_weights = _gradient_values(graph), set(graph.weights)
    for node in graph.nodes:
        if node.inputs and all(value.name in of_weights for value in node.inputs):
            of_weights.update(value.name for value in node.outputs)
        for name in (value.name for value in node.outputs if value.name in plan.own):
            block = plan.own[name]
            reader = graph.nodes[min(block.last, len(graph.nodes) - 1)]
            if name in of_weights:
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


def _footprint(stage: Stage, buffers: int, on_torch: bool, on_gpu: bool) -> Footprint:
    """Replays the actions. A block is new in every micro-batch, or else it is allocated only once
    and freed by the last micro-batch."""
    graph = stage.program.graph
    sizes = {**graph.sizes, **coordinates(stage.program.mesh, 0)}
    plan = MemoryPlan(graph, sizes, memory_orders(graph) if on_torch else None)
    count = len(graph.nodes)
    level = np.zeros(len(Use), np.int64)
    level[_COLUMN[Use.BUFFERS]] = (
        buffers + _scratch_bytes(graph, plan) + _sending_bytes(graph, plan)
    )
    uses = _uses(graph, plan)
    if on_torch:
        uses |= dict.fromkeys(scratch_blocks(graph, plan, on_gpu), Use.TEMPORARIES)
    copies = {block: graph.copies(name) for name, block in reversed(plan.own.items())}
    # Where a folded layer frees what a single one made, or the reverse, a micro-batch would leave
    # some bytes over. These go when its backward pass ends.
    left_over: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(Use), np.int64))
    # Indexed by the micro-batches that do it, then by node and use.
    allocated, freed = np.zeros((2, 3, count + 2, len(Use)), np.int64)
    for block, use in uses.items():
        if block.argument or block.first < 0:
            level[_COLUMN[use]] += block.nbytes * copies[block]
            continue
        maker = graph.nodes[block.first]
        once = _LAST if maker.origin.section == Section.LAST_BACKWARD else _FIRST
        begins, ends = (_EACH, _EACH) if is_repeated(maker) else (once, _LAST)
        allocated[begins, block.first, _COLUMN[use]] += block.nbytes
        made, released = maker.origin.copies, graph.nodes[min(block.last, count - 1)].origin.copies
        # Any node may be the one after the last micro-batch, which frees what the setup made.
        share = made / released if maker.origin.section == Section.SETUP else 1
        freed[ends, block.last, _COLUMN[use]] += int(block.nbytes * share)
        if begins == _EACH:
            left_over[maker.origin.chunk][_COLUMN[use]] += (made - released) * block.nbytes
    position = {node: index for index, node in enumerate(graph.nodes)}
    sections_run = {id(nodes): nodes for nodes in map(stage.nodes, stage.actions)}
    orders = {key: [position[n] for n in unfolded(nodes)] for key, nodes in sections_run.items()}
    stride = max(1, sum(len(orders[id(stage.nodes(a))]) for a in stage.actions) // _CURVE_POINTS)
    sections: dict[tuple[int, int, int], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
    rows, moments, done = [level[None]], [np.zeros(1)], 0
    for action in stage.actions:
        check_deadline()
        is_last = action.micro_batch == stage.last_micro_batch or not action.section.is_repeated
        first, last = _EACH if action.micro_batch else _FIRST, _LAST if is_last else _EACH
        if order := orders[id(stage.nodes(action))]:
            if (key := (id(order), first, last)) not in sections:
                more, less = (each[first : last + 1].sum(0)[order] for each in (allocated, freed))
                sections[key] = _section(more, less, stride)
            indices, levels, change = sections[key]
            rows.append(level + levels)
            moments.append(done + indices + 1)
            level, done = level + change, done + len(order)
        if action.section == Section.BACKWARD:
            level = level - left_over[action.chunk]
    return Footprint(np.concatenate(rows), np.concatenate(moments) / max(done, 1))


def _section(
    allocated: np.ndarray, freed: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fullest node of every `stride`, the bytes that it has on top of those at the section's
    start, and the change that the whole section leaves."""
    levels = (allocated - freed).cumsum(axis=0) + freed
    totals = np.pad(levels.sum(axis=1), (0, -len(levels) % stride), mode="edge")
    fullest = totals.reshape(-1, stride).argmax(axis=1) + np.arange(0, len(levels), stride)
    return fullest, levels[fullest], levels[-1] - freed[-1]
