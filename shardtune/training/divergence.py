"""Explains a loss that stopped being finite during training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opgraph.errors import DivergedError, Error, InputError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.graph import Graph
from opgraph.ops.micro_batches import ACCUMULATE, MICRO_BATCH
from opgraph.training.divergence import first_not_finite
from shardtune.models.memory_needs import bytes_of, fits_this_process

_STEPS_BETWEEN_COPIES = 64
_MOST_BYTES = 256 << 20
"""Of the copied weights and optimizer state, and also of the batches that are kept."""


class RecentSteps:
    """Keeps what is needed to take the last few steps again: the state before them, and their
    batches. The step that fails has overwritten the devices' own weights.

    State that is too large is never copied, so then only a failure in the first steps is traced.
    """

    def __init__(self, step: Graph, read_state: Callable[[], Arrays], from_model: bool) -> None:
        """`step` has the model's weights attached, and `from_model` says if those come first."""
        self._step, self._read_state = step, read_state
        self._can_copy = bytes_of(step, step.updates.values()) <= _MOST_BYTES
        self._state: Arrays | None = {} if from_model else None
        self._batches: list[Arrays] = []

    def add(self, batch: Arrays) -> None:
        """Call this before the step on `batch`."""
        size = sum(array.nbytes for array in batch.values()) * len(self._batches)
        if self._state is None or len(self._batches) >= _STEPS_BETWEEN_COPIES or size > _MOST_BYTES:
            state = self._read_state() if self._can_copy else None
            # State that is not finite was spoilt by a step that is kept, so keep those longer.
            spoilt = state and not all(np.isfinite(array).all() for array in state.values())
            if not spoilt or len(self._batches) > _STEPS_BETWEEN_COPIES:
                self._state, self._batches = state, []
        # A copy, since a generator of batches may fill the same arrays again.
        self._batches.append({name: array.copy() for name, array in batch.items()})

    def error(self, losses: Sequence[float], saved_steps: int = 0) -> Error:
        """Why the last loss is not finite. `saved_steps` are those that a checkpoint holds."""
        step = self._step
        kept = f"The checkpoint holds {saved_steps} steps." if saved_steps else "Nothing was saved."
        what = f"the loss is not finite: it is {losses[-1]} at step {len(losses)}"
        for name, array in self._batches[-1].items():
            if np.isnan(array).any():
                return InputError(f"{what}, where input '{name}' holds NaN.")
        number, first = len(losses), ""
        # Only devices can run micro-batches.
        is_whole = not any(node.op in (ACCUMULATE, MICRO_BATCH) for node in step.nodes)
        can_repeat = is_whole and fits_this_process(step)
        found = None
        if self._state is not None and can_repeat:
            found = first_not_finite(step, self._state, self._batches)
        if found:
            number -= len(self._batches) - 1 - found[0]
            first = f" The first value that was not finite, at step {number}, is {found[1]}."
        if len(losses) == 1:
            return InputError(
                f"{what}, before any training.{first} Look for huge values in the inputs."
            )
        advice = "A lower --lr will not help." if number == 1 else "A lower --lr may help."
        return DivergedError(f"{what} after {losses[-2]:.6g}.{first} {kept} {advice}")
