"""Which part of a tensor each rank holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod

import torch
import torch.distributed as dist

from opgraph.ir.box import Box, chunk, coordinates, whole_box
from opgraph.ir.dims import concrete
from opgraph.ir.job import Job
from runtime.torch_backend.tensors import as_bytes, take
from shardtune.storage.checkpoints.format import Piece


@dataclass(frozen=True)
class Placement:
    """The part of one tensor that each rank holds."""

    boxes: tuple[Box | None, ...]
    """Of each rank of the world. None for one that is idle, or in another pipeline stage."""

    @classmethod
    def in_job(
        cls, job: Job, of_stages: Sequence[Box | None], ranks: int, sizes: Mapping[str, int]
    ) -> Placement:
        """From the tensor's symbolic box in each stage."""
        mesh = job.program.mesh
        places = [{**sizes, **coordinates(mesh, rank)} for rank in range(prod(mesh))]
        boxes = [box.at(place) if box else None for box in of_stages for place in places]
        return cls((*boxes, *[None] * (ranks - len(boxes))))

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...], ranks: int, on: tuple[int, ...] | None = None) -> Placement:
        """All of the tensor on every rank, or only on the ranks in `on`."""
        box = whole_box(shape)
        return Placement(tuple(box if on is None or rank in on else None for rank in range(ranks)))

    @classmethod
    def stacked(cls, counts: Sequence[int], row: Sequence[int]) -> Placement:
        """The ranks have so many rows of this shape, one after another."""
        factors = whole_box((sum(counts), *row)).factors
        runs = zip(accumulate(counts, initial=0), counts, strict=False)
        return cls(tuple(Box(factors, (at, *[0] * len(row)), (n, *row)) for at, n in runs))

    @classmethod
    def spread(cls, shape: Sequence[int], ranks: int) -> Placement:
        """Near-equal runs of rows, for a tensor that the plan does not use."""
        whole = whole_box(shape)
        if not shape:
            return cls((whole,) * ranks)
        runs = (chunk(shape[0], ranks, rank) for rank in range(ranks))
        return cls(
            tuple(Box(whole.factors, (at, *whole.starts[1:]), (n, *shape[1:])) for at, n in runs)
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return concrete(next(box for box in self.boxes if box).global_shape, {})

    @cached_property
    def pieces(self) -> list[Piece]:
        """Each distinct part once, with the first rank that holds it."""
        first: dict[Box, int] = {}
        for rank, box in enumerate(self.boxes):
            if box and (0 not in box.extents or (0 in self.shape and not first)):
                first.setdefault(box, rank)
        return [Piece(rank, box) for box, rank in first.items()]

    @cached_property
    def is_replicated(self) -> bool:
        """Whether every rank holds all of the tensor."""
        return all(box and box.shape == self.shape for box in self.boxes)

    @cached_property
    def _first_holders(self) -> frozenset[int]:
        return frozenset(piece.rank for piece in self.pieces)

    @cached_property
    def _hash(self) -> int:
        return hash(self.boxes)

    def __hash__(self) -> int:
        return self._hash

    def is_first_holder(self, rank: int) -> bool:
        return rank in self._first_holders

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """A rank that holds nothing has an empty tensor, of the same rank if that can be."""
        box = self.boxes[rank]
        return concrete(box.shape, {}) if box else (0, *self.shape[1:])

    def part_of(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        box = self.boxes[rank]
        return take(whole, box) if box else whole.new_empty(self.local_shape(rank))


def broadcast(tensor: torch.Tensor, source: int) -> None:
    """Fill a contiguous tensor on every rank from rank `source`."""
    if tensor.numel():
        dist.broadcast(as_bytes(tensor), source)
