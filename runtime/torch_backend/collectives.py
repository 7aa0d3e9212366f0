"""A collective node as PyTorch's functional collectives.

On NCCL, equal boxes use its own all-gather and reduce-scatter. Everything else, whether uneven,
empty or strided, is one all-to-all in which a rank sends each member what that member wants of its
box. A collective starts where its node stands, and is waited for where its result is first needed.
CPU ranks on one host use `host_links.py` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
import torch.distributed._functional_collectives  # registers the operators for torch.compile

from opgraph.ir.box import Box, coordinates, group_of
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node
from opgraph.ir.job import MICRO, Job
from opgraph.ops.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    AMONG_RANKS,
    REDUCE_SCATTER,
    SEND,
    STAGE_RECEIVE,
)
from opgraph.ops.routing import EXPERT_EXCHANGES, exchanged_rows, of_tokens, owners
from runtime.torch_backend import host_links
from runtime.torch_backend.forms.site import Operand, Site, in_step
from runtime.torch_backend.forms.views import join, pack, unpack
from runtime.torch_backend.groups import process_group
from runtime.torch_backend.sizes import SizeTrace
from runtime.torch_backend.tensors import select, take

functional = torch.ops._c10d_functional
Finish = Callable[[], Operand]
"""Waits for a collective, and gives its result."""

_COMBINE: dict[str, Callable[..., Operand]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_CARRIERS = {
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}
"""The dtypes that Gloo or NCCL lack, and those in which they travel."""


class Place(NamedTuple):
    """Where a rank stands in its stage."""

    mesh: tuple[int, ...]
    rank: int
    """Within the stage."""
    first: int = 0
    """The stage's first rank in the world."""

    def ranks_along(self, axes: Sequence[int]) -> list[int]:
        return [self.first + member for member in group_of(self.mesh, axes, self.rank)]


def _shape(box: Box) -> tuple[int, ...]:
    return concrete(box.extents, {})


def _size(box: Box) -> int:
    return prod(_shape(box))


def _are_equal(boxes: Sequence[Box]) -> bool:
    return all(_size(box) == _size(boxes[0]) for box in boxes)


def _in_order(pieces: Sequence[Box], whole: Box) -> bool:
    """Whether the pieces, laid end to end, are the memory of the box that they make up."""
    shape = _shape(whole)
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    filled = [piece for piece in pieces if _size(piece)]
    starts = [concrete(piece.starts, {}) for piece in filled]
    inner = slice(outermost + 1, None)
    return starts == sorted(starts) and all(_shape(p)[inner] == shape[inner] for p in filled)


def _has_native_kernels(device: torch.device) -> bool:
    """Gloo's reduce-scatter is an all-reduce in disguise, and its all-gather copies twice."""
    return device.type != "cpu"


class _Collective:
    def __init__(self, node: Node, site: Site, place: Place, trace: SizeTrace) -> None:
        members = group_of(place.mesh, node.attrs["axes"], place.rank)
        places = [coordinates(place.mesh, member) for member in members]
        self._have, self._want = (
            [trace.bind(node.attrs[side], each) for each in places] for side in ("have", "want")
        )
        self._node, self._site, self._me = node, site, members.index(place.rank)
        self._ranks = place.ranks_along(node.attrs["axes"])
        self._reduction = node.attrs.get("reduction")

    def start(self, x: Operand) -> Finish:
        have, want, op = self._have, self._want, self._node.op
        if len(have) == 1 or not any(map(_size, have)):
            return lambda: take(x, want[self._me], have[self._me]).clone()
        if host_links.are_linked(self._ranks, self._site.device):
            result = self._within_host(x)
            return lambda: result
        self._group = process_group(self._ranks).group_name
        if op is ALL_REDUCE:
            return self._all_reduce(x)
        native = _has_native_kernels(self._site.device)
        if native and op is ALL_GATHER and _are_equal(have):
            return self._all_gather(x)
        if native and op is REDUCE_SCATTER and _are_equal(want):
            return self._reduce_scatter(x)
        return self._exchange(x)

    def _within_host(self, x: Operand) -> Operand:
        function: Callable[..., torch.Tensor] = host_links.all_reduce
        operands = [x]
        if self._node.op is not ALL_REDUCE:
            ranges = [n for box in self._have + self._want for n in (*box.starts, *box.extents)]
            function, operands = host_links.exchange, [x, list(self._site.shape), ranges]
        return in_step(function, *operands, self._reduction or "", self._ranks)

    def _all_reduce(self, x: Operand) -> Finish:
        kernel = functional.all_reduce if self._site.spare is None else functional.all_reduce_
        started = kernel.default(x.contiguous(), self._reduction, self._group)
        return lambda: functional.wait_tensor.default(started)

    def _all_gather(self, x: Operand) -> Finish:
        have, want = self._have, self._want[self._me]
        flat = x.reshape(-1).contiguous()
        started = functional.all_gather_into_tensor.default(flat, len(have), self._group)

        def finish() -> Operand:
            gathered = functional.wait_tensor.default(started)
            if _in_order(have, want):
                return gathered.view(self._site.shape)
            return join(unpack(gathered, list(map(_shape, have))), want, have)

        return finish

    def _reduce_scatter(self, x: Operand) -> Finish:
        arguments = self._reduction, len(self._want), self._group
        started = functional.reduce_scatter_tensor.default(self._packed(x, self._want), *arguments)
        return lambda: functional.wait_tensor.default(started).view(self._site.shape)

    def _packed(self, x: Operand, pieces: Sequence[Box]) -> Operand:
        """These pieces of the rank's own box end to end, without a copy if they already are."""
        have, filled = self._have[self._me], [piece for piece in pieces if _size(piece)]
        if len(filled) == 1:
            return select(x, filled[0], have).reshape(-1).contiguous()
        all_of_it = sum(map(_size, filled)) == _size(have) and _in_order(filled, have)
        if all_of_it and not any(_size(a.overlap(b)) for a, b in pairwise(filled)):
            return x.reshape(-1).contiguous()
        if not filled:
            return x.new_empty(0)
        return pack([select(x, piece, have) for piece in filled], list(map(_shape, filled)))

    def _exchange(self, x: Operand) -> Finish:
        me, have, want = self._me, self._have[self._me], self._want[self._me]
        outgoing = [have.overlap(box) for box in self._want]
        incoming = [want.overlap(box) for box in self._have]
        sent, received = (
            [0 if member == me else _size(box) for member, box in enumerate(boxes)]
            for boxes in (outgoing, incoming)
        )
        message = self._packed(x, [box for box, size in zip(outgoing, sent, strict=True) if size])
        started = functional.all_to_all_single.default(message, received, sent, self._group)

        def finish() -> Operand:
            arrived = functional.wait_tensor.default(started)
            if not _size(want):
                return x.new_empty(self._site.shape)
            if not self._reduction and not _size(incoming[me]) and _in_order(incoming, want):
                return arrived.view(self._site.shape)
            shapes = [(0,) if member == me else _shape(box) for member, box in enumerate(incoming)]
            parts = unpack(arrived, shapes)
            parts[me] = select(x, incoming[me], have)
            if not self._reduction:
                return join(parts, want, incoming)
            # In the members' order, so that replicas agree to the bit.
            combine = _COMBINE[self._reduction]
            if len(parts) == 2 and self._site.in_place:
                return combine(*parts, out=parts[1 - me]).view(self._site.shape)
            return reduce(combine, parts).reshape(self._site.shape)

        return finish


