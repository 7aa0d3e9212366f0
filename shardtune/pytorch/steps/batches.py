"""Joins the tensors that the ranks pass into one batch, without moving them yet.

An input *has rows* if its first size is that of the first input on every rank. Such inputs are
stacked in the order of the ranks, and padded at the end to the longest. Any other input is shared,
and must be the same on all ranks.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from opgraph.errors import InputError
from opgraph.ops.losses import IGNORED
from runtime.torch_backend.tensors import to_numpy
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.tensors.moving import Move, move

Shapes = Mapping[str, tuple[int, ...]]
_SAME_BATCH = (
    "`train_step` takes the same whole batch on every rank, so use no DistributedSampler with it. "
    "To give each rank its own rows, call model(**batch) and then loss.backward()."
)


class Offer(NamedTuple):
    """What a rank tells the others about one of its inputs."""

    shape: tuple[int, ...]
    dtype: str
    checksum: int | None
    """Of the values that other ranks must have too, if there are any."""


@dataclass(frozen=True)
class Batch:
    parts: Mapping[str, torch.Tensor]
    """What this rank holds of each input."""
    placements: Mapping[str, Placement]
    rank_shapes: Sequence[Shapes] = ()
    """The shapes that each rank passed. Empty if all ranks work on the whole batch."""
    padded: frozenset[str] = field(default_factory=frozenset)

    @property
    def shapes(self) -> Shapes:
        return {name: placement.shape for name, placement in self.placements.items()}

    @classmethod
    def replicated(cls, tensors: Mapping[str, torch.Tensor], ranks: int) -> Batch:
        return cls(tensors, {n: Placement.whole(tuple(x.shape), ranks) for n, x in tensors.items()})

    def whole(self, rank: int) -> dict[str, torch.Tensor]:
        """All of every input, on every rank."""
        moves = {
            name: Move(
                self.parts[name].detach(), have, Placement.whole(have.shape, len(have.boxes))
            )
            for name, have in self.placements.items()
        }
        return move(moves, rank)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(to_numpy(tensor).tobytes())


def _rows(shapes: Shapes) -> int | None:
    return next((shape[0] for shape in shapes.values() if shape), None)


def offers_of_own_rows(tensors: Mapping[str, torch.Tensor]) -> dict[str, Offer]:
    rows = _rows({name: tuple(x.shape) for name, x in tensors.items()})
    return {
        name: Offer(tuple(x.shape), str(x.dtype), None if x.shape[:1] == (rows,) else checksum(x))
        for name, x in tensors.items()
    }


def from_own_rows(
    tensors: Mapping[str, torch.Tensor], offers: Sequence[Mapping[str, Offer]], rank: int
) -> Batch:
    """The batch that the ranks' rows make together. Its inputs are in the order of rank 0's."""
    _check_kinds(offers)
    parts, placements, padded = {}, {}, set()
    for name, first in offers[0].items():
        of_ranks, part = [each[name] for each in offers], tensors[name]
        if any(offer.checksum is not None for offer in of_ranks):
            _check_shared(name, of_ranks)
            parts[name], placements[name] = part, Placement.whole(first.shape, len(offers))
            continue
        longest = tuple(map(max, zip(*(offer.shape[1:] for offer in of_ranks), strict=True)))
        if any(offer.shape[1:] != longest for offer in of_ranks):
            padded.add(name)
        shapes = [(offer.shape[0], *longest) for offer in of_ranks]
        parts[name] = padded_to(name, part, shapes[rank])
        total = sum(shape[0] for shape in shapes), *longest
        placements[name] = Placement.stacked(total, 0, shapes)
    rank_shapes = [{name: offer.shape for name, offer in each.items()} for each in offers]
    return Batch(parts, placements, rank_shapes, frozenset(padded))


def padded_to(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Labels are padded with the value that losses ignore, positions go on counting, and all else
    is padded with zeros. The check then shows whether that is harmless for the model."""
    if tuple(shape) == tensor.shape:
        return tensor
    is_signed_integer = not tensor.is_floating_point() and tensor.dtype.is_signed
    is_label = is_signed_integer and any(word in name.lower() for word in ("label", "target"))
    widths = [
        n for new, old in zip(shape[::-1], tensor.shape[::-1], strict=True) for n in (0, new - old)
    ]
    padded = torch.nn.functional.pad(tensor, widths, value=IGNORED if is_label else 0)
    if name.endswith("position_ids") and tensor.ndim == 2 and tensor.numel():
        following = torch.arange(1, shape[1] - tensor.shape[1] + 1, device=tensor.device)
        padded[:, tensor.shape[1] :] = tensor[:, -1:] + following
    return padded


def _check_kinds(offers: Sequence[Mapping[str, Offer]]) -> None:
    def kinds(rank: int) -> str:
        described = (f"'{n}' ({len(x.shape)}-D {x.dtype})" for n, x in sorted(offers[rank].items()))
        return ", ".join(described)

    for rank in range(1, len(offers)):
        if kinds(rank) != kinds(0):
            raise InputError(f"rank 0 passes {kinds(0)}, but rank {rank} passes {kinds(rank)}.")


def _check_shared(name: str, offers: Sequence[Offer]) -> None:
    for rank, offer in enumerate(offers):
        if offer != offers[0]:
            raise InputError(
                f"input '{name}' differs between ranks 0 and {rank}, but it has no row for each of "
                "the batch's, so the ranks' values cannot be joined. Give it the batch as its "
                "first dimension, or the same value on every rank, such as a count over all ranks."
            )


def offers_of_whole_batch(
    tensors: Mapping[str, torch.Tensor], read: Mapping[str, Placement], rank: int
) -> dict[str, Offer]:
    """`read` has the inputs of which each rank was told to fetch only a part."""
    return {
        name: Offer(
            tuple(x.shape),
            str(x.dtype),
            checksum(read[name].part_of(x, rank) if name in read else x),
        )
        for name, x in tensors.items()
    }


def from_whole_batch(
    tensors: Mapping[str, torch.Tensor],
    offers: Sequence[Mapping[str, Offer]],
    read: Mapping[str, Placement],
    rank: int,
) -> Batch:
    """The batch that every rank was given. It refuses copies that differ where they count."""
    _check_kinds(offers)
    batch = Batch.replicated({name: tensors[name] for name in offers[0]}, len(offers))
    for name, first in offers[0].items():
        if any(each[name].shape != first.shape for each in offers):
            shapes = " and ".join(dict.fromkeys(str(list(each[name].shape)) for each in offers))
            raise InputError(f"input '{name}' has the shapes {shapes} on the ranks. {_SAME_BATCH}")
    placements = {**batch.placements, **read}
    for name, placement in placements.items():
        readers: dict[object, int] = {}
        for other, box in enumerate(placement.boxes):
            earlier = readers.setdefault(box, other)
            if offers[earlier][name] != offers[other][name]:
                raise InputError(
                    f"input '{name}' differs between ranks {earlier} and {other}. {_SAME_BATCH}"
                )
    parts = {name: placements[name].part_of(x, rank) for name, x in batch.parts.items()}
    return replace(batch, parts=parts, placements=placements)
