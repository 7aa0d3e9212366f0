"""Rules for telling parameters from tables in a file that does not say which is which.

A float tensor is taken for a parameter unless there is a reason against it: its values are those
of a mask or a position table, or it is a lone number such as an epsilon.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import onnx

from opgraph.frontends.onnx.file import FLOATS, OnnxFile
from opgraph.frontends.onnx.nesting import flattened
from opgraph.ir.roles import Role

_VIEWS = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_PRODUCTS = {
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"),
    *("FusedConv", "FusedGemm", "FusedMatMul"),
}
_LAYERS = _PRODUCTS | {
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization"),
    *("LayerNormalization", "PRelu", "RMSNormalization"),
}
"""Their stored operands are parameters, even with one element."""
_WITHOUT_GRADIENT = {
    *("ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN"),
    *("Less", "LessOrEqual", "Range", "Round", "Shape", "Sign", "Size"),
    *("ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "GatherBlockQuantized"),
    *("Hardmax", "MatMulInteger", "OneHot", "QLinearConv", "QLinearMatMul", "QuantizeLinear"),
}
_WITH_GRADIENT = {
    **dict.fromkeys(("CastLike", "Dropout", "Resize", "Upsample"), (0,)),
    "DynamicQuantizeMatMul": (4,),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (0, 5),
    "QAttention": (2,),
}
"""For some operators, the only inputs that a gradient may reach."""

_MASKED = -1e4
"""Attention masks add this, or less, to the scores that they hide."""
_SAMPLE = 1 << 16
"""So many elements of a layer's weight are looked at. A model may be too large to read whole."""


