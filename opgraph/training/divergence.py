"""Finds where a loss that is not finite began, by running the step again in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from opgraph.evaluation.evaluate import Arrays, run_node
from opgraph.evaluation.inputs import bind_sizes
from opgraph.ir.graph import Graph, Node, Phase, Value


class _Cause(NamedTuple):
    """Where a value's NaNs or infinities came from. Of two causes, the smaller one is blamed."""

    is_expected: bool
    """An infinity in a table or an input, as masks hold them, is no fault in itself."""
    position: int
    description: str


def first_not_finite(
    step: Graph, weights: Arrays, batches: Iterable[Arrays]
) -> tuple[int, str] | None:
    """Take a step on each batch until a loss or a weight is not finite. Gives that batch's index
    and a description of the first value to blame, or None if everything stays finite.

    `weights` replace the step's own. NaNs that the model removes again, as in attention rows that
    are masked throughout, are never blamed.
    """
    for index, batch in enumerate(batches):
        with np.errstate(all="ignore"):
            weights, cause = _traced_step(step, weights, batch)
        if cause:
            return index, cause.description
    return None


def _traced_step(step: Graph, weights: Arrays, batch: Arrays) -> tuple[Arrays, _Cause | None]:
    sizes = bind_sizes(step.inputs, batch)
    arrays = {value.name: np.asarray(batch[value.name], value.dtype) for value in step.inputs}
    for name, weight in step.weights.items():
        arrays[name] = np.asarray(
            weights[name] if name in weights else weight.load(), weight.value.dtype
        )
    causes = {}
    for name, array in arrays.items():
        if flaw := _flaw(array):
            kind = "weight" if name in step.weights else "input"
            is_expected = flaw != "NaN" and name not in step.updates
            causes[name] = _Cause(is_expected, -1, f"{kind} '{name}', which holds {flaw}")
    last_reader = {value.name: node for node in step.nodes for value in node.inputs}
    wanted = {value.name for value in step.results}
    for position, node in enumerate(step.nodes):
        results = run_node(node, [arrays[value.name] for value in node.inputs], sizes)
        for value, array in zip(node.outputs, results, strict=True):
            arrays[value.name] = array
            if flaw := _flaw(array):
                causes[value.name] = _cause(step, node, position, flaw, causes)
        for name in {value.name for value in node.inputs} - wanted:
            if last_reader[name] is node:
                del arrays[name]
    found = _earliest(step.outputs.values(), causes) or _earliest(step.updates.values(), causes)
    return {name: arrays[value.name] for name, value in step.updates.items()}, found


def _flaw(array: np.ndarray) -> str:
    if np.isfinite(array).all():
        return ""
    return "NaN" if np.isnan(array).any() else "an infinity"


def _earliest(values: Iterable[Value], causes: Mapping[str, _Cause]) -> _Cause | None:
    return min((causes[value.name] for value in values if value.name in causes), default=None)


def _cause(
    step: Graph, node: Node, position: int, flaw: str, causes: Mapping[str, _Cause]
) -> _Cause:
    """The cause of a result that is not finite: that of an operand, or else the node itself."""
    # A gradient that arrives as NaN outranks the NaNs of the forward pass, which may be harmless.
    made = (value for value in node.inputs if value.name in step.producers)
    gradients = (v for v in made if step.producers[v.name].origin.phase == Phase.BACKWARD)
    inherited = _earliest(gradients, causes) or _earliest(node.inputs, causes)
    if inherited and not (inherited.is_expected and flaw == "NaN"):
        return inherited
    what = {
        Phase.BACKWARD: f"the gradient of '{node.origin.forward}' ({node.op.name} '{node.name}')",
        Phase.UPDATE: f"the optimizer's {node.op.name} '{node.name}'",
    }.get(node.origin.phase, f"the result of {node.op.name} '{node.name}'")
    after = f", made from {inherited.description}" if inherited else ""
    is_expected = not node.inputs and flaw != "NaN"
    return _Cause(is_expected, position, f"{what}, which holds {flaw}{after}")
