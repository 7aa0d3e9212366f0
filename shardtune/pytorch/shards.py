"""The tensors that a sharded module keeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from opgraph.frontends.torch.tensors import Held
from opgraph.ir.graph import Graph
from runtime.torch_backend.tensors import torch_dtype
from shardtune.pytorch.placement import Placement


@dataclass(frozen=True)
class Shard:
    """How one tensor is kept. Every rank has the same record."""

    names: tuple[str, ...]
    """Several for a tied weight."""
    kind: Literal["parameter", "buffer", "step state"]
    """Step state belongs to the plan and not to the module, as dropout's counter does."""
    placement: Placement
    dtype: torch.dtype
    in_state_dict: bool = False
    saved: bool = True
    """A checkpoint holds it."""
    trained: bool = False


def shards_of(
    module: nn.Module,
    held: Mapping[str, Held],
    graph: Graph,
    placements: Mapping[str, Placement],
    ranks: int,
) -> dict[str, Shard]:
    """A record for each tensor of the module, under its first name, and for the step's state."""
    names = defaultdict(list)
    for name, each in held.items():
        names[each.name].append(name)
    parameters = dict(module.named_parameters())
    shards = {}
    for name, aliases in names.items():
        own, used = held[name], name in placements
        shards[name] = Shard(
            tuple(aliases),
            "parameter" if name in parameters else "buffer",
            placements[name] if used else Placement.spread(own.shape, ranks),
            torch_dtype((graph.probes.get(name) or graph.values[name]).dtype)
            if used
            else own.dtype,
            own.saved,
            own.saved or name in graph.updates,
            own.trainable and name in graph.probes,
        )
    for name in placements.keys() - shards.keys():
        dtype = torch_dtype(graph.weights[name].value.dtype)
        shards[name] = Shard((name,), "step state", placements[name], dtype)
    return {name: shards[name] for name in (*names, *sorted(shards.keys() - names.keys()))}
