"""What a GPU's kernels cost within a job, where a node's time depends on the nodes around it.

The solver prices each node alone. In a job, the device waits whenever the host has not launched the
next kernel. The switches of `Software` add what other frameworks do, such as fusing kernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from opgraph.ir.graph import Graph, Node, Phase, Value
from opgraph.ops.collectives import ALL_GATHER, COMMUNICATION, REDUCE_SCATTER, STAGE_TRANSFERS
from opgraph.ops.dropout import DROPOUT
from opgraph.ops.elementwise import CAST
from opgraph.ops.head_loss import HEAD_LOSS
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.record import nbytes
from opgraph.ops.routing import ARRIVALS, GROUPED_GRADIENT, GROUPED_MATMUL, ROUTE
from opgraph.structure.layers import layer_paths
from strategy.cost.gpu_attention import EmittedAttention
from strategy.cost.gpu_kernels import (
    DROPOUT_KERNELS,
    as_product,
    fused_seconds,
    is_gemm,
    is_streaming,
    product_seconds,
    streamed_bytes,
)
from strategy.cost.hardware import Hardware
from strategy.cost.head_loss import SMALL_KERNELS, slices_of

TENSOR_OVERLAP = 0.54
"""The share of a collective that is hidden if it runs in pieces between those of its product."""
_RECOMPUTED_LAUNCHES = 2
"""In a recomputed layer, the host takes this many times as long over each forward kernel."""
_SEVERAL_KERNELS = {
    DROPOUT: DROPOUT_KERNELS,
    ROUTE: 8,
    ARRIVALS: 10,
    GROUPED_MATMUL: 3,
    GROUPED_GRADIENT: 3,
}
"""How many calls of PyTorch the forms of these operators make."""


def in_context(
    hardware: Hardware, graph: Graph, nodes: Sequence[Node], seconds: Sequence[float]
) -> tuple[list[float], list[float]]:
    """The seconds of one call of each of a stage's `nodes`, on the device and on the host.

    `nodes` are those of `graph` with their sizes bound, and `seconds` what each takes alone.
    """
    stage = _Stage(hardware, graph, nodes, seconds)
    software = hardware.software
    if software.fused_kernels or software.plain_modules:
        stage.join_products()
    if software.fused_kernels:
        stage.fuse()
    if software.tensor_overlap:
        stage.hide_tensor_collectives()
    if software.recomputes_whole_layers:
        stage.finish_recomputed_layers()
    launching = stage.launching()
    return stage.seconds, launching


def host_waits(
    launching: np.ndarray, running: np.ndarray, is_kernel: np.ndarray, is_read: np.ndarray
) -> np.ndarray:
    """For how long the device waits before each call of a section, until the host has launched it.

    The host runs ahead of the device if it can, but loses its lead at each call whose result it
    reads. Only kernels wait for it, and no collective does.
    """
    waits = np.zeros(len(running))
    for start, end in pairwise([0, *(np.flatnonzero(is_read) + 1).tolist(), len(running)]):
        run = slice(start, end)
        behind = np.cumsum(launching[run] - running[run]) + running[run]
        late = np.where(is_kernel[run] & (launching[run] > 0), behind, 0).clip(0)
        waits[run] = np.diff(np.maximum.accumulate(late), prepend=0)
    return waits


def _launches(hardware: Hardware, node: Node) -> int:
    if not hardware.software.is_shardtune:
        return 1
    if node.op.is_attention:
        return EmittedAttention(hardware, node).launches
    if node.op is HEAD_LOSS:
        slices = slices_of(node)
        return slices.number * (len(slices.kernels) + SMALL_KERNELS)
    return _SEVERAL_KERNELS.get(node.op, 1)


class _Stage:
    def __init__(
        self, hardware: Hardware, graph: Graph, nodes: Sequence[Node], seconds: Sequence[float]
    ) -> None:
        self._hardware, self._graph, self._nodes = hardware, graph, nodes
        self.seconds = list(seconds)
        self._launches = [
            float(_launches(hardware, node) if each else 0)
            for node, each in zip(nodes, seconds, strict=True)
        ]
        self._stored: dict[str, Value] = {}
        """For each view, the value whose memory it shows."""
        self._in_products: set[int] = set()
        self._makers: dict[str, int] = {}
        for index, node in enumerate(nodes):
            for value in node.outputs:
                if node.op.view and node.inputs:
                    self._stored[value.name] = self._source(node.inputs[0])
                else:
                    self._makers[value.name] = index

    def _source(self, value: Value) -> Value:
        return self._stored.get(value.name, value)

    def _maker(self, value: Value) -> Node | None:
        index = self._makers.get(self._source(value).name)
        return None if index is None else self._nodes[index]

    def _follows_product(self, node: Node) -> bool:
        return (maker := self._maker(node.inputs[0])) is not None and is_gemm(maker)

    def join_products(self) -> None:
        """A product adds a bias as it writes its result. With fused kernels, it also adds a
        weight's gradient to the sum over micro-batches."""
        hardware = self._hardware
        for index, node in enumerate(self._nodes):
            if node.op.name == "Add" and node.inputs[1].rank == 1 and self._follows_product(node):
                self.seconds[index] = 0.0
            elif (
                node.op is ACCUMULATE
                and hardware.software.fused_kernels
                and self._follows_product(node)
            ):
                self.seconds[index] = self._accumulating(node)
            else:
                continue
            self._launches[index] = 0.0
            self._in_products.add(index)

    def _accumulating(self, node: Node) -> float:
        """What a product takes longer if it reads and writes the sum in place of its own result.
        A large product hides most of that traffic behind its arithmetic."""
        hardware, maker = self._hardware, self._maker(node.inputs[0])
        assert hardware.gpu and maker
        alone = as_product(maker)
        more = 2 * nbytes(node.outputs[0]) - nbytes(node.inputs[0])
        both = alone._replace(traffic=alone.traffic + more)
        before, after = (product_seconds(hardware, hardware.gpu, each) for each in (alone, both))
        return after - before

    def _runs(self) -> list[int]:
        """A number for each node, which streaming kernels share if nothing stands between them."""
        numbers = []
        latest: dict[Hashable, int] = {}
        for index, node in enumerate(self._nodes):
            part = node.origin.when
            if node.op.view or (is_streaming(node) and index not in self._in_products):
                numbers.append(latest.setdefault(part, index))
            else:
                numbers.append(index)
                latest.pop(part, None)
        return numbers

    def fuse(self) -> None:
        """A run reads each operand once, and writes only the results that others read."""
        nodes, runs = self._nodes, self._runs()
        stored = {self._source(value).name for value in self._graph.results}
        for node, run in zip(nodes, runs, strict=True):
            for value in () if node.op.view else map(self._source, node.inputs):
                if value.name in self._makers and runs[self._makers[value.name]] != run:
                    stored.add(value.name)
        read: dict[tuple[int, str], int] = defaultdict(int)
        for index, (node, run) in enumerate(zip(nodes, runs, strict=True)):
            if not (self._launches[index] and is_streaming(node)):
                continue
            spared = sum(nbytes(value) for value in node.outputs if value.name not in stored)
            for value in node.inputs:
                source, size = self._source(value), nbytes(value)
                maker = self._makers.get(source.name)
                if maker is not None and runs[maker] == run:
                    self._launches[index], unread = 0.0, 0
                else:
                    unread = max(0, nbytes(source) - read[run, source.name])
                    read[run, source.name] += size
                spared += max(0, size - unread)
            traffic = max(0.0, streamed_bytes(node) - spared)
            overhead = self._launches[index] * self._hardware.kernel_overhead
            self.seconds[index] = fused_seconds(self._hardware, node, traffic) + overhead

    def hide_tensor_collectives(self) -> None:
        """Those that gather a product's activations or scatter its result, up to its own time."""
        chosen = defaultdict(list)
        products: dict[Hashable, float] = defaultdict(float)
        for index, node in enumerate(self._nodes):
            if any(value.name in self._graph.of_weights for value in node.outputs):
                continue
            if is_gemm(node):
                products[node.origin.when] += self.seconds[index]
            elif node.op in (ALL_GATHER, REDUCE_SCATTER) and node.outputs[0].rank == 3:
                chosen[node.origin.when].append(index)
        for part, indices in chosen.items():
            total = sum(self.seconds[index] for index in indices)
            hidden = TENSOR_OVERLAP * min(total, products[part])
            for index in indices:
                self.seconds[index] *= 1 - hidden / total

    @cached_property
    def _layers(self) -> list[str]:
        """Each node's layer if that is recomputed whole, and otherwise nothing."""
        nodes = self._nodes
        again = [node for node in nodes if node.origin.phase == Phase.RECOMPUTE]
        if not again:
            return [""] * len(nodes)
        paths = layer_paths({node.origin.scope for node in nodes})
        # A product with a weight, which is a matrix, is recomputed only if the whole layer is.
        whole = {
            paths[node.origin.scope].layer
            for node in again
            if is_gemm(node) and node.inputs[1].rank == 2
        }
        layers = (paths[node.origin.scope].layer for node in nodes)
        return [layer if layer in whole else "" for layer in layers]

    def finish_recomputed_layers(self) -> None:
        """Charge twice for the end of each recomputed layer, which the job does not run again."""
        nodes, passed = self._nodes, {""}
        copied = {node.origin.forward for node in nodes if node.origin.phase == Phase.RECOMPUTE}
        for index in reversed(range(len(nodes))):
            node, layer = nodes[index], self._layers[index]
            if node.origin.phase != Phase.FORWARD or layer in passed:
                continue
            if node.origin.planned in copied:
                passed.add(layer)
            elif node.op is not ALL_GATHER and node.op not in STAGE_TRANSFERS:
                self.seconds[index] *= 2
                self._launches[index] *= 2

    def launching(self) -> list[float]:
        """The host's seconds for each node.

        PyTorch's optimizer updates many weights with each kernel, so the update has neither that
        time nor a cost for each kernel. Static buffers of rounded weights are filled likewise.
        """
        hardware, found = self._hardware, []
        for index, node in enumerate(self._nodes):
            rounds = node.op is CAST and node.inputs[0].name in self._graph.gradients
            launches = self._launches[index]
            if node.origin.phase == Phase.UPDATE or (rounds and hardware.software.static_buffers):
                if launches and node.op not in COMMUNICATION:
                    self.seconds[index] = max(0.0, self.seconds[index] - hardware.kernel_overhead)
                launches = 0
            elif self._layers[index] and node.origin.phase != Phase.BACKWARD:
                launches *= _RECOMPUTED_LAUNCHES
            found.append(launches * hardware.software.launch_cost)
        return found
