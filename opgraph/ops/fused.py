"""A run of blockwise operators that a device executes as one kernel, a block at a time."""

from opgraph.ir.graph import Graph, Type, Value
from opgraph.ops.record import Operator
from opgraph.ops.shapes import require


def _infer(*inputs: Value, kernel: str, body: Graph) -> list[Type]:
    fits = [value.type for value in inputs] == [value.type for value in body.inputs]
    require(fits, f"the operands are not those of kernel '{kernel}'.")
    return [value.type for value in body.outputs.values()]


FUSED = Operator("Fused", _infer)
"""Its attribute `body` is the graph of those operators, and `kernel` a name made of theirs."""
