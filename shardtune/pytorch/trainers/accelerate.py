"""Keeps Accelerate from wrapping a parallelized module, and finds its padding of a last batch."""

from __future__ import annotations

from typing import Any

PRIVATE = ("_is_accelerate_prepared",)
ATTRIBUTES = dict.fromkeys(PRIVATE, True)
"""With these, `accelerator.prepare` returns a module as it is."""


def new_rows(accelerator: Any, rows: int) -> int:
    """Accelerate fills an epoch's last batch with rows from its start, so that every rank has
    `rows` of them. One process would not see those twice. This is how many come before them."""
    state = accelerator.gradient_state
    if not (state.end_of_dataloader and state.remainder > 0):
        return rows
    return min(rows, max(0, state.remainder - accelerator.process_index * rows))
