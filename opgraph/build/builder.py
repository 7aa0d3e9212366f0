"""Builds graphs, checking each node's types as it is added."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from opgraph.deadline import check_deadline
from opgraph.errors import ModelError
from opgraph.ir.dims import Dim, Shape
from opgraph.ir.dtypes import is_float
from opgraph.ir.graph import Graph, Node, Origin, Value, Weight
from opgraph.ir.sources import InMemory, Seeded, Source
from opgraph.ir.tensor import Tensor
from opgraph.ops import lookup
from opgraph.ops.record import Operator
from opgraph.ops.shapes import as_shape

STEP_COUNTER = "dropout/step"
"""The int32 state from which a graph's random numbers follow. Each step adds 1 to it."""

_ROW_KEY = 0x3C6EF372
"""Any number but 0, which the hash maps to itself."""


def _misuse(op: Operator, operands: int, error: TypeError) -> str:
    """Python's complaint about the call of a rule, in terms of operands and attributes."""
    counts = {len(sample.inputs) for sample in op.samples}
    if len(counts) == 1 and operands not in counts:
        count = counts.pop()
        return f"it takes {count} operand{'s' if count != 1 else ''}."
    text = re.sub(r"^\S+\(\) ", "", str(error))
    return re.sub(r"(positional|keyword(-only)?) argument", "attribute", text)


def _refuse_text(name: str, switch: object) -> None:
    """Python counts any text as true, even "false"."""
    if isinstance(switch, str):
        raise ModelError(f"{name} must be True or False, not {switch!r}.")


