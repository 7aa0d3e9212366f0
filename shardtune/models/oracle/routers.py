"""Keeps a router's ties from deciding the check against the module.

Two scores that are almost equal may come out in either order, and the token then meets another
expert. Such a flip is no fault, but it changes results by so much that it could hide one. So a
mixture of experts that shows a difference is compared again at weights that are off the tie.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from shardtune.models.oracle.own_code import Tensors

if TYPE_CHECKING:
    from shardtune.models.oracle.comparison import Holder

_STEP = 1e-3
"""The share by which weights are moved. It is far above rounding in float32."""


@dataclass
class MovedWeights:
    """A holder whose weights are a little off those of another."""

    holder: Holder
    direction: int

    def copies(self, noise: float, seed: int) -> Tensors:
        return self.holder.copies(_STEP + (-noise if seed % 2 else noise), self.direction)

    def is_untouched(self, copy: torch.Tensor) -> bool:
        return self.holder.is_untouched(copy)

    def agree(self, numbers: list[float]) -> list[float]:
        return self.holder.agree(numbers)


def _top_k(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    ordered = torch.sort(input, stable=True, dim=dim, descending=largest)
    indices = ordered.indices.narrow(dim, 0, k).contiguous()
    return torch.return_types.topk((input.gather(dim, indices), indices))


class LowestIndexFirst(TorchFunctionMode):
    """`torch.topk` does not promise which of equal values it takes. In this mode it takes those
    that a graph takes."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_plain = kwargs.keys() <= {"input", "k", "dim", "largest", "sorted"}
        if func in (torch.topk, torch.Tensor.topk) and is_plain:
            return _top_k(*args, **kwargs)
        return func(*args, **kwargs)
