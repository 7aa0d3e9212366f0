"""Keeps the last few steps of a training, so that they can be taken again: after a device is lost,
or to explain a loss that stopped being finite."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from opgraph.errors import DivergedError, Error, InputError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.graph import Graph
from opgraph.ops.micro_batches import ACCUMULATE, MICRO_BATCH
from opgraph.training.divergence import first_not_finite
from runtime.system.spool import Spool
from shardtune.models.memory_needs import bytes_of, fits_this_process

_STEPS_BETWEEN_COPIES = 64
_MOST_BYTES = 256 << 20
"""Of the copied weights and optimizer state."""
_BATCH_BYTES = 256 << 20
"""Of the batches that are kept in memory. Further ones go to a temporary file."""
_COPYING_SHARE = 0.02
"""Copies of the state are put off, so that they take at most this share of the time."""


class RecentSteps:
    """The batches from step `start` on, and a copy of the state before that step.

    State that is too large is never copied. The batches then go back to the last checkpoint, and
    only a failure in the first steps is traced.
    """

    def __init__(self, step: Graph, start: int = 0, from_model: bool = True) -> None:
        """`step` has the model's weights attached, and `from_model` says if those come first."""
        self._step, self._batches = step, Spool(_BATCH_BYTES)
        self._can_copy = bytes_of(step, step.updates.values()) <= _MOST_BYTES
        self._next_copy = 0.0
        self._restart(start, {} if from_model else None)

    def _restart(self, start: int, state: Arrays | None) -> None:
        self.start, self.state = start, state
        self._bytes, self._is_spoilt = 0, False
        self._batches.clear()

    def add(self, number: int, batch: Arrays, read_state: Callable[[], Arrays] = dict) -> None:
        """Call this before step `number`. It copies the batch, whose arrays may be filled again."""
        size = sum(array.nbytes for array in batch.values())
        is_full = number - self.start >= _STEPS_BETWEEN_COPIES or self._bytes + size > _BATCH_BYTES
        if not self._can_copy:
            self.state = None if is_full else self.state
        elif self.state is None or (is_full and time.monotonic() >= self._next_copy):
            self._copy_state(number, read_state)
        self._bytes += size
        for value in self._step.inputs:
            self._batches[number - self.start, value.name] = batch[value.name]

    def _copy_state(self, number: int, read_state: Callable[[], Arrays]) -> None:
        began = time.monotonic()
        state = read_state()
        is_finite = all(np.isfinite(array).all() for array in state.values())
        if is_finite or self._is_spoilt or self.state is None:
            self._restart(number, state)
        else:  # A step that is kept has spoilt the state, so keep it until the loss shows that.
            self._is_spoilt = True
        self._next_copy = began + (time.monotonic() - began) / _COPYING_SHARE

    def note_checkpoint(self, steps: int) -> None:
        if not self._can_copy:
            self._restart(steps, None)

    def batch(self, number: int) -> Arrays:
        return {v.name: self._batches[number - self.start, v.name] for v in self._step.inputs}

    def error(self, losses: Sequence[float], saved_steps: int = 0) -> Error:
        """Why the last loss is not finite. `saved_steps` are those that a checkpoint holds."""
        step = self._step
        kept = f"The checkpoint holds {saved_steps} steps." if saved_steps else "Nothing was saved."
        what = f"the loss is not finite: it is {losses[-1]} at step {len(losses)}"
        for name, array in self.batch(len(losses) - 1).items():
            if np.isnan(array).any():
                return InputError(f"{what}, where input '{name}' holds NaN.")
        number, first = len(losses), ""
        # Only devices can run micro-batches.
        is_whole = not any(node.op in (ACCUMULATE, MICRO_BATCH) for node in step.nodes)
        can_repeat = is_whole and fits_this_process(step)
        found = None
        if self.state is not None and can_repeat:
            found = first_not_finite(step, self.state, map(self.batch, range(self.start, number)))
        if found:
            number = self.start + found[0] + 1
            first = f" The first value that was not finite, at step {number}, is {found[1]}."
        if len(losses) == 1:
            return InputError(
                f"{what}, before any training.{first} Look for huge values in the inputs."
            )
        advice = "A lower --lr will not help." if number == 1 else "A lower --lr may help."
        return DivergedError(f"{what} after {losses[-2]:.6g}.{first} {kept} {advice}")
