"""Corrects stored plans that earlier versions allowed, but that can be wrong on other data."""

from __future__ import annotations

import logging
from dataclasses import replace

from opgraph.names import some_of
from strategy.layouts.pending import known_bounds, may_pass
from strategy.plan import Plan

logger = logging.getLogger(__name__)


def reduce_unsafe_sums(plan: Plan, trial: int) -> Plan:
    """Reduce each pending sum before a node through which it must not pass (layouts/pending.py).

    Lowering adds the collectives that this needs. The stored times are still those of the old plan,
    so there is a warning unless only single numbers are concerned, such as a loss.
    """
    if not any(layout.pending for each in plan.shardings for layout in each.inputs):
        return plan
    bounds = known_bounds(plan.graph)
    shardings, changed = list(plan.shardings), []
    for number, (node, each) in enumerate(zip(plan.graph.nodes, plan.shardings, strict=True)):
        pending = [index for index, layout in enumerate(each.inputs) if layout.pending]
        if pending and not may_pass(node, pending, bounds):
            passing = each.inputs[pending[0]].pending
            inputs = tuple(x.with_pending(()) for x in each.inputs)
            outputs = tuple(
                y.with_pending([axis for axis in y.pending if axis not in passing])
                for y in each.outputs
            )
            shardings[number] = replace(each, inputs=inputs, outputs=outputs)
            changed.append(node)
    if large := [node.name for node in changed if node.outputs[0].size != 1]:
        logger.warning(
            "the plan of trial %d leaves a sum pending through %s, which can give NaN on other "
            "data. The sum is reduced first now, so its stored times and memory may be off.",
            trial,
            some_of(large),
        )
    return replace(plan, shardings=tuple(shardings)) if changed else plan
