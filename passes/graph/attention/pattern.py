"""Finds the nodes of `dropout(softmax(q @ k.T, scaled and masked)) @ v`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from opgraph.build.rewrite import Rewriter
from opgraph.ir.dims import Shape, product
from opgraph.ir.graph import Node, Value

_SCORE_OPERANDS = {
    "Add": (0, 1),
    "Sub": (0,),
    "Mul": (0, 1),
    "Div": (0,),
    "Where": (1, 2),
}
"""The operators that may change the scores before the softmax, and which of their operands may be
the scores."""


class ScoreOp(NamedTuple):
    """A node that changes the scores, which are its operand number `side`."""

    node: Node
    side: int


@dataclass(frozen=True)
class WrittenOut:
    """The nodes of one attention that a model spells out as products and a softmax."""

    product: Node
    """The MatMul of the queries and the keys."""
    steps: tuple[ScoreOp, ...]
    softmax: Node
    dropout: Node | None
    mixing: Node
    """The MatMul of the weights and the values."""
    has_guard: bool
    """Whether the NaNs of a query that sees no key are replaced with zeros."""

    def scores_shape(self, b: Rewriter) -> Shape:
        """[batch, heads, queries, keys]. A model may fold its heads into the batch for some of the
        nodes, so the shape with the most dimensions tells the two apart."""
        nodes = (self.product, *(step.node for step in self.steps), self.softmax, self.mixing)
        leading = [node.outputs[0].shape[:-2] for node in nodes]
        if folding := b.producer(self.product.inputs[0], "Reshape"):
            unfolded = folding.inputs[0].shape
            if unfolded[-2:] == folding.outputs[0].shape[-2:] and len(unfolded) > 2:
                leading.append(unfolded[:-2])
        batch, *heads = max(
            (each for each in leading if product(each) == product(leading[0])),
            key=lambda each: (len(each) - each.count(1), len(each) == 2),
        )
        return (batch, product(heads), *self.softmax.outputs[0].shape[-2:])


def find_attention(b: Rewriter, mixing: Node) -> WrittenOut | None:
    """The attention that ends in this node, if nothing else reads its scores or its weights."""
    if mixing.op.name != "MatMul" or mixing.attrs["transpose_a"] or mixing.inputs[1].rank < 3:
        return None
    weights = value = mixing.inputs[0]
    if weights.size == 0 or mixing.outputs[0].shape[:-2] != weights.shape[:-2]:
        return None
    inner, dropout, biases = [mixing], None, set()
    has_guard = False
    while (node := b.producer(value)) and node.op.name != "Softmax":
        inner.append(node)
        if _keeps_order(node):
            value = node.inputs[0]
        elif not _alike(value, weights):
            return None
        elif test := _nan_test(b, node):
            inner.append(test)
            value, has_guard = node.inputs[2], True
        elif bias := _tested_bias(b, node):
            biases.add(bias)
            value, has_guard = node.inputs[2], True
        elif node.op.name == "PositivePart":
            value, has_guard = node.inputs[0], True
        elif node.op.name == "Dropout" and not dropout and _has_plain_seeds(node):
            dropout, value = node, node.inputs[0]
        else:
            return None
    if not node or not _alike(value, weights) or node.attrs["axis"] != value.rank - 1:
        return None
    path = _path_from_product(b, node.inputs[0], weights)
    added = (step.node.inputs for step in path or () if step.node.op.name == "Add")
    if not path or not biases <= {value for operands in added for value in operands}:
        return None
    inner += [node, *(step.node for step in path)]
    if any(each.origin.basic for each in inner) or not _is_private(b, inner):
        return None
    steps = tuple(step for step in path[1:] if not _keeps_order(step.node))
    return WrittenOut(path[0].node, steps, node, dropout, mixing, has_guard)


def _keeps_order(node: Node) -> bool:
    """Whether the node is a Reshape, or a Transpose that moves only axes of size 1."""
    if node.op.name != "Transpose":
        return node.op.name == "Reshape"
    moved = [axis for axis in node.attrs["perm"] if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _alike(value: Value, scores: Value) -> bool:
    return value.rank > 2 and (value.shape[-2:], value.size) == (scores.shape[-2:], scores.size)


def _has_plain_seeds(dropout: Node) -> bool:
    _, rows, columns = dropout.inputs
    return rows.shape[-1:] == (1,) and columns.shape == dropout.outputs[0].shape[-1:]


def _nan_test(b: Rewriter, node: Node) -> Node | None:
    """The IsNaN of `Where(IsNaN(x), 0, x)`, with which exporters zero the rows that see no key."""
    if node.op.name != "Where" or b.scalar(node.inputs[1], any_rank=True) != 0:
        return None
    test = b.producer(node.inputs[0], "IsNaN")
    return test if test and test.inputs == node.inputs[2:] else None


def _tested_bias(b: Rewriter, node: Node) -> Value | None:
    """The bias of `Where(max(bias) == -inf, 0, x)`, with which ONNX's Attention zeroes them."""
    if node.op.name != "Where" or b.scalar(node.inputs[1]) != 0:
        return None
    test = b.producer(node.inputs[0], "Equal")
    if not test or b.scalar(test.inputs[1]) != -math.inf:
        return None
    largest = b.producer(test.inputs[0], "ReduceMax")
    along_keys = largest and largest.attrs["axes"] == (test.inputs[0].rank - 1,)
    return largest.inputs[0] if largest and along_keys else None


def _path_from_product(b: Rewriter, value: Value, scores: Value) -> list[ScoreOp] | None:
    node = b.producer(value)
    if not node or len(b.graph.consumers.get(value.name, ())) != 1:
        return None
    if not _keeps_order(node) and not _alike(value, scores):
        return None
    if node.op.name == "MatMul":
        return [ScoreOp(node, 0)] if node.inputs[1].rank > 2 else None
    for side in (0,) if _keeps_order(node) else _SCORE_OPERANDS.get(node.op.name, ()):
        if path := _path_from_product(b, node.inputs[side], scores):
            return [*path, ScoreOp(node, side)]
    return None


def _is_private(b: Rewriter, nodes: list[Node]) -> bool:
    """Whether only these nodes read what all but the first of them make."""
    names = {node.name for node in nodes}
    results = {value.name for value in b.graph.results}
    made = [node.outputs[0].name for node in nodes[1:]]
    return results.isdisjoint(made) and all(
        reader.name in names for name in made for reader in b.graph.consumers[name]
    )
