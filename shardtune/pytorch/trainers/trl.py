"""Finds the part of a model that a plan can run under TRL's trainers.

They replace the model's `forward` by one that calls the backbone, and then computes
log-probabilities from `lm_head.weight` a slice at a time. The plan therefore covers the backbone.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

PRIVATE = ("_fused_forward", "load_balancing_loss_func")
_BALANCE_LOSS = f"transformers.models.mixtral.modeling_mixtral.{PRIVATE[1]}"
"""TRL takes this one for every model, and looks it up in each call."""


def planned_part(model: Any) -> nn.Module:
    """The backbone if TRL has given the model its own head, and otherwise the model."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    forward = getattr(vars(inner).get("forward"), "__func__", None)
    is_fused = forward is not None and forward.__code__.co_name == PRIVATE[0]
    return inner.base_model if is_fused else model


def is_trl(trainer: object) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


@contextmanager
def balancing_all_ranks(rows: int | None) -> Iterator[None]:
    """Within the block, TRL's balance loss takes the experts' shares of all ranks' picks. Its mean
    over the ranks is then that of one process. With `rows`, only so many of this rank's count."""

    def loss(logits: tuple[Tensor, ...], experts: int, top_k: int, mask: Tensor | None) -> Tensor:
        shape = (1, len(logits[0])) if mask is None else mask.shape
        counted = torch.ones(shape, device=logits[0].device) if mask is None else mask.float()
        counted = counted[:rows].flatten()
        picks, likely = counted.new_zeros(2, experts)
        for layer in logits:
            probabilities = layer[: len(counted)].softmax(1)
            chosen = probabilities.topk(top_k, 1).indices.flatten()
            picks = picks.index_add(0, chosen, counted.repeat_interleave(top_k))
            likely = likely + (probabilities.float() * counted[:, None]).sum(0)
        dist.all_reduce(picks)
        tokens = (picks.sum() / top_k).clamp(min=1)
        return (picks * likely).sum() * (experts * dist.get_world_size() / tokens**2)

    with patch(_BALANCE_LOSS, loss):
        yield
