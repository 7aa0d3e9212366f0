"""Converters for If, Loop and Scan. The graph that devices run has no control flow.

An If becomes the branch that the sample takes, and a loop becomes a copy of its body for each
iteration. Guards record the sizes and flags that decided.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.embedding_bag import as_embedding_bag
from opgraph.frontends.onnx.converters.node import OnnxNode, Result
from opgraph.frontends.onnx.converters.sequence_ops import item, stacked
from opgraph.ir.dims import Dim, evaluate
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require, wrap_axis

_MOST_TESTED_ITERATIONS = 10_000
"""Where a condition ends a loop, its length is known only once it is unrolled."""


def _decided(call: OnnxNode, value: Result, what: str) -> Dim:
    values = call.scope.decided(value) if isinstance(value, Tensor) else None
    if values is None:
        raise ModelError(
            f"its {what} depends on data. It must follow from constants, from the inputs' sizes, "
            "or from inputs that are one boolean or integer, given in --inputs."
        )
    return values.item()


def _fixed(call: OnnxNode, size: Dim) -> int:
    """The sample's value, which a guard then holds for all data."""
    count = evaluate(size, call.builder.sizes)
    call.builder.equal(size, count)
    return count


def _subgraph(call: OnnxNode, name: str) -> onnx.GraphProto:
    require(isinstance(graph := call.attr(name), onnx.GraphProto), f"it has no {name}.")
    return graph


def _if(call: OnnxNode) -> list[Result]:
    branch = "then_branch" if _decided(call, call[0], "condition") else "else_branch"
    return call.scope.inline(_subgraph(call, branch), [])


def _never_stops(call: OnnxNode, body: onnx.GraphProto) -> bool:
    """Whether the body hands on its condition, or one that is true whatever the iteration."""
    makers = {name: node for node in body.node for name in node.output}
    name = body.output[0].name
    while name in makers and makers[name].op_type in ("Cast", "Identity"):
        name = makers[name].input[0]
    if name == body.input[1].name:
        return True
    if any(name == info.name for info in body.input):
        return False
    if name in makers and makers[name].op_type != "Constant":
        return False
    return bool(_decided(call, call.scope.read(name), "condition"))


def _gathered(steps: Sequence[Sequence[Any]], count: int) -> list[list[Tensor]]:
    """For each of the body's last `count` results, its value in every iteration."""
    require(steps or not count, "it makes no iteration, so the shapes of its results are unknown.")
    return [[step[index] for step in steps] for index in range(-count, 0)]


def _tested_iterations(count: int | None) -> Iterator[int]:
    for index in itertools.count() if count is None else range(count):
        require(
            index < _MOST_TESTED_ITERATIONS,
            f"its condition still holds after {index:,} iterations, which is the limit.",
        )
        yield index


def _loop(call: OnnxNode) -> list[Result]:
    body, b = _subgraph(call, "body"), call.builder
    if bags := as_embedding_bag(call):
        return bags
    state: list[Any] = list(call.inputs[2:])
    count = _fixed(call, _decided(call, call[0], "trip count")) if call.optional(0) else None
    going: Any = call.optional(1) or b.constant(True, "bool")
    if not _decided(call, going, "condition"):
        count = 0
    is_counted = not call.optional(1) or _never_stops(call, body)
    require(count is not None or not is_counted, "it never ends.")
    indices = call.scope.iterations(body, count or 0) if is_counted else _tested_iterations(count)
    steps: list[list[Result]] = []
    for index in indices:
        steps.append(call.scope.inline(body, [b.constant(index, "int64"), going, *state]))
        going, *state = steps[-1][: 1 + len(state)]
        if not is_counted and index + 1 != count and not _decided(call, going, "condition"):
            break
    scanned = _gathered(steps, len(body.output) - 1 - len(state))
    return [*state, *(stacked(each, 0) for each in scanned)]


def _scanned(call: OnnxNode, operands: Sequence[Tensor]) -> list[Tensor]:
    body, kept = _subgraph(call, "body"), len(operands) - call.attr("num_scan_inputs")
    state: list[Any] = list(operands[:kept])
    inputs, made = operands[kept:], len(body.output) - kept

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        forwards = call.attr("directions", [0] * count) if side == "input" else [0] * count
        axes = call.attr(f"scan_{side}_axes", [0] * count)
        return list(zip(axes, call.attr(f"scan_{side}_directions", forwards), strict=True))

    reads = [
        (x, wrap_axis(axis, x.rank), backwards)
        for x, (axis, backwards) in zip(inputs, settings("input", len(inputs)), strict=True)
    ]
    lengths = {_fixed(call, x.shape[axis]) for x, axis, _ in reads}
    require(len(lengths) == 1, "its inputs differ in length.")
    count, steps = lengths.pop(), []
    for step in call.scope.iterations(body, count):
        items = [item(x, axis, count - 1 - step if back else step) for x, axis, back in reads]
        steps.append(call.scope.inline(body, [*state, *items]))
        state = steps[-1][:kept]
    scanned = zip(_gathered(steps, made), settings("output", made), strict=True)
    return [*state, *(stacked(each[:: -1 if back else 1], axis) for each, (axis, back) in scanned)]


def _scan(call: OnnxNode) -> list[Tensor]:
    """In opset 8, every operand has a batch axis, and each row is scanned apart."""
    if call.opset >= 9:
        return _scanned(call, call.operands)
    require(not call.optional(0), "its lengths depend on data.")
    operands = [call[index] for index in range(1, len(call.inputs))]
    rows = call.scope.iterations(_subgraph(call, "body"), _fixed(call, operands[0].shape[0]))
    results = [_scanned(call, [item(x, 0, row) for x in operands]) for row in rows]
    return [stacked(each, 0) for each in _gathered(results, len(call.node.output))]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"If": _if, "Loop": _loop, "Scan": _scan}
