"""The builder that the converters of ATen operators add nodes to."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opgraph.frontends.constant_folding import FoldingBuilder
from opgraph.frontends.torch.tensors import OwnedTensor, compute_dtype
from opgraph.ir.dims import Dim, Shape
from opgraph.ir.graph import Guard, Node, Origin
from opgraph.ir.tensor import Tensor


class Seeds(NamedTuple):
    """One request for random numbers, from which `draws.py` can make them again."""

    number: int
    shape: Shape
    scope: str
    is_mask: bool = False
    """The seeds went to a Dropout node."""


class TorchBuilder(FoldingBuilder):
    """Also knows which values depend on a float weight, and so could carry a gradient."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__(sizes)
        self._differentiable: set[str] = set()
        self._seeds: list[Seeds] = []

    def within(self, scope: str) -> AbstractContextManager[None]:
        """Name the nodes added inside after this module."""
        return self._naming("", Origin(scope))

    def owned(self, owned: OwnedTensor) -> Tensor:
        dtype = compute_dtype(owned.dtype)
        x = self._weight(owned.name, owned.shape, owned.source, dtype, owned.trainable)
        if owned.dtype.is_complex:
            self._differentiable.add(owned.name)
        if owned.dtype.is_floating_point:
            self._differentiable.add(owned.name)  # --unfreeze can train a frozen one
            own_dtype = np.dtype(str(owned.dtype).removeprefix("torch."))
            self._weights[x.value.name] = replace(self._weights[x.value.name], own_dtype=own_dtype)
        return x

    def is_differentiable(self, x: Tensor) -> bool:
        return x.value.name in self._differentiable

    def detached(self, x: Tensor) -> Tensor:
        """The same values, through which no gradient flows."""
        return x.apply("Detach") if x.value.name in self._differentiable else x

    def dropout(self, x: Tensor, ratio: float, seed: int = 0) -> Tensor:
        y = super().dropout(x, ratio, seed)
        if y is not x:
            self._seeds[-1] = self._seeds[-1]._replace(is_mask=True)
        return y

    def dropout_seeds(self, shape: Shape, seed: int = 0) -> tuple[Tensor, Tensor]:
        seeds = super().dropout_seeds(shape, seed)
        self._seeds.append(Seeds(self._dropouts, shape, self._origin.scope or "forward"))
        return seeds

    def take_seeds(self) -> list[Seeds]:
        """The requests for random numbers since the last call of this method."""
        taken, self._seeds = self._seeds, []
        return taken

    def stride_from_zero(self, index: Tensor) -> Dim | None:
        """The step between its elements, if they are known to be 0, step, 2 step and so on."""
        if (values := self.known(index)) is not None:
            return 1 if values.ravel().tolist() == list(range(values.size)) else None
        node = self._producers.get(index.value.name)
        while node and node.op.name == "Reshape":
            node = self._producers.get(node.inputs[0].name)
        if node and node.op.name == "Range" and node.attrs["start"] == 0:
            return node.attrs["step"]
        return None

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        if node.op.name != "Detach" and any(v.name in self._differentiable for v in node.inputs):
            self._differentiable.update(value.name for value in node.outputs if value.is_float)
        return super()._append(node)

    def _fold(self, node: Node) -> list[np.ndarray] | None:
        """Sizes are not tensors here, so nothing needs these folded. Left as they are, a small
        model has the graph of a large one, and each device makes only its own part."""
        if node.op.name in ("Cotangent", "Expand", "FillV2", "Range"):
            return None
        return super()._fold(node)

    def _guard(self, size: Dim, relation: str) -> None:
        guard = Guard(size, relation, self._origin.scope or "forward")
        self.guards.setdefault((size, relation), guard)
