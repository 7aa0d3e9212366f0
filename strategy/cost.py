"""Predicts how long kernels and collectives take."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

from opgraph.box import coordinates
from opgraph.composites import body_of, has_body
from opgraph.graph import Node, Value
from opgraph.operator import nbytes
from opgraph.ops.collectives import COLLECTIVES, SEND
from opgraph.program import Program
from strategy.hardware import Hardware
from strategy.layout import Axes, Layout, Mesh
from strategy.redistribution import Step, redistribute
from strategy.sharding import Sharding

_CACHE_SPEEDUP = 3.0
"""How much faster kernels stream blocks that a fused kernel keeps in cache."""
_VIEW_SHARE = 0.05
"""Views are free unless they force a copy. A small price makes the solver keep them small."""


def _on_rank_0(values: Sequence[Value], layouts: Sequence[Layout], sizes: Mapping) -> tuple:
    pairs = zip(values, layouts, strict=True)
    return tuple(replace(value, shape=layout.largest_shape(sizes)) for value, layout in pairs)


def _bound(node: Node, sizes: Mapping[str, int]) -> Node:
    inputs, outputs = (tuple(v.at(sizes) for v in side) for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)


class CostModel:
    """Seconds on rank 0, which has the largest shard of everything."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._kernels: dict[Hashable, float] = {}

    def sharded(self, node: Node, sharding: Sharding, sizes: Mapping[str, int]) -> float:
        inputs = _on_rank_0(node.inputs, sharding.inputs, sizes)
        local = replace(
            node, inputs=inputs, outputs=_on_rank_0(node.outputs, sharding.outputs, sizes)
        )
        if (signature := local.signature) not in self._kernels:
            self._kernels[signature] = self._kernel(local, sizes)
        return self._kernels[signature]

    def redistribution(
        self, source: Layout, target: Layout, itemsize: int, sizes: Mapping[str, int]
    ) -> float:
        return sum(self._step(step, itemsize, sizes) for step in redistribute(source, target))

    def program(self, program: Program) -> list[float]:
        """The time of each node of a final program."""
        sizes = {**program.graph.sizes, **coordinates(program.mesh, 0)}
        times = []
        for node in program.graph.nodes:
            local = _bound(node, sizes)
            if node.op.view or node.op is SEND or node.origin.once:
                times.append(0.0)
            elif node.op in COLLECTIVES:
                have, want = nbytes(local.inputs[0]), nbytes(local.outputs[0])
                times.append(
                    self._collective(node.op.name, program.mesh, node.attrs["axes"], have, want)
                )
            else:
                times.append(self._kernel(local, sizes))
        return times

    def _stream(self, size: float) -> float:
        return size / self.hardware.memory_bandwidth * self.hardware.devices_per_core

    def _kernel(self, node: Node, sizes: Mapping[str, int]) -> float:
        traffic = self._stream(sum(map(nbytes, node.inputs + node.outputs)))
        if node.op.view:
            return _VIEW_SHARE * traffic
        if has_body(node):
            inner = [self._kernel(_bound(each, sizes), sizes) for each in body_of(node).nodes]
            return traffic + sum(inner) / _CACHE_SPEEDUP
        flops, streamed = node.op.work(node)
        alone = self.hardware.kernel_overhead + flops / self.hardware.flops
        return alone * self.hardware.devices_per_core + self._stream(streamed)

    def _step(self, step: Step, itemsize: int, sizes: Mapping[str, int]) -> float:
        have, want = (prod(x.largest_shape(sizes)) * itemsize for x in (step.source, step.target))
        if step.op == "LocalSlice":
            return _VIEW_SHARE * self._stream(want)
        if step.op == "KeepFirst":
            return self.hardware.kernel_overhead + self._stream(have + want)
        return self._collective(step.op, step.source.mesh, step.axes, have, want)

    def _collective(self, op: str, mesh: Mesh, axes: Axes, have: int, want: int) -> float:
        members = prod(mesh[axis] for axis in axes)
        received = {
            "AllGather": want - have,
            "ReduceScatter": want * (members - 1),
            "AllReduce": 2 * want * (members - 1) / members,
            "AllToAllv": want * (members - 1) / members,
        }.get(op, want)
        span = prod(mesh[min(axes) :])
        spread = span > self.hardware.devices_per_host
        link = self.hardware.between_hosts if spread else self.hardware.within_host
        alone = link.latency * (members - 1) + received / link.bandwidth
        return alone * self.hardware.devices_per_core + self._stream(want)