class Builder:
    """Collects inputs, weights and operators, and gives the graph.

    >>> b = Builder()
    >>> x = b.input("x", ("batch", 64))
    >>> graph = b.finish({"y": (x @ b.weight("w", (64, 32))).apply("Relu")})
    """

    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._weights: dict[str, Weight] = {}
        self._updates: dict[str, Value] = {}
        self._dropouts = 0
        self._nodes: list[Node] = []
        self._producers: dict[str, Node] = {}
        self._names: set[str] = set()
        self._counts: dict[str, int] = {}
        self._label = ""
        self._origin = Origin()

    def input(self, name: str, shape: Sequence[Dim | str], dtype: DTypeLike = "float32") -> Tensor:
        """Declare an input. A string in `shape` names a size that is bound later."""
        self._inputs.append(Value(self._claim(name), np.dtype(dtype), as_shape(shape)))
        return Tensor(self, self._inputs[-1])

    def weight(
        self,
        name: str,
        init: np.ndarray | tuple[int, ...],
        *,
        mean: float = 0.0,
        deviation: float | None = None,
        trainable: bool = True,
    ) -> Tensor:
        """Declare a weight from its values, or from a shape, for random values seeded by its name.

        Their standard deviation defaults to one over the root of the first dimension.
        """
        _refuse_text("trainable", trainable)
        if isinstance(init, np.ndarray):
            trainable = trainable and is_float(init.dtype)
            return self._weight(name, init.shape, InMemory(lambda: init), init.dtype, trainable)
        if not isinstance(init, tuple | list) or not all(isinstance(n, Integral) for n in init):
            raise ModelError(
                f"weight '{name}' needs a numpy array of values or a tuple of whole sizes, "
                f"not {init!r}."
            )
        if deviation is None:
            deviation = max(init[0], 1) ** -0.5 if init else 1.0
        source = Seeded(name, deviation, mean)
        return self._weight(name, as_shape(init), source, "float32", trainable)

    def state(self, name: str, shape: Shape, dtype: DTypeLike, start: float) -> Tensor:
        """Add a weight that is not trained and begins with one value everywhere."""
        return self._weight(self._fresh(name), shape, Seeded("", 0.0, start), dtype, False)

    def update(self, state: Tensor, new: Tensor) -> None:
        """Make a weight that is not trained take the value `new` at the end of each step."""
        self._updates[state.value.name] = new.value

    def constant(self, values: ArrayLike | Dim, dtype: DTypeLike = "float32") -> Tensor:
        """A small tensor that is part of the graph itself."""
        array = np.asarray(values)
        # Floats keep their digits until they are used, for when a graph is widened to float64.
        if array.dtype != object and not (is_float(array.dtype) and is_float(dtype)):
            array = array.astype(dtype)
        flat = tuple(array.ravel().tolist())
        return self.apply("Constant", values=flat, shape=array.shape, dtype=np.dtype(dtype).name)

    def fill(self, shape: Tensor | Sequence[Dim | str], value: Tensor | float) -> Tensor:
        """FillV2: a tensor of one value. The shape is a tuple, or a constant integer vector."""
        dims = self._known_shape(shape) if isinstance(shape, Tensor) else as_shape(shape)
        return self.apply("FillV2", value, shape=dims)

    def dropout(self, x: Tensor, ratio: float, seed: int = 0) -> Tensor:
        """Zero a random share `ratio` of the elements, and scale the rest up to keep the mean.

        Each call and each step draws a new mask, which is the same under every plan.
        """
        if ratio == 0:
            return x
        return x.apply("Dropout", *self.dropout_seeds(x.shape, seed), ratio=float(ratio))

    def dropout_seeds(self, shape: Shape, seed: int = 0) -> tuple[Tensor, Tensor]:
        """New seeds for the rows and the columns of a tensor, as the Dropout operator takes them.

        A row's seed hashes its position, so all tensors of one shape share these. A column's also
        hashes the step and a key that is different for each call, so no two dropouts are merged.
        """
        self._dropouts += 1
        key = zlib.crc32(f"{seed}/{self._dropouts}".encode()) >> 1
        rows, columns = self.constant(_ROW_KEY, "int32"), self._step.apply("Hash", key)
        for axis, size in enumerate(shape):
            positions = self.apply("Range", shape=(size,), dtype="int32")
            if axis < len(shape) - 1:
                trailing = (1,) * (len(shape) - axis - 1)
                rows = rows.apply("Hash", positions.reshape((size, *trailing)))
            else:
                columns = columns.apply("Hash", positions)
        return rows, columns

    @cached_property
    def _step(self) -> Tensor:
        """The number of steps taken so far."""
        with self._naming("dropout", Origin("dropout")):
            step = self.state(STEP_COUNTER, (), "int32", 0)
            self.update(step, step + 1)
        return step

    def apply(self, op: str | Operator, *inputs: Tensor | float | Dim, **attrs: Any) -> Any:
        """Add a node, and return its output, or a tuple if it has several.

        A number among the inputs becomes a constant with the dtype of the last tensor.
        """
        record = lookup(op) if isinstance(op, str) else op
        like = [each.dtype for each in inputs if isinstance(each, Tensor)] or [np.dtype("float32")]
        values = tuple(self._operand(each, like[-1]).value for each in inputs)
        outputs = self._add(record, values, attrs)
        return outputs[0] if len(outputs) == 1 else outputs

    @contextmanager
    def scope(self, name: str, *, basic: bool = False) -> Iterator[None]:
        """Put the nodes added inside into a named module. `basic` keeps them from expansion."""
        _refuse_text("basic", basic)
        path = f"{self._origin.scope}.{name}" if self._origin.scope else name
        with self._naming("", replace(self._origin, scope=path, basic=basic or self._origin.basic)):
            yield

    def producer(self, value: Value, *ops: str) -> Node | None:
        """The node that makes a value, if it has one of these operators or none is named."""
        node = self._producers.get(value.name)
        return node if node and (not ops or node.op.name in ops) else None

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        if not isinstance(outputs, Mapping) or not all(
            isinstance(each, Tensor) for each in outputs.values()
        ):
            raise ModelError('the outputs are a dict of one tensor per name, such as {"y": y}.')
        values = {name: tensor.value for name, tensor in outputs.items()}
        nodes, updates = tuple(self._nodes), dict(self._updates)
        return Graph(tuple(self._inputs), dict(self._weights), nodes, values, updates)

    def _operand(self, operand: Tensor | float | Dim, dtype: np.dtype) -> Tensor:
        if isinstance(operand, Tensor):
            if operand.builder is not self:
                raise ModelError(f"'{operand.value.name}' belongs to another builder's graph.")
            return operand
        if not is_float(dtype) and isinstance(operand, float) and not operand.is_integer():
            raise ModelError(f"{dtype} cannot hold {operand}. Cast the tensor to a float first.")
        return self.constant(operand, dtype)

    def _known_shape(self, shape: Tensor) -> Sequence[Dim]:
        node = self._producers.get(shape.value.name)
        if shape.rank != 1:
            raise ModelError(f"FillV2's shape must have rank 1, but it has rank {shape.rank}.")
        if shape.shape == (0,):
            raise ModelError("FillV2's shape is empty. It needs at least one size.")
        if shape.dtype.name not in ("int32", "int64"):
            raise ModelError(f"FillV2's shape must be int32 or int64, but it is {shape.dtype}.")
        if node is None or node.op.name != "Constant":
            raise ModelError(
                f"FillV2's shape ('{shape.value.name}') cannot be known before the model runs. "
                "It must follow from constants and input shapes."
            )
        return node.attrs["values"]

    def _weight(
        self, name: str, shape: Sequence[Dim], source: Source, dtype: DTypeLike, trainable: bool
    ) -> Tensor:
        value = Value(self._claim(name), np.dtype(dtype), tuple(shape))
        self._weights[name] = Weight(value, source, trainable)
        return Tensor(self, value)

    def _add(
        self, op: Operator, inputs: tuple[Value, ...], attrs: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        scope = self._origin.scope
        label = self._label or (f"{scope}.{op.name}" if scope else op.name)
        try:
            given, attrs = attrs, op.normalize(*inputs, **attrs) if op.normalize else attrs
            for key, value in given.items():
                if isinstance(attrs.get(key), bool):
                    _refuse_text(key, value)
            types = op.output_types(inputs, attrs)
        except (ModelError, TypeError) as error:  # TypeError: wrong operand count or attribute
            operands = ", ".join(str(value.type) for value in inputs)
            cause = _misuse(op, len(inputs), error) if isinstance(error, TypeError) else error
            raise ModelError(f"{op.name} '{label}' of ({operands}): {cause}") from error
        # The node's own name is kept for the operator that does the work.
        name = self._fresh(f"{label}.constant" if self._label and op.name == "Constant" else label)
        outputs = tuple(
            Value(self._fresh(f"{name}:{index}"), *each) for index, each in enumerate(types)
        )
        return self._append(Node(name, op, inputs, outputs, attrs, self._origin))

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        check_deadline()
        self._nodes.append(node)
        self._names.add(node.name)
        for value in node.outputs:
            self._names.add(value.name)
            self._producers[value.name] = node
        return tuple(Tensor(self, value) for value in node.outputs)

    @contextmanager
    def _naming(self, label: str, origin: Origin) -> Iterator[None]:
        outer = self._label, self._origin
        self._label, self._origin = label, origin
        try:
            yield
        finally:
            self._label, self._origin = outer

    def _claim(self, name: str) -> str:
        if name in self._weights or any(value.name == name for value in self._inputs):
            raise ModelError(f"two inputs or weights are named '{name}'.")
        self._names.add(name)
        return name

    def _fresh(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._counts[name] = self._counts.get(name, 0) + 1
            unique = f"{name}.{self._counts[name]}"
        self._names.add(unique)
        return unique
