"""One ONNX node, as a converter sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from opgraph.errors import ModelError
from opgraph.frontends.folding import FoldingBuilder
from opgraph.ir.tensor import Tensor


@dataclass(frozen=True)
class OnnxNode:
    builder: FoldingBuilder
    node: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    opset: int

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ModelError(f"input {index} is missing.")
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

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
        values = self.builder.known(self[index])
        if values is None:
            raise ModelError(
                f"its {what} ('{self.node.input[index]}') cannot be known before the model runs. "
                "It must follow from constants and input shapes by integer arithmetic."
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
