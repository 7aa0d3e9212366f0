"""A record of how each of a module's tensors is kept, for loading and saving them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from opgraph.frontends.torch.tensors import named_tensors
from shardtune.pytorch.placement import Placement


@dataclass(frozen=True)
class Shard:
    """How one tensor is kept. Every rank has the same record."""

    names: tuple[str, ...]
    """Several for a tied weight."""
    placement: Placement
    dtype: torch.dtype
    in_state_dict: bool = False
    saved: bool = True
    """A checkpoint holds it."""


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each of the module's tensors once, under its first name."""
    return under_first_names(named_tensors(module))


def under_first_names(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def shards_of(
    module: nn.Module,
    place: Callable[[str, torch.Tensor], Placement],
    written: Collection[str] = (),
) -> dict[str, Shard]:
    """`written` names the tensors that `forward` changes, which are saved even if they are not in
    the state dict."""
    names = defaultdict(list)
    for name, tensor in named_tensors(module):
        names[id(tensor)].append(name)
    in_state = set(map(id, module.state_dict(keep_vars=True).values()))
    return {
        name: Shard(
            tuple(names[id(x)]),
            place(name, x),
            x.dtype,
            id(x) in in_state,
            id(x) in in_state or name in written,
        )
        for name, x in tensors_of(module).items()
    }
