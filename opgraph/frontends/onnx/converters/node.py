"""One ONNX node, as a converter sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx

from opgraph.errors import ModelError
from opgraph.frontends.constant_folding import FoldingBuilder
from opgraph.frontends.onnx.file import STANDARD_DOMAINS
from opgraph.frontends.working_out import worked_out
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor


def operator_name(node: onnx.NodeProto) -> str:
    """Such as `MatMul` or, outside the standard domain, `com.microsoft.FastGelu`."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type}.{node.output[0]}"


@dataclass(frozen=True)
class TensorList:
    """One of ONNX's sequences."""

    items: tuple[Tensor, ...] = ()
    joined: Tensor | None = None
    """In place of the items, if only their concatenation along axis 0 is known."""


Result: TypeAlias = Tensor | TensorList


class Scope(Protocol):
    """What a converter may ask of the importer, beyond its node."""

    def read(self, name: str) -> Result:
        """The value that a name has now."""

    def convert_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None: ...

    def inline(self, graph: onnx.GraphProto, inputs: Sequence[Result]) -> list[Result]:
        """Convert a subgraph's nodes, and give its outputs."""

    def iterations(self, body: onnx.GraphProto, count: int) -> Iterator[int]:
        """`range(count)`, which refuses a loop once it foresees too many nodes."""

    def flag(self, tensor: Tensor) -> Dim | None:
        """For an input that is one boolean or integer, the symbol for its value in guards."""

    def decided(self, tensor: Tensor) -> np.ndarray | None:
        """Its values if constants, sizes and flags decide them. Guards then hold the flags."""

    def bits(self, tensor: Tensor) -> int:
        """The width of its elements in the file. Narrow integers are computed in 8 bits."""


@dataclass(frozen=True)
class OnnxNode:
    """A converter reads operands (`call[0]`) and attributes here, and adds nodes to `builder`."""

    builder: FoldingBuilder
    node: onnx.NodeProto
    inputs: Sequence[Result | None]
    opset: int
    scope: Scope

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ModelError(f"input {index} is missing.")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, TensorList):
            raise ModelError(f"input {index} is a sequence, not a tensor.")
        return value

    def given(self, *indices: int) -> list[Tensor]:
        """Those of some optional inputs that are there."""
        return [tensor for tensor in map(self.optional, indices) if tensor]

    @property
    def operands(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.inputs))]

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])

    def attr(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def known(self, index: int, what: str) -> np.ndarray:
        """An input that must follow from constants and shapes."""
        values = worked_out(self.builder, self[index])
        if values is None:
            raise ModelError(
                f"its {what} ('{self.node.input[index]}') cannot be known before the model runs. "
                "It must follow from constants and input shapes."
            )
        return values

    def numbers(self, index: int, name: str) -> Any:
        """A list that is an input or, in older opsets, an attribute; None if it is neither."""
        if self.optional(index) is None:
            return self.attr(name)
        return self.known(index, name).ravel().tolist()

    def number(self, index: int, name: str, default: Any = None) -> Any:
        """Like `numbers`, for a single one."""
        if self.optional(index) is None:
            return self.attr(name, default)
        return self.known(index, name).item()
