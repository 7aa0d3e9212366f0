"""A builder that does shape arithmetic at once, instead of adding nodes for it.

Small tensors of sizes are Constant nodes whose values may be symbolic. Where the result depends
on a dynamic size in a way that the IR cannot express, the sample size decides and a guard records
the decision.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import run_node
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import Dim, Expr, evaluate, never_negative
from opgraph.ir.graph import Guard, Node, Value
from opgraph.ir.tensor import Tensor

_LONGEST_SHAPE = 64
"""Integer results up to this size are folded even if they are broadcasts."""
_LARGEST_FOLDED = 4096
"""No larger result is folded. A chain of Concat nodes could double its size at every node."""


def _is_symbolic(array: np.ndarray) -> bool:
    return array.dtype == object


def _only_shows(node: Node) -> bool:
    return bool(node.op.view) or node.op.name in ("Cast", "Gather")


class FoldingBuilder(Builder):
    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.sizes = sizes
        self.guards: dict[tuple[Dim, str], Guard] = {}

    def known(self, tensor: Tensor) -> np.ndarray | None:
        """A constant's values; of dtype object if any is symbolic."""
        node = self._producers.get(tensor.value.name)
        if node is None or node.op.name != "Constant":
            return None
        values = node.attrs["values"]
        symbolic = any(isinstance(value, Expr) for value in values)
        return np.array(values, object if symbolic else tensor.dtype).reshape(node.attrs["shape"])

    def table(self, value: Value) -> np.ndarray | None:
        """The values of a weight that no step changes."""
        weight = self._weights.get(value.name)
        if weight is None or weight.trainable or value.name in self._updates:
            return None
        return weight.load().astype(value.dtype)

    def frozen(self, tensor: Tensor) -> Tensor:
        """Mark the weight that `tensor` is, or shows, as one that training leaves alone."""
        name = tensor.value.name
        while (node := self._producers.get(name)) and node.inputs and _only_shows(node):
            name = node.inputs[0].name
        if name in self._weights:
            self._weights[name] = replace(self._weights[name], trainable=False)
        return tensor

    def at_most(self, left: Dim, right: Dim) -> bool:
        gap = right - left
        if isinstance(gap, int) or never_negative(gap) or never_negative(-gap - 1):
            return never_negative(gap)
        holds = evaluate(gap, self.sizes) >= 0
        self._guard(gap if holds else -gap - 1, ">=")
        return holds

    def equal(self, left: Dim, right: Dim) -> bool:
        gap = right - left
        if isinstance(gap, int) or never_negative(gap - 1) or never_negative(-gap - 1):
            return gap == 0
        holds = evaluate(gap, self.sizes) == 0
        self._guard(gap, "==" if holds else "!=")
        return holds

    def _guard(self, size: Dim, relation: str) -> None:
        self.guards.setdefault((size, relation), Guard(size, relation, self._label))

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        results = self._fold(node)
        if results is None:
            return super()._append(node)
        return tuple(self.constant(r, v.dtype) for r, v in zip(results, node.outputs, strict=True))

    def _fold(self, node: Node) -> list[np.ndarray] | None:
        inputs: list[Any] = [self.known(Tensor(self, value)) for value in node.inputs]
        if node.op.name == "Constant" or any(array is None for array in inputs):
            return None
        size = sum(value.size for value in node.outputs)
        if not isinstance(size, int) or bind_attrs(node.attrs, self.sizes) != node.attrs:
            return None
        allowed = 1 if node.outputs[0].is_float else _LONGEST_SHAPE
        if size > min(max(allowed, sum(array.size for array in inputs)), _LARGEST_FOLDED):
            return None
        if any(map(_is_symbolic, inputs)):
            return self.fold_symbolic(node, inputs)
        with np.errstate(all="ignore"):
            return run_node(node, inputs, {})

    def fold_symbolic(self, node: Node, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        """The results of a node on integers, of which some are dynamic sizes."""
        name = node.op.name
        if node.outputs[0].is_float:
            return None
        if function := self._scalar_functions(node).get(name):
            if name == "Cast" and node.outputs[0].dtype == bool:
                return None
            objects = [array.astype(object) for array in inputs]
            return [np.asarray(np.frompyfunc(function, len(inputs), 1)(*objects), object)]
        takes_objects = node.op.view or name in ("Concat", "FillV2", "ReduceProd")
        if takes_objects or (name == "Gather" and not _is_symbolic(inputs[1])):
            outputs = tuple(replace(value, dtype=np.dtype(object)) for value in node.outputs)
            return run_node(replace(node, outputs=outputs), inputs, {})
        return None

    def truncated(self, a: Dim, b: Dim) -> Dim:
        return a // b if self.at_most(0, a * b) else -(-a // b)

    def _scalar_functions(self, node: Node) -> dict[str, Callable[..., Any]]:
        quotient = self.truncated if node.attrs.get("fmod") else operator.floordiv
        return {
            "Add": operator.add,
            "Sub": operator.sub,
            "Mul": operator.mul,
            "Neg": operator.neg,
            "Div": self.truncated,
            "Mod": lambda a, b: a - quotient(a, b) * b,
            "Cast": lambda a: a,
            "Where": lambda condition, a, b: a if condition else b,
            "Equal": self.equal,
            "LessOrEqual": self.at_most,
            "GreaterOrEqual": lambda a, b: self.at_most(b, a),
            "Less": lambda a, b: not self.at_most(b, a),
            "Greater": lambda a, b: not self.at_most(a, b),
            "Min": lambda a, b: a if self.at_most(a, b) else b,
            "Max": lambda a, b: a if self.at_most(b, a) else b,
        }
