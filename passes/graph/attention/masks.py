"""Works out what a mask hides from the nodes that build it, without assuming anything of inputs.

Models build masks in many ways, but nearly every tensor on the way has only two values, and which
of them an element has depends on a `Condition`. An elementwise node of such tensors is understood
by running its kernel on each combination of their values.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opgraph.build.rewrite import Rewriter
from opgraph.evaluation.evaluate import run_node
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.graph import Node, Value
from opgraph.ir.sources import Detached
from opgraph.ir.tensor import Tensor
from passes.graph.attention.conditions import ALWAYS, Condition, band_of
from passes.graph.attention.positions import Positions
from passes.graph.attention.views import VIEWS, viewed

_LARGEST_COMPUTED = 1 << 22
"""Elements. The pass does not compute a larger value to see what is in it."""


class TwoValued(NamedTuple):
    """A tensor that is `inside` where the condition holds, and `outside` elsewhere."""

    condition: Condition
    inside: Any
    outside: Any

    def where(self, wanted: Any) -> Condition | None:
        """Where the tensor has this value."""
        if self.inside == wanted:
            return self.condition
        return self.condition.negated() if self.outside == wanted else None


def _uniform(number: Any) -> TwoValued:
    return TwoValued(ALWAYS, number, number)


def _of_table(array: np.ndarray) -> TwoValued | None:
    if not array.size:
        return None
    first = array.flat[0]
    alike = array == first
    if alike.all():
        return _uniform(first)
    second = array.flat[alike.argmin()]
    if not (alike | (array == second)).all():
        return None
    if band := band_of(alike):
        return TwoValued(band, first, second)
    return TwoValued(band, second, first) if (band := band_of(~alike)) else None


class Masks:
    """Understands the masks of one graph. Layers that share a mask share what is built for it."""

    def __init__(self, b: Rewriter, trained: Collection[str]) -> None:
        self.b, graph = b, b.graph
        self._tables = {
            name: weight
            for name, weight in graph.weights.items()
            if name not in trained and name not in graph.updates
            if not isinstance(weight.source, Detached)
        }
        # A float weight counts only if it spells out a mask. One that is merely uniform, like a
        # bias that starts at zero, may be a parameter that is loaded later.
        self._fixed = {name for name, table in self._tables.items() if not table.value.is_float}
        for node in graph.nodes:
            if all(value.name in self._fixed for value in node.inputs) and self._is_small(node):
                self._fixed.update(value.name for value in node.outputs)
        self._positions = Positions(b, self._known)
        self._arrays: dict[Value, np.ndarray] = {}
        self._understood: dict[Value, TwoValued | None] = {}
        self._compact: dict[Value, Tensor] = {}

    def understand(self, value: Value) -> TwoValued | None:
        """Never None for bools: at worst, a tensor is the test of its own condition."""
        if value not in self._understood:
            node = self.b.producer(value)
            found = self._of_node(node) if node else self._of_weight(value)
            opaque = found is None or found.condition.tests
            if opaque and (array := self._known(value)) is not None:
                found = _of_table(array) or found
            if found is None and value.dtype == bool:
                found = TwoValued(self._test(value, True), np.True_, np.False_)
            self._understood[value] = found
        return self._understood[value]

    def where(self, value: Value, wanted: bool) -> Condition:
        """Where a tensor of bools has the wanted value."""
        found = self.understand(value)
        return (found and found.where(wanted)) or self._test(value, wanted)

    def number(self, value: Value) -> float | None:
        """What every element is, if that is known."""
        found = self.understand(value)
        return float(found.inside) if found and found.condition == ALWAYS else None

    def compact(self, value: Value) -> Tensor:
        """The smallest tensor that can be found which broadcasts to `value`."""
        if value not in self._compact:
            found, node = Tensor(self.b, value), self.b.producer(value)
            if node and (node.is_elementwise or node.op.name in VIEWS):
                inputs = [self.compact(each) for each in node.inputs]
                unchanged = tuple(x.value for x in inputs) == node.inputs
                if not unchanged or node.op.broadcasts:
                    with self.b.naming("", node.origin):
                        if node.is_elementwise:
                            found = self.b.apply(node.op, *inputs, **node.attrs)
                        else:
                            found = viewed(node, inputs[0])
            self._compact[value] = found
        return self._compact[value]

    def _test(self, value: Value, wanted: bool) -> Condition:
        return Condition(tests=((self.compact(value).value, wanted),))

    def _is_small(self, node: Node) -> bool:
        static = bind_attrs(node.attrs, self.b.graph.sizes) == node.attrs
        return static and all(
            isinstance(value.size, int) and value.size <= _LARGEST_COMPUTED
            for value in node.outputs
        )

    def _known(self, value: Value) -> np.ndarray | None:
        """The elements of a value that depends on no input, parameter or dynamic size."""
        if value.name not in self._fixed:
            return None
        if value not in self._arrays:
            if node := self.b.producer(value):
                inputs: list[Any] = [self._known(each) for each in node.inputs]
                with np.errstate(all="ignore"):
                    self._arrays.update(zip(node.outputs, run_node(node, inputs, {}), strict=True))
            else:
                self._arrays[value] = np.asarray(self._tables[value.name].load(), value.dtype)
        return self._arrays[value]

    def _of_weight(self, value: Value) -> TwoValued | None:
        if value.name not in self._tables or not value.is_float or value.rank < 2:
            return None
        found = _of_table(np.asarray(self._tables[value.name].load(), value.dtype))
        return found if found and found.condition.has_band else None

    def _of_node(self, node: Node) -> TwoValued | None:
        if len(node.outputs) > 1:
            return None
        if condition := self._positions.compared(node):
            return TwoValued(condition, np.True_, np.bool_(condition == ALWAYS))
        if (number := self._positions.constant(node.outputs[0])) is not None:
            return _uniform(node.outputs[0].dtype.type(number))
        if node.op.name == "CumSum" and self.number(node.inputs[0]) == 0:
            return self.understand(node.inputs[0])
        if node.op.name not in VIEWS and not node.is_elementwise:
            return None
        inputs = [found for value in node.inputs if (found := self.understand(value))]
        if len(inputs) < len(node.inputs):
            return None
        return self._combined(node, inputs) if node.is_elementwise else self._view(node, inputs[0])

    def _view(self, node: Node, x: TwoValued) -> TwoValued | None:
        condition, source, target = x.condition, node.inputs[0].shape, node.outputs[0].shape
        if condition.has_band:
            rank, name = len(source), node.op.name
            if name == "Slice" and node.attrs["axis"] >= rank - 2:
                if node.attrs["step"] != 1 or node.attrs["count"] == 1:
                    return None
                of_keys = node.attrs["axis"] == rank - 1
                condition = condition.shifted(node.attrs["start"] * (-1 if of_keys else 1))
            elif source[-2:] != target[-2:] or (
                name == "Transpose" and node.attrs["perm"][-2:] != (rank - 2, rank - 1)
            ):
                return None
        with self.b.naming("", node.origin):
            tests = [(viewed(node, Tensor(self.b, t)).value, is_) for t, is_ in condition.tests]
        return x._replace(condition=replace(condition, tests=tuple(tests)))

    def _combined(self, node: Node, inputs: list[TwoValued]) -> TwoValued | None:
        """The result is two-valued if one combination of the conditions differs from all others."""
        conditions = list(dict.fromkeys(x.condition for x in inputs if x.condition != ALWAYS))
        results = {}
        for holds in itertools.product((True, False), repeat=len(conditions)):
            holding = {ALWAYS, *itertools.compress(conditions, holds)}
            operands = [np.array(x.inside if x.condition in holding else x.outside) for x in inputs]
            scalars = replace(node, outputs=(replace(node.outputs[0], shape=()),))
            with np.errstate(all="ignore"):
                results[holds] = run_node(scalars, operands, {})[0][()]
        values = list(results.values())
        if np.isnan(values).any() or len(set(values)) > 2:
            return None
        if len(set(values)) == 1:
            return _uniform(values[0])
        odd = next((holds for holds, result in results.items() if values.count(result) == 1), None)
        if odd is None:
            return None
        found: Condition | None = ALWAYS
        for condition, holds_there in zip(conditions, odd, strict=True):
            part = condition if holds_there else condition.negated()
            found = found and part and found.both(part)
        (other,) = set(values) - {results[odd]}
        return TwoValued(found, results[odd], other) if found else None
