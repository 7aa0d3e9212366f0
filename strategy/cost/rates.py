"""The rates by which practitioners compare runs: tokens a second, and model FLOPs utilisation."""

from __future__ import annotations

from collections.abc import Mapping

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Node, Phase
from opgraph.ir.job import MICRO
from opgraph.serialize import Json
from opgraph.training.step import LABELS
from strategy.layouts.batch import batch_size, batched_inputs
from strategy.plan import Plan


def flops_of(node: Node, plan: Plan) -> float:
    """The operations in a node's matrix products, on all devices together."""
    if not node.op.product:
        return 0.0
    return plan.repeats.count(node) * node.op.work(node.at({**plan.graph.sizes, MICRO: 0})).flops


def model_flops(plan: Plan) -> float:
    """The operations that the products of one step need. Nothing that is made again counts."""
    graph, count = plan.graph, plan.rewrites.micro_batches
    rows = evaluate(batch_size(graph), graph.sizes)
    first_share = -(-rows // count) / rows if rows else 1  # The first micro-batch is a largest one.
    total = 0.0
    for node in graph.nodes:
        if node.origin.phase in (Phase.FORWARD, Phase.BACKWARD):
            # One of the five products in attention's gradient makes the scores again.
            needed = 4 / 5 if node.op.gpu_kernel == "attention gradient" else 1
            share = first_share if node.origin.section.is_repeated else 1
            total += flops_of(node, plan) * needed / share
    return total


def items_per_step(graph: Graph, sizes: Mapping[str, int]) -> tuple[int, str]:
    """How many tokens a step takes or, for a model that has none, how many samples."""
    for value in batched_inputs(graph):
        if value.rank == 2 and not value.is_float and value.name != LABELS:
            length = evaluate(value.shape[1], graph.sizes)
            if value.name == "input_ids" or length == sizes.get("sequence"):
                return evaluate(value.size, graph.sizes), "tokens"
    return evaluate(batch_size(graph), graph.sizes), "samples"


def peak_flops(cluster: Json | None) -> float | None:
    """Of a cluster as a run stores it. Calibration finds a rate, which is no peak."""
    if not cluster:
        return None
    return cluster["gpu"].get("peak_flops") if cluster.get("gpu") else cluster["flops"]
