"""Calls on the rows that expert parallelism brings to a rank, whose number depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from opgraph.ir.dims import MayBeZero, symbol
from opgraph.ir.graph import Node, Value
from opgraph.ops.routing import TO_EXPERTS, arrival_places, owners
from opgraph.ops.shapes import with_dim
from runtime.torch_backend.collectives import Place
from runtime.torch_backend.groups import process_group
from runtime.torch_backend.sizes import Sizes
from runtime.torch_backend.tracer import Emitted

_ROWS = MayBeZero("@rows")
_KEPT_GRAPHS = 8


def exchange_call(node: Node, place: Place) -> Callable[..., torch.Tensor]:
    """ToExperts or FromExperts, as a function of the rows and the counts."""
    experts = owners(node, place.mesh, place.rank)
    me, group = list(experts).index(place.rank), process_group([place.first + r for r in experts])

    def all_to_all(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @torch.compiler.disable
    def exchange_rows(rows: torch.Tensor, all_counts: torch.Tensor) -> torch.Tensor:
        counts = np.array(all_counts.tolist())
        own = counts[:, experts[place.rank]]
        of_tokens = [int(counts[me, each].sum()) for each in experts.values()]
        places = torch.from_numpy(arrival_places(own)).to(rows.device)
        if node.op is not TO_EXPERTS:
            return all_to_all(rows.index_select(0, places), own.sum(1).tolist(), of_tokens)
        arrived = all_to_all(rows, of_tokens, own.sum(1).tolist())
        return torch.empty_like(arrived).index_copy_(0, places, arrived)

    return exchange_rows


def varying_call(
    node: Node, emit: Callable[[Node, Sizes], Emitted]
) -> Callable[..., Sequence[torch.Tensor]]:
    """A node with `varying_rows` gets a graph of its own, in which the rows are a dynamic size."""
    positions = node.origin.varying_rows

    def free(value: Value) -> Value:
        return replace(value, shape=with_dim(value.shape, 0, symbol(_ROWS)))

    inputs = tuple(free(x) if at in positions else x for at, x in enumerate(node.inputs))
    outputs = tuple(map(free, node.outputs))
    attrs = {**node.attrs, "shape": outputs[0].shape} if "shape" in node.attrs else node.attrs
    general = Node(
        node.name, node.op, inputs, outputs, attrs, replace(node.origin, varying_rows=())
    )
    graphs: list[Emitted] = []

    @torch.compiler.disable
    def on_routed_rows(dynamic: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        sizes = {**dynamic, _ROWS: len(tensors[positions[0]])}
        held = {value.name: tensor for value, tensor in zip(inputs, tensors, strict=True)}
        for emitted in graphs:
            binding = emitted.at(sizes)
            if binding:
                return emitted.module(held, binding.sized)[0]
        graphs[:] = [emit(general, sizes), *graphs[: _KEPT_GRAPHS - 1]]
        binding = graphs[0].at(sizes)
        assert binding
        return graphs[0].module(held, binding.sized)[0]

    return on_routed_rows
