"""Predicts how long kernels and collectives take, on rank 0, which has the largest shards."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from opgraph.build.composites import body_of, has_body
from opgraph.ir.box import coordinates
from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node, Value
from opgraph.ir.job import Job
from opgraph.ops.collectives import COLLECTIVES, SEND
from opgraph.ops.record import nbytes
from strategy.cost.corrections import Corrections, NodeCost
from strategy.cost.hardware import Hardware
from strategy.layouts.device_profiles import conversion_bytes
from strategy.layouts.layout import Axes, Layout, Mesh
from strategy.layouts.redistribution import outline, redistribute
from strategy.layouts.sharding import Sharding

_VIEW_SHARE = 0.05
"""Views are free unless they force a copy. A small price makes the solver keep them small."""
_UNFUSED_SHARE = 0.5
"""The solver prices nodes before fusion, which spares most blockwise ones part of their traffic."""
_FAR = " between hosts"
"""Such collectives are corrected apart from those within a host."""


def _bound(node: Node, sizes: Mapping[str, int]) -> Node:
    inputs, outputs = (tuple(v.at(sizes) for v in side) for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)


def _kind(node: Node) -> str:
    return node.attrs.get("kernel", node.op.name) if "body" in node.attrs else node.op.name


def _call(node: Node) -> int:
    """Equal for bound nodes that should take equally long."""
    switches = tuple(value for value in node.attrs.values() if isinstance(value, bool | str))
    types = tuple(value.type for value in node.inputs + node.outputs)
    return hash((_kind(node), types, switches, node.attrs.get("axis"), node.attrs.get("axes")))


class CostModel:
    def __init__(self, hardware: Hardware, float_width: float = 1.0, profile: str = "cpu") -> None:
        """`float_width` scales the bytes of floats: 0.5 prices float32 values as bfloat16."""
        self.hardware, self.float_width = hardware, float_width
        self._profile = profile
        self.corrections = Corrections()
        self._modelled: dict[Hashable, float] = {}

    def itemsize(self, dtype: np.dtype) -> float:
        return dtype.itemsize * (self.float_width if dtype.kind == "f" else 1)

    def sharded(self, node: Node, sharding: Sharding, sizes: Mapping[str, int]) -> float:
        """The time of a node of a plan."""

        def local(values: Sequence[Value], layouts: Sequence[Layout]) -> tuple[Value, ...]:
            pairs = zip(values, layouts, strict=True)
            return tuple(Value(v.name, v.dtype, layout.largest_shape(sizes)) for v, layout in pairs)

        inputs, outputs = local(node.inputs, sharding.inputs), local(node.outputs, sharding.outputs)
        node = replace(node, inputs=inputs, outputs=outputs)
        seconds = self._kernel(node, sizes) * self._crowding(sharding.outputs[0].mesh)
        if node.op.view or has_body(node):
            return seconds
        if node.op.blockwise:
            return seconds * _UNFUSED_SHARE
        return self.corrections.corrected(_kind(node), _call(node), seconds)

    def redistribution(
        self, source: Layout, target: Layout, dtype: np.dtype, sizes: Mapping[str, int]
    ) -> float:
        involved, steps = outline(source, target)
        if not steps:
            return 0.0
        shape = concrete(source.factored_shape, sizes)
        split = [shape[factor] for factor in involved]
        unit = prod(shape) / prod(split) * self.itemsize(dtype)
        seconds = 0.0
        for op, axes, before, after in steps:
            have = unit * prod(-(-size // n) for size, n in zip(split, before, strict=True))
            want = unit * prod(-(-size // n) for size, n in zip(split, after, strict=True))
            seconds += self._step(op, source.mesh, axes, have, want)
        if self._profile != "cpu":
            moves = redistribute(source, target)
            extra = sum(conversion_bytes(step, dtype, self._profile, sizes) for step in moves)
            seconds += extra / self.hardware.memory_bandwidth
        return seconds * self._crowding(source.mesh)

    @property
    def comm_correction(self) -> float:
        """By how much collectives have cost more than `redistribution` says."""
        return self.corrections.ratio([op.name + link for op in COLLECTIVES for link in ("", _FAR)])

    def predict(self, costs: Sequence[NodeCost]) -> list[float]:
        """The seconds of each node of a job over a whole step, given its `node_costs`."""
        return [self.corrections.overall * self.corrections.corrected(*cost) for cost in costs]

    def learn(
        self, costs: Sequence[NodeCost], node_seconds: Sequence[float], step_seconds: float
    ) -> None:
        """Correct the model with what a job was measured to take."""
        if self.hardware.devices_per_core > 1:  # a node's time includes other devices' turns
            self.corrections.learn_total(sum(c.modelled * c.repeats for c in costs), step_seconds)
        else:
            self.corrections.learn(costs, node_seconds, step_seconds)

    def node_costs(self, job: Job) -> list[NodeCost]:
        program = job.program
        sizes = {**program.graph.sizes, **coordinates(program.mesh, 0)}
        costs = []
        for symbolic in program.graph.nodes:
            node = _bound(symbolic, sizes)
            if node.op is SEND or node.origin.once:
                costs.append(NodeCost("", 0, 0.0))
                continue
            kind, call = _kind(node), _call(node)
            if node.op in COLLECTIVES:
                have, want = (self._bytes(side) for side in (node.inputs, node.outputs))
                seconds = self._step(node.op.name, program.mesh, node.attrs["axes"], have, want)
                members, near = self._group(program.mesh, node.attrs["axes"])
                kind, call = kind + _FAR * (near < members), hash((call, program.mesh))
            else:
                seconds = self._kernel(node, sizes)
            seconds *= self._crowding(program.mesh)
            costs.append(NodeCost(kind, call, seconds, job.repeats(node)))
        return costs

    def _crowding(self, mesh: Mesh) -> float:
        return max(1.0, self.hardware.devices_per_core * prod(mesh) / self.hardware.devices)

    def _bytes(self, values: Sequence[Value]) -> float:
        return sum(nbytes(v) * self.itemsize(v.dtype) / v.dtype.itemsize for v in values)

    def _kernel(self, node: Node, sizes: Mapping[str, int]) -> float:
        if (key := _call(node)) not in self._modelled:
            self._modelled[key] = self._model_kernel(node, sizes)
        return self._modelled[key]

    def _model_kernel(self, node: Node, sizes: Mapping[str, int]) -> float:
        hardware = self.hardware
        if node.op.view:
            return _VIEW_SHARE * self._bytes(node.outputs) / hardware.memory_bandwidth
        if has_body(node):
            return self._model_fused(node, sizes)
        flops, streamed = node.op.work(node)
        streamed *= self.float_width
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
        inner = [_bound(each, sizes) for each in body_of(node).nodes if each.op.kernel]
        streamed = sum(each.op.work(each).streamed for each in inner) * self.float_width
        cached = max(streamed - self._bytes(node.inputs + node.outputs), 0)
        return seconds + len(inner) * hardware.kernel_overhead + cached / hardware.cache_bandwidth

    def _group(self, mesh: Mesh, axes: Axes) -> tuple[int, int]:
        """A collective's members, and how many of them share a host. Ranks go host by host."""
        per_host = self.hardware.devices_per_host
        near = prod(min(mesh[a], max(1, per_host // prod(mesh[a + 1 :]))) for a in axes)
        return prod(mesh[axis] for axis in axes), near

    def _step(self, op: str, mesh: Mesh, axes: Axes, have: float, want: float) -> float:
        """It grows with the size of the message, whatever the figures."""
        hardware = self.hardware
        if op == "LocalSlice":
            return _VIEW_SHARE * want / hardware.memory_bandwidth
        if op == "KeepFirst":
            return hardware.kernel_overhead + (have + want) / hardware.memory_bandwidth
        members, near = self._group(mesh, axes)
        whole = {"ReduceScatter": have, "AllReduce": 2 * have}.get(op, want)
        if op in ("Broadcast", "Receive"):
            link = hardware.within_host if near == members else hardware.between_hosts
            return link.latency + want / link.bandwidth
        hosts = members / near
        # Reductions and gathers cross hosts once for each host, and its devices share that work.
        crossing = whole * (1 - 1 / hosts) / (1 if op == "AllToAllv" else near)
        seconds = want / hardware.memory_bandwidth
        for link, peers, size in (
            (hardware.within_host, near - 1, whole * (1 - 1 / near)),
            (hardware.between_hosts, hosts - 1, crossing),
        ):
            seconds += link.latency * peers + size / link.bandwidth
        return seconds