def start_collective(node: Node, site: Site, x: Operand, place: Place, trace: SizeTrace) -> Finish:
    """The node's attributes are still symbolic, so that every member's boxes can be worked out."""
    collective = _Collective(node, site, place, trace)
    if site.dtype not in _CARRIERS:
        return collective.start(x)
    finish = collective.start(x.to(_CARRIERS[site.dtype]))
    return lambda: finish().to(site.dtype)


def start_exchange(node: Node, x: Operand, counts: Operand, place: Place) -> Finish:
    """ToExperts or FromExperts. The `counts` are on the host."""
    experts = owners(node, place.mesh, place.rank)
    ranks = [place.first + member for member in experts]
    group = process_group(ranks).group_name

    @torch.compiler.disable
    def exchange_rows(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        sent, received = exchanged_rows(counts.numpy(), node, experts, place.rank)
        if host_links.are_linked(ranks, rows.device):
            arrived = rows.new_empty(sum(received), *rows.shape[1:])
            return host_links.all_to_all(arrived, rows, received, sent, ranks)
        return functional.all_to_all_single.default(rows.contiguous(), received, sent, group)

    @torch.compiler.disable
    def wait_for_rows(rows: torch.Tensor) -> torch.Tensor:
        return functional.wait_tensor.default(rows)

    return partial(in_step, wait_for_rows, in_step(exchange_rows, x, counts))


def _elements(node: Node, mesh: tuple[int, ...], rank: int, sizes: Mapping[str, int]) -> int:
    own = {**sizes, **coordinates(mesh, rank)}
    whole = prod(concrete(node.outputs[0].shape, own))
    if node.op is STAGE_RECEIVE:
        return whole
    others = [each for each in group_of(mesh, node.attrs["axes"], rank) if each != rank]
    if node.op in EXPERT_EXCHANGES:  # if all experts are equally busy
        return prod(concrete(of_tokens(node).shape, own)) * len(others) // (len(others) + 1)
    if node.op is ALL_REDUCE:  # as in a ring
        return 2 * whole * len(others) // (len(others) + 1)
    want = node.attrs["want"].at(own)
    held = (node.attrs["have"].at({**sizes, **coordinates(mesh, each)}) for each in others)
    return sum(prod(concrete(want.overlap(box).extents, {})) for box in held)


def received_bytes(job: Job, rank: int, sizes: Mapping[str, int]) -> int:
    """The bytes that a rank receives in a step."""
    number, local = divmod(rank, job.program.devices)
    stage = job.stages[number]
    return sum(
        _elements(node, stage.program.mesh, local, {**sizes, MICRO: action.micro_batch})
        * node.outputs[0].dtype.itemsize
        for action in stage.actions
        for node in stage.nodes(action)
        if node.op in (*AMONG_RANKS, STAGE_RECEIVE) and node.op is not SEND
    )
