"""The values with which each rank's parts begin."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from opgraph.errors import ModelError, RunError
from opgraph.frontends.torch.tensors import OwnedTensor, named_tensors
from opgraph.ir.dims import format_shape
from opgraph.ir.region import Region
from opgraph.ir.sources import read_into
from opgraph.names import some_of
from runtime.torch_backend.tensors import from_numpy
from shardtune.models.fresh_tensors import fresh_tensors
from shardtune.models.stored_weights import adapter_tensors, match_weights
from shardtune.pytorch.placement import broadcast
from shardtune.pytorch.shards import Shard
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints.reader import StoredTensors

if TYPE_CHECKING:
    from shardtune.storage.checkpoints.hugging_face_names import Converted


def stored_name(stored: StoredTensors, shard: Shard) -> str | None:
    """The name under which a checkpoint has a tensor. A tied weight has just one of its names."""
    for name in shard.names:
        if name in stored.shapes:
            if stored.shapes[name] != shard.placement.shape:
                found, wanted = map(format_shape, (stored.shapes[name], shard.placement.shape))
                raise RunError(f"'{name}' in '{stored.path}' has shape {found}, not {wanted}.")
            return name
    return None


def read_part(
    stored: StoredTensors, found: str | Converted, shard: Shard, rank: int
) -> torch.Tensor:
    """This rank's part of a stored tensor, or of one that is made from stored tensors."""
    box = shard.placement.boxes[rank]
    if not box:
        return from_numpy(np.empty(shard.placement.local_shape(rank)))
    if isinstance(found, str):
        return from_numpy(stored.read(found, box))
    region = Region.of(box)
    part = np.empty(region.shape, found.dtype)
    return from_numpy(read_into(part, found.source, found.shape, region))


def initial_parts(
    module: nn.Module,
    owned: Mapping[str, OwnedTensor],
    shards: Mapping[str, Shard],
    stored: StoredTensors | None,
    world: World,
    device: torch.device,
) -> dict[str, torch.Tensor]:
    """This rank's part of each of the module's tensors.

    Each rank reads its own parts of what `stored` has. All else comes from rank 0's module, so it
    does not matter how other ranks initialised theirs. Rank 0 also draws the values of adapters
    and of a new head that are on the meta device.
    """
    parts, wholes = {}, {}
    with world.together():
        if stored:
            matched = match_weights(module, owned, stored)
            new = matched.new
            for name in filter(matched.found.__contains__, shards):
                part = read_part(stored, matched.found[name], shards[name], world.rank)
                parts[name] = part.to(device, shards[name].dtype)
        else:
            new = list(adapter_tensors(module, owned))
        rest = [name for name in shards if name not in parts]
        if world.rank == 0:
            wholes = _own_values(module, owned, rest, new, stored)
    for name in rest:
        shard = shards[name]
        if world.size == 1:  # a copy would only double the memory
            parts[name] = wholes[name].to(device, shard.dtype).contiguous()
            continue
        whole = torch.empty(shard.placement.shape, dtype=shard.dtype, device=device)
        if world.rank == 0:
            whole.copy_(wholes[name])
        broadcast(whole, 0)
        part = shard.placement.part_of(whole, world.rank)
        parts[name] = part.clone(memory_format=torch.contiguous_format)
    return parts


def _own_values(
    module: nn.Module,
    owned: Mapping[str, OwnedTensor],
    names: Sequence[str],
    new: Collection[str],
    stored: StoredTensors | None,
) -> dict[str, torch.Tensor]:
    on_meta = [name for name in names if not owned[name].has_values]
    absent = [name for name in on_meta if name not in new and owned[name].saved]
    if absent and stored:
        raise ModelError(
            f"{some_of(absent)} are on the meta device, and '{stored.path}' leaves them out, since "
            "training did not change them. Give the base model as `weights=`, and then `load` this."
        )
    if absent:
        raise ModelError(
            f"{some_of(absent)} are on the meta device, and no `weights=` names a checkpoint."
        )
    buffers = [name for name in on_meta if name not in new]
    if buffers:
        raise ModelError(
            f"the buffers {some_of(buffers)} are on the meta device, and no checkpoint holds them. "
            "Create them on the CPU, with device='cpu'."
        )
    with torch.random.fork_rng(devices=[]):  # Rank 0's generator stays in step with the others'.
        values = fresh_tensors(module, on_meta)
    tensors = dict(named_tensors(module))
    for name in names:
        if name not in values:
            is_meta = tensors[name].is_meta  # A rotary table, for example, has been computed again.
            values[name] = from_numpy(owned[name].load()) if is_meta else tensors[name].detach()
    return values
