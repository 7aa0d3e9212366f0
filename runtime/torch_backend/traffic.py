"""Counts the bytes that a rank receives in a step."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from opgraph.ir.box import coordinates, group_of
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node
from opgraph.ir.job import MICRO, Job
from opgraph.ops.collectives import ALL_REDUCE, AMONG_RANKS, SEND, STAGE_RECEIVE
from opgraph.ops.routing import EXPERT_EXCHANGES, of_tokens


def _elements(node: Node, mesh: tuple[int, ...], rank: int, sizes: Mapping[str, int]) -> int:
    own = {**sizes, **coordinates(mesh, rank)}
    whole = prod(concrete(node.outputs[0].shape, own))
    if node.op is STAGE_RECEIVE:
        return whole
    others = [each for each in group_of(mesh, node.attrs["axes"], rank) if each != rank]
    if node.op in EXPERT_EXCHANGES:  # if all experts are equally busy
        return prod(concrete(of_tokens(node).shape, own)) * len(others) // (len(others) + 1)
    if node.op is ALL_REDUCE:  # as in a ring
        return 2 * whole * len(others) // (len(others) + 1)
    want = node.attrs["want"].at(own)
    held = (node.attrs["have"].at({**sizes, **coordinates(mesh, each)}) for each in others)
    return sum(prod(concrete(want.overlap(box).extents, {})) for box in held)


def received_bytes(job: Job, rank: int, sizes: Mapping[str, int]) -> int:
    number, local = divmod(rank, job.program.devices)
    stage = job.stages[number]
    return sum(
        _elements(node, stage.program.mesh, local, {**sizes, MICRO: action.micro_batch})
        * node.outputs[0].dtype.itemsize
        for action in stage.actions
        for node in stage.nodes(action)
        if node.op in (*AMONG_RANKS, STAGE_RECEIVE) and node.op is not SEND
    )
