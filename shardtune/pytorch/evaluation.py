"""Runs the user's own `forward` in eval mode, while its weights stay sharded.

A training plan computes a loss and nothing else, and only at the shapes that were searched. The
module's own code gives every output for any arguments. Each weight is gathered for the one operator
that reads it, so no rank holds the whole model, but every rank computes the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class GatheredOnUse(torch.Tensor):
    """Stands for a whole tensor, which is fetched whenever an operator reads it."""

    fetch: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[GatheredOnUse],
        like: torch.Tensor,
        device: torch.device,
        fetch: Callable[[], torch.Tensor],
    ) -> GatheredOnUse:
        made = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        made.fetch = fetch
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda x: x.fetch().to(x.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)


def with_tensors(module: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of a module in eval mode, with other tensors. It shares all else with the original."""
    copies: dict[int, Any] = {}

    def copied(item: Any) -> Any:
        if not isinstance(item, torch.Tensor | nn.Module):
            return item
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, torch.Tensor):
            return copies.setdefault(id(item), replace(item))
        copies[id(item)] = twin = object.__new__(type(item))
        vars(twin).update(
            {name: copied(value) for name, value in vars(item).items()}, training=False
        )
        for table in ("_parameters", "_buffers", "_modules"):
            vars(twin)[table] = {name: copied(value) for name, value in vars(item)[table].items()}
        return twin

    return copied(module)
