"""Refuses a step that is too large for the driver, which runs it unsharded as the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from opgraph.errors import OptionError
from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Value
from runtime.system.host import total_memory
from shardtune.common.quantities import format_bytes


def bytes_of(step: Graph, values: Iterable[Value]) -> int:
    return sum(evaluate(value.size, step.sizes) * value.dtype.itemsize for value in values)


def peak_activation_bytes(step: Graph) -> int:
    """The most that the inputs and the nodes' results take at one time, in the graph's order.

    A view takes nothing, but keeps alive the value that it shows. Kernels' temporary arrays are
    left out, so this is a lower bound, and no step that could run is refused.
    """
    owners = {value.name: value for value in step.inputs}
    last_use: dict[Value, int] = {}
    changes = Counter({0: bytes_of(step, step.inputs)})
    for index, node in enumerate(step.nodes):
        if not node.op.view:
            owners |= {value.name: value for value in node.outputs}
            changes[index] += bytes_of(step, node.outputs)
        elif node.inputs and node.inputs[0].name in owners:
            owners |= {value.name: owners[node.inputs[0].name] for value in node.outputs}
        last_use |= {owners[v.name]: index for v in node.inputs + node.outputs if v.name in owners}
    # The reference computes one update at a time, but keeps outputs and gradients to the end.
    kept = (*step.inputs, *step.outputs.values(), *step.probes.values())
    last_use |= {owners[value.name]: len(step.nodes) for value in kept if value.name in owners}
    for value, index in last_use.items():
        changes[index + 1] -= bytes_of(step, [value])
    live = peak = 0
    for index in sorted(changes):
        live += changes[index]
        peak = max(peak, live)
    return peak


def check_fits(step: Graph) -> None:
    memory = total_memory()
    largest = max(step.values.values(), key=lambda value: bytes_of(step, [value]))
    held = [*(weight.value for weight in step.weights.values()), *step.probes.values()]
    weights = "the weights, gradients and optimizer state" if step.probes else "the weights"
    needs = {
        f"'{largest.name}' alone takes": bytes_of(step, [largest]),
        f"{weights} take": bytes_of(step, held),
        "the activations that are needed at the same time take": peak_activation_bytes(step),
    }
    for what, size in needs.items():
        if size > memory:
            raise OptionError(
                f"{what} {format_bytes(size)}, and this machine has {format_bytes(memory)}. "
                "Use smaller sizes, or --predict-only."
            )
