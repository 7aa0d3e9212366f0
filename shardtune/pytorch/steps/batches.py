"""Joins the tensors that the ranks pass into one batch, without moving them yet.

An input *has rows* if its first size is that of the first input on every rank. Such inputs are
stacked in the order of the ranks, and padded at the end to the longest. Any other input is shared,
and must be the same on all ranks. An input that was shared before, such as a weight for each of 8
classes, stays so in a batch that happens to have 8 rows.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from opgraph.errors import InputError
from opgraph.ops.losses import IGNORED
from runtime.torch_backend.checks import Checked
from runtime.torch_backend.forms.site import IndexCheck
from runtime.torch_backend.tensors import to_numpy
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.tensors.moving import Move, move
from shardtune.pytorch.world import World

Shapes = Mapping[str, tuple[int, ...]]
_SAME_BATCH = (
    "`train_step` takes the same whole batch on every rank, so use no DistributedSampler with it. "
    "To give each rank its own rows, call model(**batch) and then loss.backward()."
)
_NO_ROWS = (
    "but it has no row for each of the batch's, so the ranks' values cannot be joined. Give it the "
    "batch as its first dimension, or the same value on every rank, such as a count over all ranks."
)
_UNREAD = -1
"""Stands for the checksum of a tensor on a GPU, which the host could get only by waiting."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MIXERS = 0x1F3D5B79A6C8E4B1, 0x5851F42D4C957F2D


class Offer(NamedTuple):
    """What a rank tells the others about one of its inputs."""

    shape: tuple[int, ...]
    dtype: str
    checksum: int | None = None
    """Of the values that it reads of a whole batch."""


@dataclass(frozen=True)
class Batch:
    parts: Mapping[str, torch.Tensor]
    """What this rank holds of each input."""
    placements: Mapping[str, Placement]
    rank_shapes: Sequence[Shapes] = ()
    """The shapes that each rank passed. Empty if all ranks work on the whole batch."""
    padded: frozenset[str] = field(default_factory=frozenset)
    shared: frozenset[str] = field(default_factory=frozenset)
    """The inputs without rows."""
    unread: Mapping[str, str] = field(default_factory=dict)
    """The inputs whose copies only the GPUs can compare, each with the error if they differ."""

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

    def compared_on_gpus(self, rank: int) -> Checked:
        """Checks that this rank's part of each unread input equals that of its first holder."""
        checks, ranges = [], []
        for name, message in self.unread.items():
            own, boxes = _digest(self.parts[name]), self.placements[name].boxes
            of_ranks = own.new_empty(len(boxes))
            dist.all_gather_single(of_ranks, own)
            ranges.append((own != of_ranks[boxes.index(boxes[rank])]).long().expand(2))
            checks.append(IndexCheck(None, 0, 1, message.replace("{", "{{").replace("}", "}}")))
        return Checked(checks, ranges)


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum that stays on the tensor's device."""
    words = tensor.detach().contiguous().view(-1).view(_WORDS.get(tensor.itemsize, torch.int64))
    mixed = torch.arange(len(words), device=words.device).mul_(_MIXERS[0]).add_(words)
    mixed = mixed.bitwise_xor_(mixed >> 29).mul_(_MIXERS[1])
    return mixed.bitwise_xor_(mixed >> 32).sum(0, keepdim=True)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(to_numpy(tensor).tobytes()) if tensor.device.type == "cpu" else _UNREAD


def offers_of_own_rows(tensors: Mapping[str, torch.Tensor]) -> dict[str, Offer]:
    return {name: Offer(tuple(x.shape), str(x.dtype)) for name, x in tensors.items()}


