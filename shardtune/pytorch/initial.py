"""The values with which each rank's parts begin."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from opgraph.errors import ModelError, RunError
from opgraph.frontends.torch.skeleton import is_hugging_face
from opgraph.frontends.torch.tensors import Held, named_tensors
from opgraph.ir.dims import format_shape
from opgraph.names import some_of
from runtime.torch_backend.tensors import from_numpy
from shardtune.pytorch.placement import broadcast
from shardtune.pytorch.shards import Shard
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints.reader import StoredTensors

logger = logging.getLogger(__name__)


def stored_name(
    stored: StoredTensors, shard: Shard, renamed: Mapping[str, str] | None = None
) -> str | None:
    """The name under which a file has a tensor. A tied weight is stored under just one of its
    names. `renamed` gives the file's name for some of the module's."""
    for name in (*shard.names, *(renamed[n] for n in shard.names if renamed and n in renamed)):
        if name in stored.shapes:
            if stored.shapes[name] != shard.placement.shape:
                found, wanted = map(format_shape, (stored.shapes[name], shard.placement.shape))
                raise RunError(f"'{name}' in '{stored.path}' has shape {found}, not {wanted}.")
            return name
    return None


def _renamed(module: Any, stored: StoredTensors) -> dict[str, str]:
    """Hugging Face files keep old names, and may have or lack the base model's prefix."""
    if not is_hugging_face(module):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [x for x in get_model_conversion_mapping(module) if isinstance(x, WeightRenaming)]
    known = module.base_model_prefix, module.state_dict()
    return {rename_source_key(name, rules, [], *known)[0]: name for name in stored.shapes}


def read_part(stored: StoredTensors, name: str, shard: Shard, rank: int) -> torch.Tensor:
    box = shard.placement.boxes[rank]
    array = stored.read(name, box) if box else np.empty(shard.placement.local_shape(rank))
    return from_numpy(array)


def initial_parts(
    module: nn.Module,
    held: Mapping[str, Held],
    shards: Mapping[str, Shard],
    stored: StoredTensors | None,
    world: World,
    device: torch.device,
) -> dict[str, torch.Tensor]:
    """This rank's part of each of the module's tensors: from the file if it has the tensor, and
    otherwise from rank 0's module, so that it does not matter how other ranks initialised theirs.
    """
    parts, wholes = {}, {}
    with world.together():
        renamed = _renamed(module, stored) if stored else {}
        for name, shard in shards.items():
            if stored and (found := stored_name(stored, shard, renamed)):
                parts[name] = read_part(stored, found, shard, world.rank).to(device, shard.dtype)
        rest = [name for name in shards if name not in parts]
        if stored and not parts:
            raise RunError(f"'{stored.path}' holds none of the module's tensors.")
        if world.rank == 0:
            wholes = _own_values(module, held, rest, stored)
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
    module: nn.Module, held: Mapping[str, Held], names: Sequence[str], stored: StoredTensors | None
) -> dict[str, torch.Tensor]:
    saved = [name for name in names if held[name].saved]
    if absent := [name for name in saved if not held[name].has_values]:
        advice = f"'{stored.path}' lacks them" if stored else "no `weights=` names a checkpoint"
        raise ModelError(f"{some_of(absent)} are on the meta device, and {advice}.")
    if absent := [name for name in names if not held[name].has_values]:
        raise ModelError(
            f"the buffers {some_of(absent)} are on the meta device, and no checkpoint holds them. "
            "Create them on the CPU, with device='cpu'."
        )
    if stored and saved:
        logger.warning(f"'{stored.path}' lacks {some_of(saved)}, which keep the module's values.")
    tensors = dict(named_tensors(module))
    return {
        name: from_numpy(held[name].load()) if tensors[name].is_meta else tensors[name].detach()
        for name in names
    }
