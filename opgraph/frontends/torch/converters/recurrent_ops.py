"""Decomposes recurrent networks. PyTorch's own rules lose the dropout between their layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

Rules = Mapping[Any, Callable[..., Any]]

_NETWORKS = [getattr(torch.ops.aten, n).input for n in ("gru", "lstm", "rnn_relu", "rnn_tanh")]


def with_recurrent_dropout(rules: Rules) -> Rules:
    """PyTorch's table of decompositions, with the rules for recurrent networks mended."""
    return {**rules, **{op: partial(_layer_by_layer, rules[op]) for op in _NETWORKS}}


def _layer_by_layer(
    rule: Callable[..., Any],
    x: torch.Tensor,
    hidden: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    ratio: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if not (ratio and train):
        return rule(x, hidden, weights, has_biases, layers, 0.0, train, bidirectional, batch_first)
    x = x.transpose(0, 1) if batch_first else x
    count, directions, states = len(weights) // layers, 2 if bidirectional else 1, []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        start = hidden[rows] if isinstance(hidden, torch.Tensor) else [h[rows] for h in hidden]
        own = weights[layer * count : (layer + 1) * count]
        x = torch.dropout(x, ratio, True) if layer else x
        x, *last = rule(x, start, own, has_biases, 1, 0.0, train, bidirectional, False)
        states.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states, strict=True))
