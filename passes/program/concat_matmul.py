"""Turns MatMuls that share an operand into Concat, one MatMul and Split, on local shards.

    q = x @ wq + bq          w, b = Concat(wq, wk, wv), Concat(bq, bk, bv)
    k = x @ wk + bk    ->    q, k, v = Split(x @ w + b)
    v = x @ wv + bv

Each device joins its own shards, so a split by heads gains no traffic. Constant weights are joined
once, and trained or gathered ones in each step. Split copies nothing, but its results are strided,
which can slow their readers. So only measuring tells whether the pass pays.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opgraph.build.rewrite import Rewriter
from opgraph.ir.graph import Graph, Node, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.activations import BIAS_ADD, GELU, SIGMOID
from opgraph.ops.collectives import COMMUNICATION
from opgraph.ops.elementwise import CAST
from opgraph.ops.joining import CONCAT, SPLIT
from opgraph.ops.matmul import MATMUL
from opgraph.ops.shapes import with_dim
from passes.program.regroup import Group, dependencies, independent_groups, regrouped

_log = logging.getLogger(__name__)
_LEFT_ALONE = "concat-matmul leaves the layout of '%s' alone: %s."


def concat_matmul(graph: Graph, min_branches: int = 2) -> Graph:
    for node in graph.nodes:
        if node.op.name == "TiledMatMul":
            _log.warning(_LEFT_ALONE, node.name, f"it is stored as {node.attrs['formats'][-1]}")
    for shared in (0, 1):
        graph = _Joiner(graph, shared, max(min_branches, 2)).result()
    return graph


def _constants(graph: Graph) -> set[str]:
    """The values that a device can compute before the first step, without communication.

    A float that is cast is not among them, since a kept copy would undo what its dtype saves.
    """
    names = graph.weights.keys() - graph.updates.keys()
    for node in graph.nodes:
        if node.op in COMMUNICATION or (node.op is CAST and node.inputs[0].is_float):
            continue
        if all(value.name in names for value in node.inputs):
            names.update(value.name for value in node.outputs)
    return names


def _is_elementwise(node: Node) -> bool:
    primitive = node.is_elementwise
    return primitive or node.op in (BIAS_ADD, GELU, SIGMOID)


def _side_axis(node: Node, value: Value, axis: int) -> int | None:
    """The axis of an elementwise node's operand that runs along `axis` of its result, which
    counts from the right. None if the operand is the same all along it."""
    result = node.outputs[0]
    if node.op is BIAS_ADD:
        return 0 if node.attrs["axis"] == result.rank + axis else None
    spans = value.rank >= -axis and value.shape[axis] == result.shape[axis]
    return value.rank + axis if spans else None


class _Joiner:
    """Joins the MatMuls whose operand number `shared` is one value.

    A *branch* is one such MatMul and the elementwise nodes that follow it, whose other operands,
    such as a bias, are *side operands*. A *level* has one node of each branch.
    """

    def __init__(self, graph: Graph, shared: int, min_branches: int) -> None:
        self._graph, self._shared, self._min_branches = graph, shared, min_branches
        self._axis = -2 if shared else -1
        """The axis of the product along which the branches lie."""
        self._needs = dependencies(graph)
        self._constants = _constants(graph)
        self._results = {value.name for value in graph.results}
        self._after_product: set[Node] = set()
        for node, needs in self._needs.items():
            if node.op is MATMUL or not self._after_product.isdisjoint(needs):
                self._after_product.add(node)
        self._b = Rewriter(graph)

    def result(self) -> Graph:
        groups = independent_groups(self._needs, self._keys())
        stacks = [self._levels(group) for group in groups if len(group) >= self._min_branches]
        if not stacks:
            return self._graph
        units = {sum(levels, ()): levels for levels in stacks}
        for unit in regrouped(self._graph, self._needs, list(units)):
            if unit in units:
                self._join(units[unit])
            else:
                for node in unit:
                    self._b.keep(node)
        return self._b.result()

    def _own_axis(self, product: Node) -> int:
        """The axis of the operand that is not shared along which the branches are joined."""
        transposed = product.attrs["transpose_a" if self._shared else "transpose_b"]
        rank = product.inputs[1 - self._shared].rank
        return rank + (-3 - self._axis if transposed else self._axis)

    def _keys(self) -> dict[Node, Hashable]:
        """A key that is equal for MatMuls that can be joined if they are independent."""
        families: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            if node.op is MATMUL and not node.origin.basic and not node.origin.once:
                # Constant weights are joined only with each other, which is then done once.
                constant = node.inputs[1 - self._shared].name in self._constants
                transposes = node.attrs["transpose_a"], node.attrs["transpose_b"]
                when = node.origin.phase, node.origin.when
                family = node.inputs[self._shared].name, transposes, when, constant
                families[family].append(node)
        keys: dict[Node, Hashable] = {}
        for number, siblings in enumerate(families.values()):
            if len(siblings) >= self._min_branches:
                keys |= {node: (number, form) for node, form in self._forms(siblings).items()}
        return keys

    def _forms(self, siblings: Sequence[Node]) -> dict[Node, Hashable]:
        """What must be equal in the siblings' own operands."""
        forms: dict[Node, Hashable] = {
            node: with_dim(node.inputs[1 - self._shared].shape, self._own_axis(node), 0)
            for node in siblings
        }
        counts = Counter(forms.values())
        for node, form in forms.items():
            if counts[form] == 1:
                _log.warning(_LEFT_ALONE, node.name, "no sibling has its batch dimensions")
        return forms

    def _levels(self, products: Group) -> list[Group]:
        levels = [products]
        while True:
            ends = [node.outputs[0] for node in levels[-1]]
            readers = [self._graph.consumers[end.name] for end in ends]
            if any(len(each) != 1 for each in readers):
                return levels
            level = tuple(each[0] for each in readers)
            if not (all(map(self._follows, level, levels[-1])) and self._alike(level, ends)):
                return levels
            levels.append(level)

    def _follows(self, node: Node, previous: Node) -> bool:
        """Whether `node` continues the branch that ends in `previous`.

        Its other operands must not depend on any MatMul, so that joining cannot make a cycle.
        """
        end = previous.outputs[0]
        return (
            _is_elementwise(node)
            and not node.origin.basic
            and node.origin.phase == previous.origin.phase
            and node.origin.when == previous.origin.when
            and node.outputs[0].shape == end.shape
            and end.name not in self._results
            and self._after_product.intersection(self._needs[node]) == {previous}
        )

    def _alike(self, level: Group, ends: Sequence[Value]) -> bool:
        positions = [node.inputs.index(end) for node, end in zip(level, ends, strict=True)]
        first = level[0]
        if len(set(positions)) > 1 or any(
            (n.op, n.attrs) != (first.op, first.attrs) for n in level
        ):
            return False
        sides = (index for index in range(len(first.inputs)) if index != positions[0])
        return all(self._can_join(level, index) for index in sides)

    def _can_join(self, level: Group, index: int) -> bool:
        """Whether a side operand is one value for all branches, or can be laid end to end."""
        values = [node.inputs[index] for node in level]
        axes = {_side_axis(node, node.inputs[index], self._axis) for node in level}
        axis = axes.pop()
        if axes:
            return False
        if axis is None:
            return len(set(values)) == 1
        # To copy operands as large as the result in each step would cost more than it saves.
        large = values[0].shape == level[0].outputs[0].shape
        if large and not self._constants.issuperset(value.name for value in values):
            return False
        return len({(value.dtype, with_dim(value.shape, axis, 0)) for value in values}) == 1

    def _concat(self, level: Group, index: int, axis: int | None) -> Tensor:
        parts = self._b.tensors(node.inputs[index] for node in level)
        if axis is None:
            return parts[0]
        once = self._constants.issuperset(part.value.name for part in parts)
        origin = replace(level[0].origin, once=once, composite="", instance="")
        with self._b.naming(f"{level[0].name}/Concat", origin):
            return self._b.apply(CONCAT, *parts, axis=axis)

    def _join(self, levels: Sequence[Group]) -> None:
        joined: dict[Value, Tensor] = {}
        for level in levels:
            first, operands = level[0], []
            for index, value in enumerate(first.inputs):
                if value in joined:
                    operands.append(joined[value])
                elif first.op is not MATMUL:
                    operands.append(
                        self._concat(level, index, _side_axis(first, value, self._axis))
                    )
                else:
                    axis = None if index == self._shared else self._own_axis(first)
                    operands.append(self._concat(level, index, axis))
            with self._b.naming(f"{first.name}/joined", first.origin):
                whole = joined[first.outputs[0]] = self._b.apply(first.op, *operands, **first.attrs)
        outputs = tuple(node.outputs[0] for node in levels[-1])
        attrs = {
            "axis": whole.rank + self._axis,
            "sizes": tuple(value.shape[self._axis] for value in outputs),
        }
        self._b.keep(Node(first.name, SPLIT, (whole.value,), outputs, attrs, first.origin))
