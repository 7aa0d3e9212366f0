"""Predicts how long kernels and collectives take, on rank 0, which has the largest shards."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, product
from math import prod

import numpy as np

from opgraph.build.composites import body_of, has_body
from opgraph.deadline import check_deadline
from opgraph.ir.box import coordinates
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node, Phase, Value
from opgraph.ir.job import Job
from opgraph.ops.collectives import (
    ALL_REDUCE,
    ALL_TO_ALL_V,
    COLLECTIVES,
    COMMUNICATION,
    REDUCE_SCATTER,
    SEND,
    STAGE_RECEIVE,
    awaited,
)
from opgraph.ops.experts import COMBINE, EXPERT_GRADIENT
from opgraph.ops.fused import FUSED
from opgraph.ops.head_loss import HEAD_LOSS
from opgraph.ops.record import nbytes
from opgraph.ops.routing import EXPERT_EXCHANGES, READ_COUNTS, of_tokens
from strategy.cost.collectives import (
    Group,
    Traffic,
    collective_seconds,
    once_per_place,
    shares_trips,
    traffic,
    widest_group,
)
from strategy.cost.corrections import Corrections, NodeCost
from strategy.cost.gpu_attention import EmittedAttention
from strategy.cost.gpu_job import host_waits, in_context
from strategy.cost.gpu_kernels import is_streaming, kernel_seconds
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.cost.head_loss import SMALL_KERNELS, slices_of
from strategy.cost.simulate import simulate
from strategy.layouts.device_profiles import conversion_bytes
from strategy.layouts.halo import halo_of
from strategy.layouts.layout import Axes, Layout, Mesh
from strategy.layouts.redistribution import outline, redistribute
from strategy.layouts.sharding import Sharding, expert_axes

_VIEW_SHARE = 0.05
"""Views are free unless they force a copy. A small price makes the solver keep them small."""
_UNFUSED_SHARE = 0.5
"""The solver prices nodes before fusion, which spares most blockwise ones part of their traffic."""
_PLACING = {
    "channel",
    "first",
    "have",
    "hidden",
    "offset",
    "position",
    "shape",
    "sizes",
    "start",
    "stream",
    "values",
    "want",
}
"""Attributes that only say where a shard lies. They differ between a plan and its program."""
_FAR = " between hosts"
"""Such collectives are corrected apart from those within a host."""


def _kind(node: Node) -> str:
    return node.attrs.get("kernel", node.op.name) if node.op is FUSED else node.op.name


def _settings(node: Node) -> Hashable:
    """The attributes that bear on a kernel's time. For a fused kernel, those of its nodes."""
    if node.op is FUSED:
        body = node.attrs["body"].nodes
        return tuple((each.op.name, each.outputs[0].type, _settings(each)) for each in body)
    return tuple(item for item in node.attrs.items() if item[0] not in _PLACING)


def _key(node: Node) -> int:
    """Equal for bound nodes that should take equally long."""
    types = tuple(value.type for value in node.inputs + node.outputs)
    return _digest((node.op.name, types, _settings(node)))


@lru_cache(maxsize=1 << 16)
def _digest(call: Hashable) -> int:
    """Unlike `hash`, it is the same in every process, so that a run can store it."""
    return int.from_bytes(hashlib.blake2b(repr(call).encode(), digest_size=7).digest())


def _reduces_float32(node: Node) -> bool:
    """Whether a collective adds up float32 gradients."""
    is_sum = node.op in (ALL_REDUCE, REDUCE_SCATTER) and node.outputs[0].dtype.itemsize == 4
    return is_sum and node.origin.phase in (Phase.BACKWARD, Phase.UPDATE)


