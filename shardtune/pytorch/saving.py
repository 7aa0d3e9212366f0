"""Saves and loads a sharded module and its optimizer. Every rank makes each of these calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from opgraph.ir.region import Region
from runtime.torch_backend.tensors import numpy_dtype, to_numpy
from shardtune.common.files import PathLike
from shardtune.pytorch.initial import read_part, stored_name
from shardtune.pytorch.optimizer_state import Tensors, read_state, take_apart
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.shards import Shard
from shardtune.pytorch.tensors.parameters import local, placement_of
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints import fingerprints
from shardtune.storage.checkpoints.contents import Contents, check_base, check_names, state_name
from shardtune.storage.checkpoints.format import Manifest
from shardtune.storage.checkpoints.plain_data import decode, encode
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import reserved, write_pieces
from shardtune.storage.location import locate

Shards = Mapping[str, Shard]
_Parts = Mapping[str, tuple[torch.Tensor, Placement]]
"""By name, the values that this rank holds and every rank's box."""


@dataclass(frozen=True)
class Beginning:
    """What a module's tensors were when it was sharded."""

    base: Mapping[str, int]
    """The fingerprint of each frozen parameter that a checkpoint may leave out while it stays as it
    is. Only a model that is mostly frozen has any, since a checkpoint that stands alone is worth
    twice the size."""
    not_finite: Collection[str]
    """Tensors such as masks. In any other, such values mean that training has failed."""


def beginning_of(
    shards: Shards, tensors: Tensors, weights: StoredTensors | None, world: World
) -> Beginning:
    """`weights` is what `parallelize` read. If that is a checkpoint, it must be of this model."""
    parts = _parts(shards, tensors)
    sizes = {
        n: prod(each.placement.shape) for n, each in shards.items() if each.kind == "parameter"
    }
    frozen = [name for name in sizes if not tensors[name].requires_grad]
    if 2 * sum(sizes[name] for name in frozen) <= sum(sizes.values()):
        frozen = []
    if weights and weights.is_checkpoint:
        _check_model(weights, shards, parts, world, needed=())
        # The checkpoint may be the only copy of these, and a save may replace it.
        frozen = [name for name in frozen if not stored_name(weights, shards[name])]
    own = [name for name, (values, _) in parts.items() if not values.isfinite().all()]
    not_finite = {name for names in world.gather(own) for name in names}
    return Beginning(_fingerprints(frozen, parts, world), not_finite)


def save(
    where: PathLike,
    shards: Shards,
    tensors: Tensors,
    optimizer: Optimizer | None,
    extra: Any,
    world: World,
    beginning: Beginning,
    with_base: bool = False,
) -> None:
    parts = _parts({name: shard for name, shard in shards.items() if shard.saved}, tensors)
    frozen = [n for n in beginning.base if n in parts and not tensors[n].requires_grad]
    found = _fingerprints([] if with_base else frozen, parts, world)
    base = {name: value for name, value in found.items() if value == beginning.base[name]}
    parts = {name: part for name, part in parts.items() if name not in base}
    with world.together():
        folder, described = locate(where), None
        if optimizer:
            described = take_apart(optimizer, tensors)
            for name, keys in described.tensors.items():
                state = optimizer.state[tensors[name]]
                parts |= {state_name(name, k): _part(state[k], world) for k in keys}
        own_extra = encode(extra, "`extra`")
    contents = Contents(described, base, _extras(world.gather(own_extra)))
    with ExitStack() as stack:
        with world.together():
            draft = ""
            if world.rank == 0:
                writer = stack.enter_context(reserved(folder))
                draft = stack.enter_context(writer.saving())
        draft = world.gather(draft)[0]
        with world.together():
            own = {
                n: x for n, (x, placement) in parts.items() if placement.is_first_holder(world.rank)
            }
            types = {name: (numpy_dtype(x.dtype), tuple(x.shape)) for name, x in own.items()}
            checksums = write_pieces(
                folder, draft, world.rank, types, lambda n: _blocks(own[n]), beginning.not_finite
            )
        of_ranks = dict(enumerate(world.gather(checksums)))
        with world.together(), stack:  # no rank returns before the folder is free again
            if world.rank == 0:
                pieces = {name: placement.pieces for name, (_, placement) in parts.items()}
                writer.commit(Manifest(draft, pieces, of_ranks, contents))


def load(
    where: PathLike, shards: Shards, tensors: Tensors, optimizer: Optimizer | None, world: World
) -> Any:
    """Nothing changes unless every rank has read everything. Gives the `extra` that was saved."""
    parts = _parts(shards, tensors)
    with world.together():
        stored = StoredTensors.of_checkpoint(where)
    # A checkpoint of a model without dropout has no counter for it.
    needed = [name for name, x in shards.items() if x.in_state_dict or x.kind == "parameter"]
    _check_model(stored, shards, parts, world, needed)
    with world.together():
        found = {name: stored_name(stored, shard) for name, shard in shards.items()}
        new = {n: read_part(stored, key, shards[n], world.rank) for n, key in found.items() if key}
        state = read_state(stored, optimizer, shards, tensors, world.rank) if optimizer else {}
        extras = stored.contents.extra
        extra = decode(extras[world.rank if len(extras) == world.size else 0])
    with torch.no_grad():
        for name in list(new):
            parts[name][0].copy_(new.pop(name))
    if optimizer:
        optimizer.load_state_dict(state)
    return extra


def _check_model(
    stored: StoredTensors, shards: Shards, parts: _Parts, world: World, needed: Collection[str]
) -> None:
    """Refuse a checkpoint that has other tensors than the module, or another base."""
    first = {alias: name for name, shard in shards.items() for alias in shard.names}
    base = {first.get(name, name): value for name, value in stored.contents.base.items()}
    names = {first.get(name, name) for name in stored.shapes} | base.keys()
    with world.together():
        check_names(stored.path, names, needed, shards)
    check_base(stored.path, base, _fingerprints(base, parts, world))


def _part(tensor: torch.Tensor, world: World) -> tuple[torch.Tensor, Placement]:
    return local(tensor), placement_of(tensor, world)


def _parts(shards: Shards, tensors: Tensors) -> dict[str, tuple[torch.Tensor, Placement]]:
    return {name: (local(tensors[name]), shard.placement) for name, shard in shards.items()}


def _fingerprints(names: Iterable[str], parts: _Parts, world: World) -> dict[str, int]:
    own = dict.fromkeys(names, 0)
    for name in own:
        values, placement = parts[name]
        for rank, box in placement.pieces:
            if rank == world.rank:
                own[name] = fingerprints.of_part(to_numpy(values), Region.of(box))
    of_ranks = world.gather(own)
    return {name: fingerprints.combined(each[name] for each in of_ranks) for name in own}


def _blocks(values: torch.Tensor) -> Iterator[np.ndarray]:
    array = to_numpy(values)
    return (array[block.index] for block in Region.whole(array.shape).blocks())


def _extras(of_ranks: list[Any]) -> list[Any]:
    """Each rank's `extra`, or just one if they are equal. A rank that gave none gets rank 0's."""
    extras = [of_ranks[0] if each is None else each for each in of_ranks]
    return extras[:1] if all(each == extras[0] for each in extras) else extras
