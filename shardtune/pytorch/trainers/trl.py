"""Finds the part of a model that a plan can run under TRL's trainers.

They replace the model's `forward` by one that calls the backbone, and then computes
log-probabilities from `lm_head.weight` a slice at a time. The plan therefore covers the backbone.
"""

from __future__ import annotations

from typing import Any

from torch import nn

PRIVATE = ("_fused_forward",)


def planned_part(model: Any) -> nn.Module:
    """The backbone if TRL has given the model its own head, and otherwise the model."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    forward = getattr(vars(inner).get("forward"), "__func__", None)
    is_fused = forward is not None and forward.__code__.co_name in PRIVATE
    return inner.base_model if is_fused else model