class Guesser:
    """Guesses the role of a stored tensor from its values and from the nodes that read it."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._tensors = file, file.tensors
        self._initializers = file.initializers
        nodes = flattened(file.graph)
        self._producers = {name: node for node in nodes for name in node.output}
        self._direct_readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._direct_readers[name].append(node)
        reached = _reached_by_gradients(file.graph, nodes)
        self.candidates = [
            name
            for name, tensor in self._tensors.items()
            if tensor.data_type in FLOATS and name in reached and self.size(name) > 0
        ]
        """The float tensors on which an output depends smoothly. No other can be trained."""

    def size(self, name: str) -> int:
        return math.prod(self._tensors[name].dims)

    def is_matrix_operand(self, name: str) -> bool:
        readers = self._direct_readers[name]
        return len(self._tensors[name].dims) == 2 and any(n.op_type in _PRODUCTS for n in readers)

    def role(self, name: str) -> Role:
        if name not in self._initializers and self._weights_are_initializers:
            # PyTorch never writes a parameter as a Constant node. Other exporters might.
            is_certain = self._file.is_from_pytorch or self.size(name) == 1
            return Role(trained=False, guessed=not is_certain)
        values = self._values(name)
        if not np.isfinite(values).all():
            return Role(trained=False)
        if self._is_placeholder(name, values) or self._is_exponent(name):
            return Role(trained=False, guessed=True)
        if self.size(name) == 1:
            return Role(self._is_lone_parameter(name), guessed=True)
        is_table = (
            _is_mask(values)
            or _is_sinusoid_table(values)
            or self._is_frequencies(name, values)
            or name in self._cosines_and_sines
        )
        return Role(trained=not is_table, guessed=True)

    def _values(self, name: str) -> np.ndarray:
        values = self._file.values(name)
        if values.size > _SAMPLE and self._is_read_only_by(name, _PRODUCTS | {"Gather"}):
            values = values[: max(1, _SAMPLE * len(values) // values.size)]
        return values.astype("float64" if values.dtype == "float64" else "float32", copy=False)

    def _readers(self, name: str, through: Collection[str] = _VIEWS) -> Iterator[onnx.NodeProto]:
        """The nodes that read a value, or what the operators `through` make of it."""
        pending, seen = [name], {name}
        while pending:
            for node in self._direct_readers[pending.pop()]:
                if node.op_type not in through and node.op_type not in ("Shape", "Size"):
                    yield node
                elif node.op_type in through and node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _is_read_only_by(self, name: str, operators: Collection[str]) -> bool:
        return all(node.op_type in operators for node in self._readers(name))

    def _reads_result_of(self, node: onnx.NodeProto, operators: Collection[str]) -> bool:
        producers = filter(None, map(self._producers.get, node.input))
        return any(each.op_type in operators for each in producers)

    @cached_property
    def _weights_are_initializers(self) -> bool:
        """Only a file that has no parameter among its initializers keeps them in Constant nodes."""
        stored = [name for name in self.candidates if name in self._initializers]
        if self._file.is_from_pytorch:
            return bool(stored)
        return any(self.role(name).trained for name in stored)

    def _is_exponent(self, name: str) -> bool:
        readers = self._direct_readers[name]
        return all(node.op_type == "Pow" and node.input[0] != name for node in readers)

    def _is_placeholder(self, name: str, values: np.ndarray) -> bool:
        """Exporters write a group norm as a Reshape and an instance norm with ones and zeros."""
        return (not values.any() or bool((values == 1).all())) and all(
            node.op_type == "InstanceNormalization" and self._reads_result_of(node, ["Reshape"])
            for node in self._readers(name)
        )

    def _is_lone_parameter(self, name: str) -> bool:
        """Most tensors of one element are epsilons, exponents and scales that are not learned."""
        if re.search(r"(^|[._/])(weight|bias)$", name):
            return True
        return bool(self._tensors[name].dims) and any(
            node.op_type in _LAYERS
            or (node.op_type == "Add" and self._reads_result_of(node, _PRODUCTS))
            for node in self._readers(name)
        )

    def _is_frequencies(self, name: str, values: np.ndarray) -> bool:
        """A falling sequence that is used only to make angles, as rotary frequencies are."""
        flat = values.ravel()
        if flat.size != max(values.shape) or (flat < 0).any() or (np.diff(flat) >= 0).sum() > 1:
            return False
        ends = {
            n.op_type for n in self._readers(name, _VIEWS | {"Concat", "Einsum", "MatMul", "Mul"})
        }
        return bool(ends) and ends <= {"Cos", "Sin"}

    @cached_property
    def _cosines_and_sines(self) -> set[str]:
        """Pairs of tables whose squares add up to 1, as rotary tables do."""
        alike: dict[tuple[int, ...], list[tuple[str, np.ndarray]]] = defaultdict(list)
        found = set()
        for name in self.candidates:
            dims = tuple(self._tensors[name].dims)
            if len(dims) < 2 or any(node.op_type in _LAYERS for node in self._readers(name)):
                continue
            squares = np.square(self._file.values(name).ravel()[:_SAMPLE].astype("float64"))
            if squares.min() == squares.max() or not squares.max() <= 1:
                continue
            for other, its_squares in alike[dims]:
                if np.allclose(squares + its_squares, 1, atol=1e-2):
                    found |= {name, other}
            alike[dims].append((name, squares))
        return found


def _is_mask(values: np.ndarray) -> bool:
    """Zeros and huge negative numbers, or a triangle of ones."""
    if values.min() <= _MASKED:
        return bool(((values == 0) | (values <= _MASKED)).all())
    if values.ndim < 2 or not values.shape[-1] == values.shape[-2] > 2 or values.max() != 1:
        return False
    lower = np.tri(values.shape[-1], dtype=bool)
    return any((values == each).all() for each in (lower, ~lower, lower.T, ~lower.T))


def _is_sinusoid_table(values: np.ndarray) -> bool:
    """Each position's row holds the sine and the cosine of some angles. All are 0 in the first."""
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) < 2 or not np.isin(rows[0], (0, 1)).all() or np.isin(rows[1], (0, 1)).all():
        return False
    return np.allclose(np.square(rows).mean(1), 0.5, atol=1e-2)


def _reached_by_gradients(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> set[str]:
    """A product of integers is multiplied by its operands' scales, which are no parameters."""
    reached = {output.name for output in graph.output}
    products = {n.output[0] for n in nodes if n.op_type in ("ConvInteger", "MatMulInteger")}
    of_integers = {
        n.output[0] for n in nodes if n.op_type == "Cast" and products.intersection(n.input)
    }
    for node in reversed(nodes):
        to_integers = node.op_type == "Cast" and any(
            each.name == "to" and each.i not in FLOATS for each in node.attribute
        )
        if not (
            to_integers or node.op_type in _WITHOUT_GRADIENT or reached.isdisjoint(node.output)
        ):
            kept = _WITH_GRADIENT.get(node.op_type, range(len(node.input)))
            if node.op_type != "Mul" or of_integers.isdisjoint(node.input):
                reached.update(name for index, name in enumerate(node.input) if index in kept)
    return reached
