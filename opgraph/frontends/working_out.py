"""Works out, on demand, the values of a tensor that no data can change.

`FoldingBuilder` folds only small integer tensors, as they are made. An operand that decides a shape
or a branch may also come from a stored table, or from sizes by way of floats, as in
`int(floor(float(height) * 0.5))`. The nodes that make it stay in the graph, for any other reader.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from opgraph.evaluation.evaluate import run_node
from opgraph.frontends.constant_folding import FoldingBuilder
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import Dim, Expr, divide
from opgraph.ir.graph import Node, Value
from opgraph.ir.tensor import Tensor

_LARGEST = 1 << 16
"""Elements."""
_FINEST = 1 << 10
"""A float with a larger denominator, such as 0.1, would round where a ratio does not."""


class _NotKnown(Exception):
    """The values depend on data, or on a dynamic size in a way that no size expresses."""


class Ratio(NamedTuple):
    """A float that follows from dynamic sizes. The denominator is positive."""

    top: Dim
    bottom: int = 1

    @classmethod
    def of(cls, number: Any) -> Ratio | None:
        """None for a float whose products with sizes would be rounded."""
        if isinstance(number, Ratio | Expr):
            return number if isinstance(number, Ratio) else cls(number)
        exact = Fraction(float(number)) if np.isfinite(number) else None
        fits = exact is not None and exact.denominator <= _FINEST
        return cls(*exact.as_integer_ratio()) if exact is not None and fits else None


def _ratio(number: Any) -> Ratio:
    if (ratio := Ratio.of(number)) is None:
        raise _NotKnown
    return ratio


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    if not isinstance(b.top, int) or b.top <= 0:
        raise _NotKnown
    return Ratio(a.top * b.bottom, a.bottom * b.top)


_ON_RATIOS: dict[str, Callable[..., Ratio]] = {
    "Add": lambda a, b: Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    "Cast": lambda a: a,
    "Ceil": lambda a: Ratio((a.top + a.bottom - 1) // a.bottom),
    "Div": _quotient,
    "Floor": lambda a: Ratio(a.top // a.bottom),
    "Mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "Neg": lambda a: Ratio(-a.top, a.bottom),
    "Sub": lambda a, b: Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom),
}


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """An array of objects, or of numbers if none is symbolic."""
    pairs = np.broadcast(*arrays)
    results = np.empty(pairs.size, object)
    for index, items in enumerate(pairs):
        results[index] = function(*items)
    return results.reshape(pairs.shape)


def _simplest(ratio: Ratio) -> Any:
    if isinstance(ratio.top, int):
        return ratio.top / ratio.bottom
    whole = divide(ratio.top, ratio.bottom)
    return ratio if whole is None else whole


def _run(b: FoldingBuilder, node: Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
    name, result = node.op.name, node.outputs[0]
    if bind_attrs(node.attrs, b.sizes) != node.attrs:
        raise _NotKnown
    if not any(array.dtype == object for array in inputs):
        with np.errstate(all="ignore"):
            return run_node(node, inputs, {})
    if name == "Cast" and result.dtype.kind in "iu":
        return [_each(lambda x: b.truncated(*_ratio(x)), *inputs)]
    if result.is_float and name in _ON_RATIOS:
        return [_each(lambda *xs: _simplest(_ON_RATIOS[name](*map(_ratio, xs))), *inputs)]
    if any(isinstance(x, Ratio) for array in inputs for x in array.flat) and not result.is_float:
        raise _NotKnown
    as_sizes = replace(node, outputs=tuple(replace(v, dtype=np.dtype(int)) for v in node.outputs))
    if result.is_float and name not in ("Concat", "Gather") and not node.op.view:
        raise _NotKnown
    if (results := b.fold_symbolic(as_sizes if result.is_float else node, inputs)) is None:
        raise _NotKnown
    return results


def _settled(array: np.ndarray, value: Value) -> np.ndarray:
    symbolic = array.dtype == object and any(isinstance(x, Expr | Ratio) for x in array.flat)
    return array if symbolic else array.astype(value.dtype)


def worked_out(
    b: FoldingBuilder, tensor: Tensor, given: Callable[[Value], np.ndarray | None] = lambda _: None
) -> np.ndarray | None:
    """The values, of dtype object if any is symbolic. `given` may tell those of some inputs."""
    found: dict[str, np.ndarray] = {}
    waiting = [tensor.value]
    while waiting:
        value = waiting[-1]
        node, values = b.producer(value), b.known(Tensor(b, value))
        if values is None and (not isinstance(value.size, int) or value.size > _LARGEST):
            return None
        if values is not None or node is None:
            values = b.table(value) if values is None else values
            if (values := given(value) if values is None else values) is None:
                return None
            found[value.name] = values
        elif missing := [each for each in node.inputs if each.name not in found]:
            waiting.append(missing[0])
            continue
        else:
            try:
                results = _run(b, node, [found[each.name] for each in node.inputs])
            except _NotKnown:
                return None
            found |= {v.name: _settled(x, v) for v, x in zip(node.outputs, results, strict=True)}
        waiting.pop()
    values = found[tensor.value.name]
    is_whole = values.dtype != object or not any(isinstance(x, Ratio) for x in values.flat)
    return values if is_whole else None
