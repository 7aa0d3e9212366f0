"""Takes a PyTorch optimizer's state apart for a checkpoint, and puts it together again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from opgraph.errors import OptionError, RunError
from opgraph.names import some_of
from runtime.torch_backend.tensors import from_numpy
from shardtune.pytorch.initial import read_part
from shardtune.pytorch.shards import Shard
from shardtune.pytorch.tensors.parameters import like
from shardtune.storage.checkpoints.contents import SLOTS, OptimizerState, state_name
from shardtune.storage.checkpoints.plain_data import decode, encode
from shardtune.storage.checkpoints.reader import StoredTensors

Tensors = Mapping[str, torch.Tensor]


def take_apart(optimizer: Optimizer, tensors: Tensors) -> OptimizerState:
    """`tensors` are the module's. The state that the result lists stays in the optimizer."""
    groups = _group_names(optimizer, tensors)
    keys: dict[str, list[str]] = {}
    numbers: dict[str, dict[str, list[Any]]] = {}
    for name in (name for group in groups for name in group):
        for key, value in optimizer.state.get(tensors[name], {}).items():
            dtype = None
            if isinstance(value, torch.Tensor):
                if value.ndim or key in SLOTS.values() or type(value) is not torch.Tensor:
                    keys.setdefault(name, []).append(key)
                    continue
                dtype, value = str(value.dtype).removeprefix("torch."), value.item()
            numbers.setdefault(name, {})[key] = [encode(value, f"the optimizer's '{key}'"), dtype]
    settings = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": names}
        for group, names in zip(optimizer.param_groups, groups, strict=True)
    ]
    encoded = encode(settings, "the optimizer's param_groups")
    return OptimizerState(type(optimizer).__name__, encoded, keys, numbers)


def read_state(
    stored: StoredTensors,
    optimizer: Optimizer,
    shards: Mapping[str, Shard],
    tensors: Tensors,
    rank: int,
) -> dict[str, Any]:
    """This rank's part of the stored state, as `Optimizer.load_state_dict` takes it."""
    saved, kind = stored.contents.optimizer, type(optimizer).__name__
    if saved is None:
        raise RunError(f"'{stored.path}' was saved without an optimizer. Load it without one.")
    if saved.kind != kind:
        raise RunError(f"'{stored.path}' has the state of {saved.kind}, not of {kind}.")
    groups = _groups(stored, decode(saved.groups), optimizer, _group_names(optimizer, tensors))
    members = {name for group in groups for name in group["params"]}
    if others := [name for name in saved.tensors if name not in members]:
        raise RunError(f"'{stored.path}' trains {some_of(others)}, which the optimizer lacks.")
    state: dict[str, dict[str, Any]] = {}
    for name, numbers in saved.numbers.items():
        for key, (value, dtype) in numbers.items():
            if dtype:
                value = torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")
            state.setdefault(name, {})[key] = value if dtype else decode(value)
    for name, keys in saved.tensors.items():
        for key in keys:
            found = state_name(name, key)
            if stored.shapes[found] == shards[name].placement.shape:
                part = read_part(stored, found, shards[name], rank)
                value = like(tensors[name], part.to(tensors[name].device))
            else:  # such as Adafactor's rows and columns, which every rank has whole
                value = from_numpy(stored.read(found))
            state.setdefault(name, {})[key] = value
    return {"state": state, "param_groups": groups}


def _groups(
    stored: StoredTensors, saved: list[Any], optimizer: Optimizer, names: list[list[str]]
) -> list[dict[str, Any]]:
    """The optimizer's groups with their saved settings, and their parameters by name."""
    if stored.contents.history:
        # shardtune's devices have one group, so an optimizer with several keeps its own settings.
        saved = saved if len(names) == 1 else [{}] * len(names)
    elif [sorted(group["params"]) for group in saved] != list(map(sorted, names)):
        raise RunError(f"the optimizer's groups of parameters are not those in '{stored.path}'.")
    return [
        own
        | {key: _like(own.get(key), value) for key, value in group.items()}
        | {"params": members}
        for group, own, members in zip(saved, optimizer.param_groups, names, strict=True)
    ]


def _group_names(optimizer: Optimizer, tensors: Tensors) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in tensors.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise OptionError("the optimizer has parameters that are not from `model.parameters()`.")
    return [[names[id(parameter)] for parameter in group] for group in groups]


def _like(current: Any, value: Any) -> Any:
    """A rate may be a tensor on a GPU, and format 1 made lists of tuples."""
    if isinstance(current, torch.Tensor):
        return torch.as_tensor(value, dtype=current.dtype, device=current.device)
    return tuple(value) if isinstance(current, tuple) else value
