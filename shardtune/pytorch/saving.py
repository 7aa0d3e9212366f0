"""Saves and loads each rank's parts, and its optimizer's state, in a checkpoint folder.

A tensor of the optimizer's state is named `optimizer/PARAMETER/KEY`, and is cut like its parameter.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from opgraph.errors import OptionError, RunError
from opgraph.names import some_of
from opgraph.serialize import Json
from runtime.torch_backend.tensors import to_numpy
from shardtune.pytorch.initial import read_part, stored_name
from shardtune.pytorch.shards import Shard
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints import format
from shardtune.storage.checkpoints.reader import StoredTensors

Tensors = Mapping[str, torch.Tensor]


def _state_name(parameter: str, key: str) -> str:
    return f"optimizer/{parameter}/{key}"


def _group_names(optimizer: Optimizer, parts: Tensors) -> list[list[str]]:
    names = {id(part): name for name, part in parts.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise OptionError("the optimizer has parameters that are not from `sharded.parameters()`.")
    return [[names[id(parameter)] for parameter in group] for group in groups]


def _plain(what: str, data: Any) -> Any:
    def number(item: Any) -> Any:
        if getattr(item, "ndim", None) == 0:
            return item.item()
        raise OptionError(f"{what} holds a {type(item).__name__}, but only JSON data is saved.")

    return json.loads(json.dumps(data, default=number))


def _take_apart(optimizer: Optimizer, parts: Tensors) -> tuple[dict[str, Tensors], Json]:
    """Each parameter's tensors of state, and the optimizer's plain data."""
    groups = _group_names(optimizer, parts)
    tensors: dict[str, dict[str, torch.Tensor]] = {}
    numbers: dict[str, Json] = {}
    for name in (name for group in groups for name in group):
        for key, value in optimizer.state.get(parts[name], {}).items():
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and key != "step" and value.shape == parts[name].shape:
                tensors.setdefault(name, {})[key] = value
            elif is_tensor and value.ndim:
                raise OptionError(
                    f"{type(optimizer).__name__}'s '{key}' does not have the shape of '{name}'. "
                    "Only an optimizer that works element by element can train sharded parameters."
                )
            else:
                dtype = str(value.dtype).removeprefix("torch.") if is_tensor else None
                numbers.setdefault(name, {})[key] = [value, dtype]
    settings = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": names}
        for group, names in zip(optimizer.param_groups, groups, strict=True)
    ]
    keys = {name: list(each) for name, each in tensors.items()}
    data = {
        "class": type(optimizer).__name__,
        "groups": settings,
        "tensors": keys,
        "numbers": numbers,
    }
    return dict(tensors), _plain("the optimizer", data)


def save(
    folder: Path,
    shards: Mapping[str, Shard],
    parts: Tensors,
    optimizer: Optimizer | None,
    extra: Any,
    world: World,
) -> None:
    draft = world.gather(format.new_parts())[0]
    try:
        with world.together():
            format.check_destination(folder)
            state, described = _take_apart(optimizer, parts) if optimizer else ({}, None)
            data = {"optimizer": described, "extra": _plain("`extra`", extra)}
            entries = {name: (shards[name], parts[name]) for name in shards if shards[name].saved}
            for name, tensors in state.items():
                entries |= {_state_name(name, key): (shards[name], x) for key, x in tensors.items()}
            own = {
                name: to_numpy(part)
                for name, (shard, part) in entries.items()
                if shard.placement.is_first_holder(world.rank)
            }
            format.write_pieces(folder, draft, world.rank, own)
        with world.together():
            if world.rank == 0:
                pieces = {name: shard.placement.pieces for name, (shard, _) in entries.items()}
                format.commit(folder, format.Manifest(draft, pieces, data))
    except (OptionError, RunError):
        format.discard(folder, draft)
        raise


def load(
    folder: Path,
    shards: Mapping[str, Shard],
    parts: Tensors,
    optimizer: Optimizer | None,
    world: World,
) -> Any:
    """Nothing changes unless every rank has read everything. Gives the `extra` that was saved."""
    with world.together():
        stored = StoredTensors.of_checkpoint(folder)
        found = {name: stored_name(stored, shard) for name, shard in shards.items() if shard.saved}
        # A checkpoint of a model without dropout has no counter for it.
        if lacking := [n for n in found if not found[n] and shards[n].kind != "step state"]:
            raise RunError(
                f"'{folder}' is a checkpoint of another model: it lacks {some_of(lacking)}."
            )
        new = {
            n: read_part(stored, name, shards[n], world.rank) for n, name in found.items() if name
        }
        state = _optimizer_state(stored, optimizer, shards, parts, world.rank) if optimizer else {}
    with torch.no_grad():
        for name in list(new):
            parts[name].copy_(new.pop(name))
    if optimizer:
        optimizer.load_state_dict(state)
    return stored.data.get("extra")


def _optimizer_state(
    stored: StoredTensors,
    optimizer: Optimizer,
    shards: Mapping[str, Shard],
    parts: Tensors,
    rank: int,
) -> dict[str, Any]:
    """This rank's part of the stored state, as `Optimizer.load_state_dict` takes it."""
    if not (data := stored.data.get("optimizer")):
        raise RunError(f"'{stored.path}' was saved without an optimizer. Load it without one.")
    if data["class"] != type(optimizer).__name__:
        raise RunError(
            f"'{stored.path}' has the state of {data['class']}, not of {type(optimizer).__name__}."
        )
    names = _group_names(optimizer, parts)
    if [sorted(group["params"]) for group in data["groups"]] != list(map(sorted, names)):
        raise RunError(f"the optimizer's groups of parameters are not those in '{stored.path}'.")
    state: dict[str, dict[str, Any]] = {}
    for name, numbers in data["numbers"].items():
        state[name] = {
            key: torch.tensor(value, dtype=getattr(torch, dtype)) if dtype else value
            for key, (value, dtype) in numbers.items()
        }
    for name, keys in data["tensors"].items():
        tensors = {k: read_part(stored, _state_name(name, k), shards[name], rank) for k in keys}
        state[name] = state.get(name, {}) | tensors
    groups = [
        {key: _like(own.get(key), value) for key, value in group.items()} | {"params": members}
        for group, own, members in zip(data["groups"], optimizer.param_groups, names, strict=True)
    ]
    return {"state": state, "param_groups": groups}


def _like(current: Any, value: Any) -> Any:
    """JSON has made lists of tuples, and numbers of tensors."""
    if isinstance(current, torch.Tensor):
        return current.new_tensor(value)
    return tuple(value) if isinstance(current, tuple) else value
