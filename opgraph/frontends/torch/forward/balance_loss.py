"""Replaces transformers' balance loss for a while: to trace it, or to take it row by row.

`opgraph/ops/balance.py` says what the loss is, and what it becomes with micro-batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from opgraph.frontends.torch.calls.markers import PICK_SHARES
from opgraph.frontends.torch.state import defining_files

_NAME = "load_balancing_loss_func"
Loss = Callable[..., Any]


def _loss(
    shares: Callable[[Tensor, Tensor], Tensor], logits: list[Tensor], top_k: int, mask: Tensor
) -> Tensor:
    """Each layer's logits are [rows, positions, experts], and the mask is [rows, positions]."""
    experts, counted = logits[0].shape[2], mask.float().unsqueeze(2)
    numbers = torch.arange(experts, device=mask.device)
    picks, likely = [], []
    for layer in logits:
        probabilities = layer.softmax(2)
        chosen = probabilities.topk(top_k, 2).indices.unsqueeze(3) == numbers
        picks.append((chosen.float().sum(2) * counted).sum(1))
        likely.append((probabilities.float() * counted).sum(1))
    tokens = counted.sum(1) * len(logits)
    share = shares(sum(picks[1:], picks[0]), tokens)
    return (share * sum(likely[1:], likely[0])).sum() * (experts / tokens.sum())


@cache
def _is_usual(own: Loss) -> bool:
    """Whether a model's function is the usual one. Any other is traced as it is."""
    with _disable_current_modes(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
        logits = torch.arange(96.0, device="cpu").square().sin().reshape(2, 3, 4, 4)
        mask = torch.ones(3, 4, device="cpu").tril(1)
        for given, counted in ((None, torch.ones_like(mask)), (mask, mask)):
            ours = _loss(lambda picks, tokens: picks.sum(0) / tokens.sum(), [*logits], 2, counted)
            try:
                theirs = own(tuple(logits.flatten(1, 2)), 4, 2, given)
                if theirs.ndim or not torch.allclose(theirs, ours):
                    return False
            except Exception:  # It takes other arguments.
                return False
    return True


def _by_row(own: Loss, logits: list[Tensor], top_k: int, mask: Tensor) -> Tensor:
    """The model's own function on each row, in a mean that is weighted by the rows' tokens."""
    terms = [
        own(tuple(x[row] for x in logits), logits[0].shape[2], top_k, mask[row : row + 1]) * tokens
        for row, tokens in enumerate(mask.sum(1).tolist())
        if tokens
    ]
    return torch.stack(terms).sum() / mask.sum()


def _replacement(own: Loss, instead: Loss, rows: int) -> Loss:
    def has_rows(logits: Tensor, mask: Tensor | None) -> bool:
        if mask is None:
            return statically_known_true(logits.shape[0] % rows == 0)
        return mask.ndim == 2 and logits.shape[0] == mask.numel()

    def loss(
        gate_logits: Any, num_experts: Any = None, top_k: int = 2, attention_mask: Any = None
    ) -> Any:
        mask = attention_mask
        is_taken = (
            isinstance(gate_logits, tuple)
            and gate_logits
            and all(x.ndim == 2 and x.shape[1] == num_experts for x in gate_logits)
            and all(has_rows(x, mask) for x in gate_logits)
        )
        if not is_taken:
            return own(gate_logits, num_experts, top_k, attention_mask)
        if mask is None:
            first = gate_logits[0]
            mask = first.new_ones(rows, first.shape[0] // rows, dtype=torch.int64)
        return instead([x.reshape(*mask.shape, num_experts) for x in gate_logits], top_k, mask)

    return loss


@contextmanager
def balance_loss(module: nn.Module, inputs: Iterable[Tensor], by_row: bool) -> Iterator[None]:
    """For a call of the module with these inputs, which is traced unless it is `by_row`."""
    rows = next((x.shape[0] for x in inputs if x.ndim), 1)
    with ExitStack() as undo:
        for file in defining_files(module):
            own = vars(file).get(_NAME)
            if own and _is_usual(own):
                instead = partial(_by_row, own) if by_row else partial(_loss, PICK_SHARES)
                replacement = _replacement(own, instead, rows)
                undo.enter_context(patch.object(file, _NAME, replacement))
        yield
