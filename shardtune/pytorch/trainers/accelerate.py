"""Keeps Accelerate from wrapping a parallelized module, and undoes its padding of a last batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from opgraph.ops.losses import IGNORED
from opgraph.training.step import LABELS

PRIVATE = ("_is_accelerate_prepared",)
ATTRIBUTES = dict.fromkeys(PRIVATE, True)
"""With these, `accelerator.prepare` returns a module as it is."""


def without_repeated_rows(accelerator: Any, batch: Any, rows: int) -> Any:
    """Accelerate fills an epoch's last batch with rows from its start, so that every rank has
    `rows` of them. One process would not see those twice, so their labels are ignored."""
    state, labels = accelerator.gradient_state, isinstance(batch, Mapping) and batch.get(LABELS)
    if not (state.end_of_dataloader and state.remainder > 0 and torch.is_tensor(labels)):
        return batch
    assert isinstance(labels, torch.Tensor)
    if labels.is_floating_point() or labels.shape[:1] != (rows,):
        return batch
    labels = labels.clone()
    labels[max(0, state.remainder - accelerator.process_index * rows) :] = IGNORED
    return {**batch, LABELS: labels}
