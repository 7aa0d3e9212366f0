"""Compiles a plan, and predicts its time and memory from the final program."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from opgraph.errors import Error
from opgraph.ir.box import coordinates
from opgraph.ir.graph import Graph, Node
from opgraph.ir.program import Program
from opgraph.memory_plan import MemoryPlan
from opgraph.ops.collectives import COLLECTIVES
from passes.compile import compile_plan
from runtime.execution.kernels import BLOCK_BYTES
from shardtune.planning.planner import Candidate
from strategy.cost.model import CostModel
from strategy.plan import Plan

_SCRATCH_BLOCKS = 4
"""About how many blocks fused kernels and their temporaries take."""

logger = logging.getLogger(__name__)


def assess(plan: Plan, cost: CostModel, link_bytes: int) -> Candidate:
    """`link_bytes` is what a device sets aside for talking to one peer."""
    try:
        compiled = compile_plan(plan)
    except Error:
        raise
    except Exception as error:
        logger.debug("a plan could not be compiled", exc_info=True)
        nothing = Program(plan.mesh, Graph((), {}, (), {}), {}, {}, {})
        key = _key(f"{plan.digest()} {plan.rewrites}")
        return Candidate(plan, nothing, (), key, [], 0, f"{type(error).__name__}: {error}")
    program = compiled.program
    counts = sorted(collective_counts(program).items())
    key = _key(f"{plan.digest()} {compiled.passes} {counts}")
    peak = _footprint(program, cost) + link_bytes * (program.devices - 1)
    return Candidate(plan, program, compiled.passes, key, cost.terms(program), peak)


def _key(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def _footprint(program: Program, cost: CostModel) -> int:
    graph = program.graph
    storage = MemoryPlan(graph, {**graph.sizes, **coordinates(program.mesh, 0)})
    total = storage.live_bytes() * cost.float_width
    for value in graph.arguments:
        narrow = value.is_float and not graph.is_optimizer_state(value.name)
        total += storage.own[value.name].nbytes * (cost.float_width if narrow else 1)
    fused = (node.outputs[0] for node in graph.nodes if "body" in node.attrs)
    largest = max(
        (prod(storage.shapes[value.name]) * value.dtype.itemsize for value in fused), default=0
    )
    return round(total) + _SCRATCH_BLOCKS * min(largest, BLOCK_BYTES)


def collective_counts(program: Program) -> Counter[str]:
    return Counter(node.op.name for node in program.graph.nodes if node.op in COLLECTIVES)


def _owners(node: Node) -> Iterator[str]:
    for inner in node.attrs["body"].nodes if "body" in node.attrs else (node,):
        yield inner.origin.planned


def by_operator(candidate: Candidate, node_seconds: Sequence[float]) -> dict[str, list[float]]:
    """Milliseconds of a program's nodes, added up for each node of the plan.

    A fused kernel's time is shared evenly among its parts. A collective counts for the operator
    that first needs its result.
    """
    compute, comm = ({node.name: 0.0 for node in candidate.plan.graph.nodes} for _ in range(2))
    for node, seconds in zip(candidate.program.graph.nodes, node_seconds, strict=True):
        owners = [name for name in _owners(node) if name]
        for name in owners:
            (comm if node.op in COLLECTIVES else compute)[name] += seconds * 1e3 / len(owners)
    return {
        "compute": [round(ms, 6) for ms in compute.values()],
        "comm": [round(ms, 6) for ms in comm.values()],
    }
