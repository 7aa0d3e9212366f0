"""How unevenly a model's routers load the devices under expert parallelism."""

from __future__ import annotations

from dataclasses import replace
from math import ceil

import numpy as np

from opgraph.build.rewrite import without_dead_code
from opgraph.evaluation.evaluate import Arrays, evaluate
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Graph
from opgraph.ops.experts import DISPATCH

ASSUMED = 1.2
"""Where no weights are loaded. Published runs with a trained router are up to a fifth slower than
those in which balance is forced."""


def measured_imbalance(model: Graph, inputs: Arrays, devices: int) -> float:
    """The most rows that a device gets in any layer, over what it would get if all experts were
    equally busy. It is the worst of all ways to deal the experts out to so many devices."""
    dispatches = {node.inputs[2].name: node for node in model.nodes if node.op is DISPATCH}
    wanted = {name: node.inputs[2] for name, node in dispatches.items()}
    routers = without_dead_code(replace(model, outputs=wanted, updates={}))
    worst = 1.0
    for name, ids in evaluate(routers, inputs).outputs.items():
        experts = concrete(dispatches[name].inputs[1].shape, {})[0]
        counts = np.bincount(ids.ravel(), minlength=experts)
        for members in (n for n in range(2, devices + 1) if devices % n == 0 and ids.size):
            busiest = max(each.sum() for each in np.array_split(counts, members))
            worst = max(worst, busiest * experts / (ids.size * ceil(experts / members)))
    return ceil(100 * worst) / 100