def from_own_rows(
    tensors: Mapping[str, torch.Tensor],
    offers: Sequence[Mapping[str, Offer]],
    shared_before: Collection[str],
    pad_token: int,
    world: World,
) -> Batch:
    """The batch that the ranks' rows make together. Its inputs are in the order of rank 0's."""
    _check_kinds(offers)
    rank_shapes = [{name: each[name].shape for name in offers[0]} for each in offers]
    shared, unread = _shared(tensors, rank_shapes, shared_before, world)
    parts, placements, padded = {}, {}, set()
    for name in offers[0]:
        shapes, part = [each[name] for each in rank_shapes], tensors[name]
        if name in shared:
            parts[name], placements[name] = part, Placement.whole(shapes[0], world.size)
            continue
        longest = tuple(map(max, zip(*(shape[1:] for shape in shapes), strict=True)))
        if any(shape[1:] != longest for shape in shapes):
            padded.add(name)
        parts[name] = padded_to(name, part, (len(part), *longest), pad_token)
        placements[name] = Placement.stacked([shape[0] for shape in shapes], longest)
    return Batch(parts, placements, rank_shapes, frozenset(padded), shared, unread)


def _shared(
    tensors: Mapping[str, torch.Tensor],
    rank_shapes: Sequence[Shapes],
    before: Collection[str],
    world: World,
) -> tuple[frozenset[str], dict[str, str]]:
    """The inputs that are the same on all ranks and are not to be stacked, and `Batch.unread`."""
    first = next((name for name, shape in rank_shapes[0].items() if shape), None)
    with_rows = [
        name
        for name, shape in rank_shapes[0].items()
        if first and shape and all(each[name][0] == each[first][0] for each in rank_shapes)
    ]
    names = [n for n in rank_shapes[0] if n not in with_rows or (n in before and n != first)]
    if not names or world.size == 1:
        return frozenset(names), {}
    # Where the values decide whether an input is stacked, the host has to wait for them.
    own = {n: tensors[n].cpu() if n in with_rows else tensors[n] for n in names}
    of_ranks = world.gather({n: (x.shape, checksum(x)) for n, x in own.items()})
    unread = {n for n in names if any(each[n][1] == _UNREAD for each in of_ranks)}
    for each in of_ranks:
        each.update({name: (each[name][0], _UNREAD) for name in unread})
    differing = {
        n: rank for n in names for rank, x in enumerate(of_ranks) if x[n] != of_ranks[0][n]
    }
    for name, rank in differing.items():
        if name not in with_rows:
            raise InputError(f"input '{name}' differs between ranks 0 and {rank}, {_NO_ROWS}")
    messages = {n: f"input '{n}' differs between the ranks, {_NO_ROWS}" for n in sorted(unread)}
    return frozenset(name for name in names if name not in differing), messages


def padded_to(name: str, x: torch.Tensor, shape: Sequence[int], pad_token: int) -> torch.Tensor:
    """Labels are padded with the value that losses ignore, token ids with the model's own token,
    and all else with zeros. The check then shows whether that is harmless for the model."""
    if tuple(shape) == x.shape:
        return x
    value, words = 0, name.lower()
    if not x.is_floating_point() and x.dtype.is_signed and "mask" not in words:
        if "label" in words or "target" in words:
            value = IGNORED
        elif words.endswith("input_ids"):
            value = pad_token
    widths = [
        n for new, old in zip(shape[::-1], x.shape[::-1], strict=True) for n in (0, new - old)
    ]
    return torch.nn.functional.pad(x, widths, value=value)


def _check_kinds(offers: Sequence[Mapping[str, Offer]]) -> None:
    def kinds(rank: int) -> str:
        described = (f"'{n}' ({len(x.shape)}-D {x.dtype})" for n, x in sorted(offers[rank].items()))
        return ", ".join(described)

    for rank in range(1, len(offers)):
        if kinds(rank) != kinds(0):
            raise InputError(f"rank 0 passes {kinds(0)}, but rank {rank} passes {kinds(rank)}.")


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
    unread = {}
    for name, placement in placements.items():
        if len(offers) > 1 and any(each[name].checksum == _UNREAD for each in offers):
            unread[name] = f"input '{name}' differs between the ranks. {_SAME_BATCH}"
            continue
        readers: dict[object, int] = {}
        for other, box in enumerate(placement.boxes):
            earlier = readers.setdefault(box, other)
            if offers[earlier][name] != offers[other][name]:
                raise InputError(
                    f"input '{name}' differs between ranks {earlier} and {other}. {_SAME_BATCH}"
                )
    parts = {name: placements[name].part_of(x, rank) for name, x in batch.parts.items()}
    return replace(batch, parts=parts, placements=placements, unread=unread)
