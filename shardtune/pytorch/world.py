"""The ranks of `torch.distributed`, and how they agree to go on or to stop.

A rank that raised an error by itself would leave the others waiting in their next collective. So
whatever can fail on one rank alone runs inside `World.together`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from opgraph.errors import Error, RunError
from runtime.torch_backend.groups import process_group

T = TypeVar("T")


class Report:
    """A few numbers that each rank tells the others, in the message that says how it fared."""

    def __init__(self, length: int) -> None:
        self.own: Sequence[float] = [0.0] * length
        self.of_ranks: list[list[float]] = []
        """Filled in once the block has ended."""


class World:
    """All ranks, or this process alone if `torch.distributed` has not been initialised."""

    def __init__(self) -> None:
        self.joined = dist.is_initialized()
        self.rank = dist.get_rank() if self.joined else 0
        self.size = dist.get_world_size() if self.joined else 1
        # Messages about control go by Gloo, so that they do not wait for a GPU's queue.
        self._control = process_group(range(self.size), "gloo") if self.size > 1 else None

    def default_device(self) -> torch.device:
        if self.joined and "nccl" in dist.get_backend_config() and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @contextmanager
    def together(self, numbers: int = 0) -> Iterator[Report]:
        """If the block raises on any rank, it raises on all. It must hold no collective."""
        report, failure = Report(numbers), None
        try:
            yield report
        except Exception as error:
            failure = error
        rows = self._all_gather([failure is not None, *report.own])
        report.of_ranks = [row[1:] for row in rows]
        if not any(row[0] for row in rows):
            return
        failures = self.gather(None if failure is None else _described(failure))
        if failure is not None:
            raise failure
        rank, (kind, message) = next((r, each) for r, each in enumerate(failures) if each)
        raise kind(f"on rank {rank}: {message}")

    def gather(self, item: T) -> list[T]:
        """Every rank's small Python object."""
        items: list[Any] = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, self._control)
        return items

    def _all_gather(self, numbers: list[float]) -> list[list[float]]:
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.size == 1:
            return [own.tolist()]
        rows = own.new_empty(self.size, len(numbers))
        dist.all_to_all_single(rows, own.repeat(self.size, 1), group=self._control)
        return rows.tolist()


def _described(error: Exception) -> tuple[type[Error], str]:
    if isinstance(error, Error):
        return type(error), str(error)
    return RunError, f"{type(error).__name__}: {error}"
