"""Keeps Accelerate from wrapping a parallelized module, and finds its padding of a last batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

PRIVATE = ("_is_accelerate_prepared",)
ATTRIBUTES = dict.fromkeys(PRIVATE, True)
"""With these, `accelerator.prepare` returns a module as it is."""


@dataclass(frozen=True)
class LastBatch:
    """Accelerate fills an epoch's last batch with rows from its start, so that every rank has
    `rows` of them. One process would not see those twice."""

    rows: int
    new: int
    """The rows of all ranks together that are no repeats."""
    kept: int
    """Those on this rank. They come before the repeats."""

    def rounds(self) -> list[tuple[slice, float]]:
        """Runs of rows that are all new or all repeats on every rank. Each comes with this rank's
        share of the new rows that it holds."""
        ends = sorted({0, self.new % self.rows, min(self.new, self.rows)})
        return [
            (slice(start, end), (end - start) * (end <= self.kept) / self.new)
            for start, end in pairwise(ends)
        ]


def last_batch(accelerator: Any, rows: int) -> LastBatch | None:
    """If the batch that was drawn last may have been filled up. All ranks get the same answer."""
    state = accelerator.gradient_state
    if not (state.end_of_dataloader and state.remainder > 0 and accelerator.num_processes > 1):
        return None
    kept = min(rows, max(0, state.remainder - accelerator.process_index * rows))
    return LastBatch(rows, state.remainder, kept)


def note_draws(loader: Any, latest: dict[int, list[int]]) -> None:
    """From now on `latest` has the indices of the loader's latest batch, by its dataset's `id`."""
    sampler, key = getattr(loader, "batch_sampler", None), id(loader.dataset)
    kind: Any = type(sampler)

    def draws(self: Any) -> Iterator[list[int]]:
        for indices in kind.__iter__(self):
            latest[key] = list(indices)
            yield indices

    if kind.__name__ == "BatchSamplerShard":
        sampler.__class__ = type(kind.__name__, (kind,), {"__iter__": draws})
