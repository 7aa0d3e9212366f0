"""`x[mask]`, whose size depends on the data, as a tensor of a fixed size.

While a model is imported, the number of selected rows is a symbol, so the converters work as usual.
Afterwards every tensor with that symbol gets back all of its rows. The nodes that work row by row
also compute the rows that were not selected, and those that reduce the rows leave them out. Any
other use of the symbol is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opgraph.build.rewrite import Replacement, Rewriter, as_tuple, map_values, rewrite
from opgraph.errors import ModelError
from opgraph.frontends.torch.builder import TorchBuilder
from opgraph.frontends.torch.converters.call import along
from opgraph.ir.attributes import bind_attrs
from opgraph.ir.dims import Dim, Expr, divide, never_negative, product, substitute, symbol
from opgraph.ir.graph import Graph, Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.own_gradient import COTANGENT, OWN_GRADIENT
from opgraph.ops.record import Operator
from opgraph.ops.shapes import broadcast, like_first, require, with_dim

_SELECT = Operator(
    "Select", lambda x, mask, axis, count: Type(x.dtype, with_dim(x.shape, axis, count))
)
_PUT_BACK = Operator("PutBack", like_first)

_NEUTRAL = {
    **dict.fromkeys(("MatMul", "ReduceMean", "ReduceSum"), 0.0),
    **dict.fromkeys(("ScatterElementsAdd", "ScatterNDAdd"), 0.0),
    "ReduceMax": -math.inf,
    "ReduceMin": math.inf,
}
"""The operators that may reduce the selected rows, and a value that does not change the result."""


def data_dependent_size(what: str, line: str) -> ModelError:
    return ModelError(
        f"{what} depends on the values of a tensor, and a plan needs fixed sizes.{line}\n"
        "Keep every row, and mask the unwanted ones with torch.where. `x[mask]` works if its rows "
        "are treated one by one, with one mask, until a sum, a mean or a loss reduces them, or "
        "until `y[mask] = ...` puts them back."
    )


@dataclass(frozen=True)
class _Selection:
    mask: Tensor
    """A vector."""
    line: str


class Selections:
    """The masks of one model, by the names of the symbols for their counts."""

    def __init__(self, builder: TorchBuilder) -> None:
        self._builder = builder
        self._known: dict[str, _Selection] = {}
        self._full: dict[str, Dim] = {}
        """The number of all rows."""

    def select(self, x: Tensor, mask: Tensor, axis: int, line: str) -> Tensor:
        """`x[mask]`, where the mask begins at this axis."""
        flat, name = self._flattened(x, mask, axis, line)
        mask = self._known[name].mask
        return self._builder.apply(_SELECT, flat, mask, axis=axis, count=symbol(name))

    def put_back(self, x: Tensor, mask: Tensor, axis: int, values: Tensor, line: str) -> Tensor:
        """`x` with `x[mask] = values`, where the values were computed from selected rows."""
        flat, name = self._flattened(x, mask, axis, line)
        shape = with_dim(flat.shape, axis, symbol(name))
        require(broadcast(shape, values.shape) == shape, "the values do not fit.")
        mask = self._known[name].mask
        put = self._builder.apply(_PUT_BACK, flat, mask, values.expand(shape), axis=axis)
        return put.reshape(x.shape)

    def has_count(self, item: Any) -> bool:
        """Whether a size, or a tuple of them, mentions the number of selected rows."""
        if isinstance(item, tuple | list):
            return any(map(self.has_count, item))
        return isinstance(item, Expr) and substitute(item, self._full) != item

    def is_never_negative(self, size: Dim) -> bool:
        """Whether that holds both if no row is selected and if all are."""
        ends = (dict.fromkeys(self._full, 0), self._full)
        single = len(self._names_in(size)) <= 1
        return single and all(never_negative(substitute(size, end)) for end in ends)

    def as_tensor(self, size: Dim) -> Tensor:
        """A size as a number that the step computes, and that is not known at import."""
        return self._builder.constant(size, "float64").cast("int64")

    def _names_in(self, size: Dim) -> list[str]:
        return [name for name in self._full if substitute(size, {name: 0}) != size]

    def _flattened(self, x: Tensor, mask: Tensor, axis: int, line: str) -> tuple[Tensor, str]:
        size = mask.value.size
        flat = x.reshape((*x.shape[:axis], size, *x.shape[axis + mask.rank :]))
        for name, known in self._known.items():
            if self._same(known.mask.value, mask.value):
                return flat, name
        name = f"(rows that mask {len(self._known) + 1} selects)"
        self._known[name] = _Selection(mask.reshape((size,)), line)
        self._full[name] = substitute(size, self._full)
        return flat, name

    def _unshaped(self, value: Value) -> Value:
        node = self._builder.producer(value, "Reshape")
        return self._unshaped(node.inputs[0]) if node else value

    def _same(self, left: Value, right: Value, depth: int = 16) -> bool:
        """Whether two values have the same elements in order, as when a model writes
        `labels >= 0` twice, perhaps once on flattened labels."""
        left, right = self._unshaped(left), self._unshaped(right)
        if left == right:
            return True
        a, b = self._builder.producer(left), self._builder.producer(right)
        if not (depth and a and b) or (a.op, a.attrs) != (b.op, b.attrs):
            return False
        ignores_shapes = a.is_elementwise and all(
            value.size in (1, node.outputs[0].size) for node in (a, b) for value in node.inputs
        )
        if not ignores_shapes and a.signature != b.signature:
            return False
        if a.outputs.index(left) != b.outputs.index(right):
            return False
        return all(self._same(*pair, depth - 1) for pair in zip(a.inputs, b.inputs, strict=True))

    def with_all_rows(self, graph: Graph) -> Graph:
        """The same computation on tensors whose sizes do not depend on the data."""
        if not self._known:
            return graph
        for value in graph.results:
            names = self._names_in(value.size)
            if names:
                raise data_dependent_size("the size of an output", self._known[names[0]].line)
        full = map_values(
            graph,
            lambda v: replace(v, shape=tuple(substitute(size, self._full) for size in v.shape)),
            lambda attrs: bind_attrs(attrs, self._full),
        )
        lines = {name: known.line for name, known in self._known.items()}
        return rewrite(full, _AllRows(graph, self._full, lines).replacement)


class _AllRows:
    """Rewrites the nodes of a graph whose sizes were already replaced by the full ones.

    A dimension with selected rows is always their count times a size, with the rows outermost. The
    other rows may hold anything, even NaN, so they are replaced wherever they could have an effect.
    """

    def __init__(self, graph: Graph, full: Mapping[str, Dim], lines: Mapping[str, str]) -> None:
        self._full, self._lines, self._producers = full, lines, graph.producers
        self._nodes = {node.name: node for node in graph.nodes}
        self._needed = set(graph.needed_for(graph.results))
        self._masks: dict[str, Tensor] = {}

    def replacement(self, b: Rewriter, node: Node) -> Replacement:
        old, inputs = self._nodes[node.name], b.tensors(node.inputs)
        if node.op in (_SELECT, _PUT_BACK):
            mask = self._masked(inputs[1], old.inputs[1], False)
            if node.op is _PUT_BACK:
                return along(mask, node.attrs["axis"], inputs[0].rank).apply(
                    "Where", inputs[2], inputs[0]
                )
            self._masks[str(old.attrs["count"])] = mask
            return self._masked(inputs[0], old.outputs[0], 0)
        if old not in self._needed:
            return None
        if node.op.name == "Constant" and node.attrs != old.attrs:
            return self._count(b, old)
        if not any(self._rows(old, value) for value in old.inputs + old.outputs):
            if node.attrs != old.attrs:
                raise self._refusal(old)
            return None
        if node.op in (COTANGENT, OWN_GRADIENT):
            return None
        if node.op.name == "ReduceMean" and not self._rows(old, old.outputs[0]):
            return self._reduced(b, node, old)
        if any(old.attrs[key] != value for key, value in node.attrs.items() if key != "shape"):
            raise self._refusal(old)
        if node.op.name == "Range":
            return self._positions(old)
        if node.op.name == "Reshape":
            if len({self._before_rows(old, v) for v in old.inputs + old.outputs}) != 1:
                raise self._refusal(old)
            return None
        if self._rows(old, old.outputs[0]):
            return self._row_by_row(b, node, old)
        return self._reduced(b, node, old)

    def _rows(self, node: Node, value: Value) -> tuple[str, int] | None:
        """The selection whose rows the value has, and their axis."""
        found = [
            (name, axis)
            for axis, size in enumerate(value.shape)
            for name in self._full
            if substitute(size, {name: 0}) != size
        ]
        if not found:
            return None
        name, axis = found[0]
        each = divide(value.shape[axis], symbol(name))
        if len(found) > 1 or each is None or substitute(each, self._full) != each:
            raise self._refusal(node)
        return name, axis

    def _before_rows(self, node: Node, value: Value) -> Dim | None:
        rows = self._rows(node, value)
        return rows and product(value.shape[: rows[1]])

    def _masked(self, x: Tensor, old: Value, fill: float) -> Tensor:
        """`x` with `fill` in the rows that are not selected."""
        rows = self._rows(self._producers[old.name], old) if old.name in self._producers else None
        if rows is None:
            return x
        mask, axis = self._masks[rows[0]], rows[1]
        each = x.shape[axis] // mask.shape[0]
        if each != 1:
            mask = along(mask, 0, 2).expand((mask.shape[0], each))
        return along(mask, axis, x.rank).apply("Where", x, x.builder.constant(fill, x.dtype))

    def _check_one_factor(self, node: Node) -> None:
        """The node's rule must let the rows be split, as one factor of all that has them."""
        if node.op.rule is None:
            raise self._refusal(node)
        rule = node.op.rule(*node.inputs, **node.attrs)
        pairs = zip(node.inputs + node.outputs, (*rule.inputs, *rule.outputs), strict=True)
        factors = set()
        for value, labels in pairs:
            if rows := self._rows(node, value):
                factors.add((labels[rows[1]], value.shape[rows[1]]))
        label = next(iter(factors))[0]
        if len(factors) > 1 or label in (None, *rule.whole, *rule.contiguous, *rule.sliding):
            raise self._refusal(node)

    def _row_by_row(self, b: Rewriter, node: Node, old: Node) -> Replacement:
        """Indices must be valid in every row. The gradient of an operand that all rows share is a
        sum over them, so there the other rows must be finite and get no gradient."""
        self._check_one_factor(old)
        shares = any(
            v.is_float and not self._rows(old, v) and not b.producer(v, "Constant")
            for v in old.inputs
        )
        has_integers = any(v.dtype.kind in "iu" for v in old.inputs)
        divides = node.op.name in ("Div", "Mod")
        if not shares and not (has_integers and (divides or not node.is_elementwise)):
            return None
        inputs = [
            self._masked(x, v, int(v.is_float or divides)) if shares or not v.is_float else x
            for x, v in zip(b.tensors(node.inputs), old.inputs, strict=True)
        ]
        results = as_tuple(b.apply(node.op, *inputs, **node.attrs))
        if not shares:
            return results
        return [self._masked(y, v, 0) for y, v in zip(results, old.outputs, strict=True)]

    def _reduced(self, b: Rewriter, node: Node, old: Node) -> Tensor:
        neutral = _NEUTRAL.get(node.op.name)
        if neutral is None or (neutral and not node.inputs[0].is_float):
            raise self._refusal(old)
        if not node.op.name.startswith("Reduce"):
            self._check_one_factor(old)
        pairs = zip(b.tensors(node.inputs), old.inputs, strict=True)
        inputs = [self._masked(x, value, neutral) for x, value in pairs]
        if node.op.name != "ReduceMean":
            return b.apply(node.op, *inputs, **node.attrs)
        count = product(old.inputs[0].shape[axis] for axis in node.reduced)
        return inputs[0].sum(node.reduced) / self._number(b, old, count).cast(inputs[0].dtype)

    def _count(self, b: Rewriter, old: Node) -> Tensor:
        (value,) = old.outputs
        if value.size != 1:
            raise self._refusal(old)
        return self._number(b, old, old.attrs["values"][0]).cast(value.dtype).reshape(value.shape)

    def _number(self, b: Rewriter, node: Node, size: Dim) -> Tensor:
        """A size that is linear in the counts, as a tensor."""
        none: dict[str, Dim] = dict.fromkeys(self._full, 0)
        constant = substitute(size, none)
        total, rest = b.constant(constant, "int64"), size - constant
        for name, mask in self._masks.items():
            factor = substitute(size, none | {name: 1}) - constant
            if factor != 0:
                total += mask.cast("int64").sum().reshape(()) * factor
                rest -= factor * symbol(name)
        if rest != 0:
            raise self._refusal(node)
        return total

    def _positions(self, old: Node) -> Tensor:
        """Each selected row's number among those selected, from which dropout takes its seed."""
        (value,) = old.outputs
        mask = self._masks.get(str(value.shape[0]))
        if mask is None:
            raise self._refusal(old)
        before = mask.cast("int64").apply("CumSum", axis=0, exclusive=True).cast(value.dtype)
        return before * old.attrs["step"] + old.attrs["start"]

    def _refusal(self, node: Node) -> ModelError:
        text = f"{[value.shape for value in node.inputs + node.outputs]} {node.attrs}"
        line = next((line for name, line in self._lines.items() if name in text), "")
        where = node.origin.scope or "forward"
        return data_dependent_size(
            f"{node.op.name} in '{where}' needs the rows of `x[mask]` together. Their number", line
        )
