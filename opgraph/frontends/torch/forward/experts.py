"""Traces transformers' experts, whichever implementation they use, as Dispatch and Combine."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from opgraph.frontends.torch.calls.markers import COMBINE, DISPATCH

_EQUIVALENT = (None, "auto", "batched_mm", "deepgemm", "eager", "grouped_mm", "sonicmoe")
"""An implementation that a user registered may compute something else, so it is traced as it is."""


@contextmanager
def tracing_experts() -> Iterator[None]:
    """While this lasts, transformers' registry gives our implementation. No config is changed."""
    if "transformers.integrations.moe" not in sys.modules:
        yield
        return
    registry = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS
    usual = registry.get_interface

    def choose(name: str | None, default: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return _experts if name in _EQUIVALENT else usual(name, default)

    with patch.object(registry, "get_interface", choose):
        yield


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The gates scale the hidden rows, and not the results. So the backward pass does not need the
    results, and a sum that tensor parallelism leaves pending is reduced once for each token."""
    x, ids, transposed = hidden_states, top_k_index, not module.is_transposed
    has_gate, gates = getattr(module, "has_gate", True), top_k_weights.reshape(-1, 1)
    name = "gate_up_proj" if has_gate else "up_proj"
    hidden = DISPATCH(x, getattr(module, name), ids, transposed)
    if module.has_bias:  # As a product with ones, a bias stays on the rank that has its expert.
        bias = getattr(module, f"{name}_bias").unsqueeze(1)
        hidden = hidden + DISPATCH(x.new_ones(x.shape[0], 1), bias, ids, False)
    hidden = module._apply_gate(hidden) if has_gate else module.act_fn(hidden)
    if getattr(module, "has_post_expert_norm", False):
        y = COMBINE(hidden, module.down_proj, ids.reshape(-1, 1), transposed)
        y = y + module.down_proj_bias[ids.reshape(-1)] if module.has_bias else y
        y = module._apply_post_expert_norm(y, ids.reshape(-1)) * gates
        return y.reshape(*ids.shape, -1).sum(1).to(x.dtype)
    y = COMBINE((hidden * gates).to(hidden.dtype), module.down_proj, ids, transposed)
    if module.has_bias:
        experts = torch.arange(module.down_proj.shape[0], device=ids.device)
        shares = ((ids.unsqueeze(2) == experts) * top_k_weights.unsqueeze(2)).sum(1)
        y = y + shares.to(y.dtype) @ module.down_proj_bias
    return y.to(x.dtype)
