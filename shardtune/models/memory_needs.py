"""How much memory and disk a step needs, and the refusals when they are lacking."""

from __future__ import annotations

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable

from opgraph.errors import OptionError
from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Graph, Value
from runtime.system.host import free_memory, process_allowance, total_memory
from shardtune.common.quantities import format_bytes


def bytes_of(step: Graph, values: Iterable[Value]) -> int:
    return sum(evaluate(value.size, step.sizes) * value.dtype.itemsize for value in values)


def peak_activation_bytes(step: Graph) -> int:
    """The most that the inputs and the nodes' results take at one time, in the graph's order.

    A view takes nothing, but keeps alive the value that it shows. Kernels' temporary arrays are
    left out, and so are results once they have been made.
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
    last_use |= dict.fromkeys(step.inputs, len(step.nodes))
    for value, index in last_use.items():
        changes[index + 1] -= bytes_of(step, [value])
    live = peak = 0
    for index in sorted(changes):
        live += changes[index]
        peak = max(peak, live)
    return peak


def weight_bytes(step: Graph) -> int:
    """With the optimizer's state."""
    return bytes_of(step, (weight.value for weight in step.weights.values()))


def unsharded_bytes(step: Graph) -> int:
    """About the most that the step takes in one process that keeps all its results."""
    return weight_bytes(step) + bytes_of(step, step.results) + peak_activation_bytes(step)


def fits_this_process(step: Graph) -> bool:
    return unsharded_bytes(step) < min(free_memory(), process_allowance()) / 2


def _check_memory(what: str, size: int, advice: str) -> None:
    if size > (memory := total_memory()):
        raise OptionError(
            f"{what} {format_bytes(size)}, and this machine has {format_bytes(memory)}. {advice}"
        )


def check_driver_can_hold(step: Graph) -> None:
    """The driver holds the inputs, and computes the reference one operator at a time."""
    advice = "Use smaller sizes, or --predict-only."
    largest = max(step.values.values(), key=lambda value: bytes_of(step, [value]))
    _check_memory(f"'{largest.name}' alone takes", bytes_of(step, [largest]), advice)
    _check_memory("the inputs take", bytes_of(step, step.inputs), advice)


def check_machine_can_hold(step: Graph) -> None:
    """For devices that all share this machine's memory."""
    what = (
        "the weights, gradients and optimizer state take" if step.gradients else "the weights take"
    )
    advice = "Use a cluster with --address, smaller sizes, or --predict-only."
    _check_memory(what, weight_bytes(step) + bytes_of(step, step.gradients.values()), advice)


def check_disk(needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise OptionError(
            f"checking plans against the unsharded model needs {format_bytes(needed)} of disk, "
            f"and '{folder}' has {format_bytes(free)} free. Set TMPDIR to a folder with more "
            "room, or use smaller sizes or --predict-only."
        )