def _kept_share(node: Node, mesh: Mesh, sizes: Mapping[str, int]) -> float:
    """The share of its result that a member of an AllToAllv has already, at the least."""
    shares = [1.0]
    for corner in product(*({0, size - 1} for size in mesh)):
        at = {**sizes, **coordinates(mesh, int(np.ravel_multi_index(corner, mesh)))}
        have, want = node.attrs["have"].at(at), node.attrs["want"].at(at)
        if wanted := prod(want.extents):
            shares.append(prod(have.overlap(want).extents) / wanted)
    return min(shares)


class CostModel:
    """The seconds that one kernel or collective takes on some hardware.

    The solver asks it about every choice of a node, and the simulator about each node of a job.
    """

    def __init__(
        self, hardware: Hardware, profile: str = "cpu", devices: int = 1, imbalance: float = 1.0
    ) -> None:
        self.hardware, self.imbalance = hardware, imbalance
        self._profile, self._devices = profile, devices
        self.corrections = Corrections()
        self._modelled: dict[Hashable, float] = {}

    def sharded(self, node: Node, sharding: Sharding, sizes: Mapping[str, int]) -> float:
        """The time of a node of a plan, with the exchange of its halo or of its experts' rows."""
        if axes := expert_axes(node, sharding):
            kernel = self._on_shards(node, sharding, sizes)
            return self.imbalance * (kernel + self._trip(node, sharding, axes, sizes))
        return self._on_shards(node, sharding, sizes) + self._halo(node, sharding, sizes)

    def _trip(self, node: Node, sharding: Sharding, axes: Axes, sizes: Mapping[str, int]) -> float:
        """Dispatch sends rows, and Combine brings them back. The gradient of the weights reads
        rows that have travelled already."""
        if node.op is EXPERT_GRADIENT:
            return 0.0
        tokens = sharding.outputs[0] if node.op is COMBINE else sharding.inputs[0]
        hidden = (sharding.inputs[0] if node.op is COMBINE else sharding.outputs[0]).dim_axes[1]
        (rows, slots), mesh = sharding.inputs[2].largest_shape(sizes), tokens.mesh
        width = tokens.largest_shape(sizes)[1]
        size = rows * slots * width * node.outputs[0].dtype.itemsize
        return self.trip(mesh, axes, hidden, size, slots, width) * self.crowding(mesh)

    def trip(
        self, mesh: Mesh, axes: Axes, hidden: Axes, size: float, slots: int, width: int
    ) -> float:
        """The collectives that take `size` bytes, `slots` rows of this `width` for each token, to
        experts whose hidden features are split over the axes `hidden`."""
        if not shares_trips(mesh, axes, hidden, width, self.hardware.devices_per_domain):
            return self._all_to_all(mesh, axes, size, slots)
        share = size / prod(mesh[axis] for axis in hidden)
        gathering = self._step("AllGather", mesh, hidden, share, size, 0)
        return self._all_to_all(mesh, axes, share, slots) + gathering

    def _all_to_all(self, mesh: Mesh, axes: Axes, size: float, slots: int) -> float:
        """The seconds in which each member deals `size` bytes out evenly among all of them."""
        if self.hardware.gpu and self.hardware.software.sends_tokens_once:
            return once_per_place(self.hardware, self._group(mesh, axes), size, slots)
        kept = size / prod(mesh[axis] for axis in axes)
        return self._step("AllToAllv", mesh, axes, size, size, kept)

    def _halo(self, node: Node, sharding: Sharding, sizes: Mapping[str, int]) -> float:
        if not (halo := halo_of(node, sharding)):
            return 0.0
        seconds = 0.0
        for value, exchange in zip(node.inputs, halo.inputs, strict=True):
            have, want, kept = (n * value.dtype.itemsize for n in halo.busiest(exchange, sizes))
            if kept < want:
                seconds += self._step("AllToAllv", halo.mesh, halo.axes, have, want, kept)
        return seconds * self.crowding(halo.mesh)

    def _on_shards(self, node: Node, sharding: Sharding, sizes: Mapping[str, int]) -> float:
        def local(values: Sequence[Value], layouts: Sequence[Layout]) -> tuple[Value, ...]:
            pairs = zip(values, layouts, strict=True)
            return tuple(Value(v.name, v.dtype, layout.largest_shape(sizes)) for v, layout in pairs)

        inputs, outputs = local(node.inputs, sharding.inputs), local(node.outputs, sharding.outputs)
        node = replace(node, inputs=inputs, outputs=outputs)
        seconds = self.kernel(node, sizes) * self.crowding(sharding.outputs[0].mesh)
        if self.hardware.gpu and is_streaming(node):
            return seconds * (_UNFUSED_SHARE if self.hardware.software.fused_kernels else 1)
        if node.op.view or has_body(node):
            return seconds
        if node.op.blockwise:
            return seconds * _UNFUSED_SHARE
        return self.corrections.corrected(_kind(node), _key(node), seconds)

    def redistribution(
        self, source: Layout, target: Layout, dtype: np.dtype, sizes: Mapping[str, int]
    ) -> float:
        involved, steps = outline(source, target)
        if not steps:
            return 0.0
        shape = concrete(source.factored_shape, sizes)
        split = [shape[factor] for factor in involved]
        unit = prod(shape) / prod(split) * dtype.itemsize
        seconds = 0.0
        for op, axes, before, after, keeps_share in steps:
            have = unit * prod(-(-size // n) for size, n in zip(split, before, strict=True))
            want = unit * prod(-(-size // n) for size, n in zip(split, after, strict=True))
            kept = keeps_share * want / prod(source.mesh[axis] for axis in axes)
            seconds += self._step(op, source.mesh, axes, have, want, kept)
        if self._profile != "cpu":
            moves = redistribute(source, target)
            extra = sum(conversion_bytes(step, dtype, self._profile, sizes) for step in moves)
            seconds += extra / self.hardware.memory_bandwidth
        return seconds * self.crowding(source.mesh)

    @property
    def comm_correction(self) -> float:
        """By how much collectives have cost more than `redistribution` says."""
        return self.corrections.ratio([op.name + link for op in COLLECTIVES for link in ("", _FAR)])

    def predict(self, costs: Sequence[NodeCost]) -> list[float]:
        """The seconds of each node of a job over a whole step, given its `node_costs`."""
        return [self.corrections.overall * self.corrections.corrected(*cost) for cost in costs]

    def learn(
        self, job: Job, costs: Sequence[NodeCost], node_seconds: Sequence[float], step: float
    ) -> None:
        """Correct the model with the measured seconds of a job's nodes and of its whole `step`."""
        if self.hardware.devices_per_core > 1:  # a node's time includes other devices' turns
            modelled = [cost.modelled * cost.repeats for cost in costs]
            self.corrections.learn_total(simulate(job, modelled, self.hardware).step, step)
            return
        if len(job.stages) > 1 or awaited(job.program.graph.nodes):
            # Nodes run side by side, and a receive's time is waiting.
            pairs = zip(costs, node_seconds, strict=True)
            own = [(cost, seconds) for cost, seconds in pairs if cost.kind != STAGE_RECEIVE.name]
            costs, node_seconds = [cost for cost, _ in own], [seconds for _, seconds in own]
            step = sum(node_seconds)
        self.corrections.learn(costs, node_seconds, step)

    def node_costs(self, job: Job) -> list[NodeCost]:
        """On GPUs, a kernel's time includes that for which the device waits for the host."""
        costs, launching = self.costs_and_launches(job)
        if not self.hardware.gpu:
            return costs
        nodes = [(n, node) for n, s in enumerate(job.stages) for node in s.program.graph.nodes]
        for _, section in groupby(
            range(len(nodes)), lambda i: (nodes[i][0], nodes[i][1].origin.when)
        ):
            own = list(section)
            ops = {i: nodes[i][1].op for i in own}
            calls = [
                (launching[i], costs[i].modelled, op not in COMMUNICATION, op is READ_COUNTS)
                for i, op in ops.items()
            ]
            waits = host_waits(*map(np.array, zip(*calls, strict=True)))
            for index, wait in zip(own, waits.tolist(), strict=True):
                costs[index] = costs[index]._replace(modelled=costs[index].modelled + wait)
        return costs

    def costs_and_launches(self, job: Job) -> tuple[list[NodeCost], list[float]]:
        """Each node's time on the device alone, and the seconds in which the host launches it."""
        program = job.program
        sizes = {**program.graph.sizes, **coordinates(program.mesh, 0)}
        costs = []
        crowding = self.crowding((job.devices,))
        nodes = [node.at(sizes) for node in program.graph.nodes]
        for node in nodes:
            check_deadline()
            if node.op is SEND or node.origin.once or (node.op.view and self.hardware.gpu):
                costs.append(NodeCost("", 0, 0.0))
                continue
            kind, key = _kind(node), _key(node)
            if node.op in COLLECTIVES:
                group = self._group(program.mesh, node.attrs["axes"])
                amounts = self._amounts(node, program.mesh, sizes)
                seconds = collective_seconds(self.hardware, node.op.name, group, *amounts)
                kind, key = kind + (_FAR if group.hosts > 1 else ""), _digest((key, program.mesh))
            elif node.op in EXPERT_EXCHANGES:
                size = node.attrs["imbalance"] * nbytes(of_tokens(node))
                seconds = self._all_to_all(
                    program.mesh, node.attrs["axes"], size, node.attrs["slots"]
                )
                key = _digest((key, program.mesh))
            elif node.op is STAGE_RECEIVE:
                stages = node.origin.chunk % len(job.stages), node.attrs["peer"]
                link = self.stage_link(program.mesh, *stages)
                seconds = link.latency + self._bytes(node.outputs) / link.bandwidth
            else:
                seconds = self.kernel(node, sizes) + self._exchanges_within(node, program.mesh)
            costs.append(NodeCost(kind, key, seconds * crowding, job.repeats(node)))
        return (
            self._on_gpus(job, nodes, costs) if self.hardware.gpu else (costs, [0.0] * len(costs))
        )

    def _exchanges_within(self, node: Node, mesh: Mesh) -> float:
        """The seconds of the collectives that a kernel runs itself."""
        if node.op is not HEAD_LOSS or not node.attrs["axes"]:
            return 0.0
        slices = slices_of(node)
        size = slices.exchanged_bytes
        each = self._step("AllReduce", mesh, node.attrs["axes"], size, size, 0)
        return slices.number * slices.exchanges * each

    def _on_gpus(
        self, job: Job, nodes: Sequence[Node], alone: list[NodeCost]
    ) -> tuple[list[NodeCost], list[float]]:
        """The costs of the job's bound `nodes` beside each other, given what each takes alone."""
        costs: list[NodeCost] = []
        launching: list[float] = []
        for stage in job.stages:
            graph = stage.program.graph
            own = slice(len(costs), len(costs) + len(graph.nodes))
            seconds, host = in_context(
                self.hardware, graph, nodes[own], [c.modelled for c in alone[own]]
            )
            launching += host
            costs += (
                NodeCost(cost.kind, cost.key, each, cost.repeats)
                for cost, each in zip(alone[own], seconds, strict=True)
            )
        return costs, launching

    def stage_link(self, mesh: Mesh, *stages: int) -> LinkSpeed:
        """The slowest link between the ranks of these stages or, by default, of any."""
        size, hardware = prod(mesh), self.hardware
        ends = (min(stages) * size, (max(stages) + 1) * size) if stages else (0, self._devices)
        first, last = (rank // hardware.devices_per_domain for rank in (ends[0], ends[1] - 1))
        return hardware.within_host if first == last else hardware.between_hosts

    def traffic(self, node: Node, mesh: Mesh, sizes: Mapping[str, int]) -> Traffic:
        """The bytes for which a collective of a lowered program is charged."""
        sizes = {**sizes, **coordinates(mesh, 0)}
        amounts = self._amounts(node.at(sizes), mesh, sizes)
        return traffic(node.op.name, self._group(mesh, node.attrs["axes"]), *amounts)

    def _amounts(
        self, node: Node, mesh: Mesh, sizes: Mapping[str, int]
    ) -> tuple[float, float, float]:
        """The bytes that a rank has, that it wants, and of those, that it has already."""
        share = 0.5 if self.hardware.software.narrow_gradients and _reduces_float32(node) else 1
        have, want = (share * self._bytes(side) for side in (node.inputs, node.outputs))
        return have, want, want * _kept_share(node, mesh, sizes) if node.op is ALL_TO_ALL_V else 0

    def crowding(self, mesh: Mesh) -> float:
        """How many times as long work takes if these devices take turns on the cores."""
        return max(1.0, self.hardware.devices_per_core * prod(mesh) / self.hardware.devices)

    def _bytes(self, values: Sequence[Value]) -> float:
        return sum(map(nbytes, values))

    def kernel(self, node: Node, sizes: Mapping[str, int]) -> float:
        """The modelled seconds of a node whose shapes are local and bound."""
        if (key := _key(node)) not in self._modelled:
            self._modelled[key] = self._model_kernel(node, sizes)
        return self._modelled[key]

    def _model_kernel(self, node: Node, sizes: Mapping[str, int]) -> float:
        hardware = self.hardware
        if node.op.view:
            return _VIEW_SHARE * self._bytes(node.outputs) / hardware.memory_bandwidth
        if node.op is HEAD_LOSS:
            slices = slices_of(node)
            large = sum(self.kernel(each, sizes) for each in slices.kernels if not each.op.view)
            return max(slices.number, 1) * (large + SMALL_KERNELS * hardware.kernel_overhead)
        if hardware.gpu and node.op.is_attention and hardware.software.is_shardtune:
            return EmittedAttention(hardware, node).seconds(hardware.gpu)
        if hardware.gpu:
            return kernel_seconds(hardware, hardware.gpu, node)
        if has_body(node):
            return self._model_fused(node, sizes)
        flops, streamed = node.op.work(node)
        if not flops:
            return hardware.kernel_overhead + streamed / hardware.memory_bandwidth
        if hardware.packing_bandwidth:
            busy = flops / hardware.flops + streamed / hardware.packing_bandwidth
        else:
            busy = max(flops / hardware.flops, streamed / hardware.memory_bandwidth)
        return hardware.kernel_overhead + busy

    def _model_fused(self, node: Node, sizes: Mapping[str, int]) -> float:
        hardware = self.hardware
        seconds = self._bytes(node.inputs + node.outputs) / hardware.memory_bandwidth
        if not hardware.cache_bandwidth:
            return seconds + hardware.kernel_overhead
        inner = [each.at(sizes) for each in body_of(node).nodes if each.op.kernel]
        streamed = sum(each.op.work(each).streamed for each in inner)
        cached = max(streamed - self._bytes(node.inputs + node.outputs), 0)
        return seconds + len(inner) * hardware.kernel_overhead + cached / hardware.cache_bandwidth

    def _group(self, mesh: Mesh, axes: Axes) -> Group:
        return widest_group(mesh, axes, self._devices, self.hardware.devices_per_domain)

    def _step(
        self, op: str, mesh: Mesh, axes: Axes, have: float, want: float, kept: float
    ) -> float:
        """Seconds for one step of a redistribution, which may need no other rank."""
        hardware = self.hardware
        if op == "LocalSlice":
            return _VIEW_SHARE * want / hardware.memory_bandwidth
        if op == "KeepFirst":
            return hardware.kernel_overhead + (have + want) / hardware.memory_bandwidth
        return collective_seconds(hardware, op, self._group(mesh, axes), have, want, kept)
