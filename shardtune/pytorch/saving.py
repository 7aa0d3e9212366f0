"""Saves and loads a sharded module and its optimizer. Every rank makes each of these calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from opgraph.errors import DivergedError
from opgraph.frontends.torch.tensors import named_tensors
from opgraph.ir.region import Region
from runtime.torch_backend.tensors import numpy_dtype, to_numpy
from shardtune.common.files import PathLike
from shardtune.pytorch.initial import read_part, stored_name
from shardtune.pytorch.optimizer_state import Tensors, read_state, take_apart
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.shards import Shard, tensors_of
from shardtune.pytorch.tensors.parameters import like, local, placement_of
from shardtune.pytorch.tensors.sharded import ShardedView
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints import fingerprints
from shardtune.storage.checkpoints.contents import Contents, check_base, check_names, state_name
from shardtune.storage.checkpoints.format import Manifest, has_manifest, read_manifest
from shardtune.storage.checkpoints.plain_data import decode, encode
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import reserved, write_pieces
from shardtune.storage.location import Location, locate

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


def check_weights(module: nn.Module, weights: StoredTensors) -> None:
    """Refuse a checkpoint with tensors that the module lacks, before the module is changed."""
    if weights.is_checkpoint:
        names = {*weights.shapes, *weights.contents.base}
        check_names(weights.path, names, (), dict(named_tensors(module)))


def beginning_of(
    shards: Shards,
    tensors: Tensors,
    weights: StoredTensors | None,
    earlier: Beginning | None,
    world: World,
) -> Beginning:
    """`weights` is what `parallelize` read, and `earlier` is from a sharding before this one."""
    parts = _parts(shards, tensors, world)
    sizes = {name: x.numel() for name, x in tensors.items() if isinstance(x, nn.Parameter)}
    frozen = [name for name in sizes if not tensors[name].requires_grad]
    if 2 * sum(sizes[name] for name in frozen) <= sum(sizes.values()):
        frozen = []
    if weights and weights.is_checkpoint:
        _check_model(weights, shards, parts, world, needed=())
        frozen = [name for name in frozen if not stored_name(weights, shards[name])]
    base = _fingerprints(frozen, parts, world)
    if earlier and not weights:  # what was trained since then exists nowhere else
        return Beginning(dict(base.items() & earlier.base.items()), earlier.not_finite)
    own = [name for name, (values, _) in parts.items() if not values.isfinite().all()]
    return Beginning(base, {name for names in world.gather(own) for name in names})


def save(
    where: PathLike,
    module: nn.Module,
    shards: Shards,
    tensors: Tensors,
    optimizer: Optimizer | None,
    extra: Any,
    world: World,
    beginning: Beginning,
) -> None:
    with world.together() as extras:
        folder = locate(where)
        described = take_apart(optimizer, tensors) if optimizer else None
        states = {name: each.get_extra_state() for name, each in _with_extra_state(module).items()}
        extra_state = encode(states, "the extra state of the module")
        extras.own = encode(extra, "`extra`")
    parts = _parts([name for name in shards if shards[name].saved], tensors, world)
    if optimizer and described:
        for name, keys in described.tensors.items():
            state = optimizer.state[tensors[name]]
            parts |= {state_name(name, key): _part(state[key], world) for key in keys}
    with ExitStack() as stack:
        with world.together() as begun:
            if world.rank == 0:
                writer = stack.enter_context(reserved(folder))
                replaced = list(read_manifest(folder).tensors) if has_manifest(folder) else []
                begun.own = stack.enter_context(writer.saving()), replaced
        draft, replaced = begun.of_ranks[0]
        base = _left_out(beginning, parts, tensors, set(replaced), world)
        parts = {name: part for name, part in parts.items() if name not in base}
        with world.together() as written:
            written.own = _write_own(folder, draft, parts, beginning.not_finite, world.rank)
        with world.together(), stack:  # no rank returns before the folder is free again
            if world.rank == 0:
                pieces = {name: placement.pieces for name, (_, placement) in parts.items()}
                contents = Contents(described, base, _extras(extras.of_ranks), extra_state)
                writer.commit(Manifest(draft, pieces, dict(enumerate(written.of_ranks)), contents))


def check_finite(module: nn.Module, state: Mapping[str, Any], beginning: Beginning) -> None:
    """Refuse a gathered state dict of a training that has failed, before it replaces any file."""
    for name in tensors_of(module).keys() & state.keys() - set(beginning.not_finite):
        if not state[name].isfinite().all():
            raise DivergedError(f"'{name}' is no longer finite, so nothing was saved.")


def _left_out(
    beginning: Beginning, parts: _Parts, tensors: Tensors, replaced: Collection[str], world: World
) -> dict[str, int]:
    """The fingerprints of the frozen weights that are as they began.

    What the `replaced` checkpoint holds is never left out, since that may be its only copy. Nor is
    anything of a model in which nothing is trained.
    """
    if not any(tensor.requires_grad for tensor in tensors.values()):
        return {}
    frozen = [name for name in parts if name in beginning.base and not tensors[name].requires_grad]
    found = _fingerprints([name for name in frozen if name not in replaced], parts, world)
    return {name: value for name, value in found.items() if value == beginning.base[name]}


def _write_own(
    folder: Location, draft: str, parts: _Parts, unchecked: Collection[str], rank: int
) -> dict[str, int]:
    own = {name: x for name, (x, placement) in parts.items() if placement.is_first_holder(rank)}
    types = {name: (numpy_dtype(x.dtype), tuple(x.shape)) for name, x in own.items()}

    def blocks(name: str) -> Iterator[np.ndarray]:
        array = to_numpy(own[name])
        return (array[block.index] for block in Region.whole(array.shape).blocks())

    return write_pieces(folder, draft, rank, types, blocks, unchecked)


def load(
    where: PathLike,
    module: nn.Module,
    shards: Shards,
    tensors: Tensors,
    optimizer: Optimizer | None,
    world: World,
) -> Any:
    """Nothing changes unless every rank has read everything. Gives the `extra` that was saved."""
    parts, owners = _parts(shards, tensors, world), _with_extra_state(module)
    with world.together():
        stored = StoredTensors.of_checkpoint(where)
    needed = [
        name
        for name, shard in shards.items()
        if shard.in_state_dict and not stored.contents.leaves_out(name, tensors[name].requires_grad)
    ]
    _check_model(stored, shards, parts, world, needed)
    with world.together():
        found = {name: stored_name(stored, shard) for name, shard in shards.items()}
        new = {n: read_part(stored, key, shards[n], world.rank) for n, key in found.items() if key}
        state = read_state(stored, optimizer, shards, tensors, world.rank) if optimizer else {}
        extras, extra_state = stored.contents.extra, decode(stored.contents.extra_state)
        extra = decode(extras[world.rank if len(extras) == world.size else 0])
        check_names(stored.path, extra_state, (), owners)
    with torch.no_grad():
        for name in list(new):
            tensor = tensors[name]
            tensor.copy_(like(tensor, new.pop(name).to(tensor.device, tensor.dtype)))
    for name, value in extra_state.items():
        owners[name].set_extra_state(value)
    if optimizer:
        optimizer.load_state_dict(state)
    return extra


def _with_extra_state(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that put more than tensors into a state dict."""
    usual = nn.Module.get_extra_state
    return {name: x for name, x in module.named_modules() if type(x).get_extra_state is not usual}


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
    if isinstance(tensor, ShardedView):
        tensor = tensor.full_tensor()
    return local(tensor), placement_of(tensor, world)


def _parts(
    names: Iterable[str], tensors: Tensors, world: World
) -> dict[str, tuple[torch.Tensor, Placement]]:
    return {name: _part(tensors[name], world) for name in names}


def _fingerprints(names: Iterable[str], parts: _Parts, world: World) -> dict[str, int]:
    own = dict.fromkeys(names, 0)
    for name in own:
        values, placement = parts[name]
        for rank, box in placement.pieces:
            if rank == world.rank:
                own[name] = fingerprints.of_part(to_numpy(values), Region.of(box))
    of_ranks = world.gather(own)
    return {name: fingerprints.combined(each[name] for each in of_ranks) for name in own}


def _extras(of_ranks: list[Any]) -> list[Any]:
    """Each rank's `extra`, or just one if they are equal. A rank that gave none gets rank 0's."""
    extras = [of_ranks[0] if each is None else each for each in of_ranks]
    return extras[:1] if all(each == extras[0] for each in extras) else extras
