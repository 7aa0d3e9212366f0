"""What shardtune's own forms make of an Attention node on a GPU, and what that costs.

`gpu_kernels.py` has the time of the best fused kernel. This file knows which kernel PyTorch picks,
the masks that it needs, and the cases in which the scores are written out.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node
from opgraph.ops import attention_calls
from opgraph.ops.attention_blocks import Band
from opgraph.ops.attention_calls import Call
from strategy.cost.gpu_kernels import (
    DROPOUT_KERNELS,
    DROPOUT_MASK_BYTES,
    as_attention,
    attention_seconds,
)
from strategy.cost.hardware import Gpu, Hardware

_HOPPER_FLOPS = 350e12
"""A GPU whose products are faster than this is taken to be of the generations on which PyTorch
prefers cuDNN. On the others, `attention_flops` is the rate of flash attention."""
_FLASH_SHARE = 0.61
"""The rate of flash attention relative to cuDNN's, as measured on an H100."""
_EFFICIENT_SHARE = 0.5
"""The rate of memory-efficient attention relative to flash attention's. This was not measured: it
is about what the authors of FlashAttention-2 report."""
_WIDEST_CUDNN_HEAD = 128
_MASK_KERNELS, _MASK_BYTES = 10, 7
"""To make a mask and to find the rows that see nothing. The bytes are for each of its elements."""
_MERGE_KERNELS, _MERGE_PASSES = 5, 6
"""For each further call: its part of the results is added to the others' in float32."""
_WRITTEN_KERNELS, _WRITTEN_BYTES = (18, 30), (64, 110)
"""Of the forward and of the backward pass, for each run of queries and each score written out."""
_MOST_SCORES, _SCORE_SCRATCH = 1 << 26, (10, 18)
"""How many scores are written out at a time, and the bytes that each then takes."""


def _area(call: Call) -> int:
    return (call.rows.stop - call.rows.start) * (call.keys.stop - call.keys.start)


class _Shapes(NamedTuple):
    batch: int
    heads: int
    queries: int
    size: int
    key_heads: int
    keys: int
    value_size: int


class EmittedAttention:
    """A node with bound, local shapes. Under a causal mask it is the shard with the most work."""

    def __init__(self, hardware: Hardware, node: Node) -> None:
        self._hardware, self._node, attrs = hardware, node, node.attrs
        self._backward = node.op.gpu_kernel == "attention gradient"
        q, _, v = node.inputs[3:6] if self._backward else node.inputs[:3]
        self._shapes = shapes = _Shapes(*concrete(q.shape, {}), *concrete(v.shape, {})[1:])
        self._itemsize, self._masked = q.dtype.itemsize, attention_calls.is_masked(attrs)
        queries, keys = shapes.queries, shapes.keys
        band = Band.busiest(attrs, queries, keys)
        self.calls: list[Call] = []
        """Empty if the scores are written out."""
        if attention_calls.has_gpu_kernel(attrs, self._itemsize, shapes.size, shapes.value_size):
            runs = attention_calls.kernel_calls(attrs, band.among(queries), queries, keys)
            self.calls = [call for run in runs for call in run]

    @property
    def _has_mask(self) -> bool:
        return self._masked or self.calls[0].by_position

    @property
    def _prefers_cudnn(self) -> bool:
        return self._hardware.flops > _HOPPER_FLOPS

    @property
    def kernel(self) -> str | None:
        """As PyTorch chooses it. cuDNN takes only ratios of dropout that are sixteenths."""
        if not self.calls:
            return None
        if self._itemsize > 2:
            return "efficient"
        has_ratio = (16 * self._node.attrs["dropout"]).is_integer()
        if self._prefers_cudnn and has_ratio and self._shapes.size <= _WIDEST_CUDNN_HEAD:
            return "cudnn"
        return "efficient" if self._has_mask else "flash"

    @property
    def _scores(self) -> int:
        shapes = self._shapes
        return shapes.batch * shapes.heads * shapes.queries * shapes.keys

    def _mask_elements(self, call: Call) -> int:
        """Padding alone is one row for all queries."""
        if not self._has_mask:
            return 0
        operands, rows = self._node.attrs["operands"], self._shapes.batch if self._masked else 1
        is_full = call.by_position or "mask" in operands
        return rows * (_area(call) if is_full else call.keys.stop - call.keys.start)

    @property
    def launches(self) -> int:
        has_dropout = bool(self._node.attrs["dropout"])
        if not self.calls:
            each = _WRITTEN_KERNELS[self._backward] + (DROPOUT_KERNELS if has_dropout else 0)
            return each * ceil(self._scores / _MOST_SCORES)
        each = 1 + (_MASK_KERNELS if self._has_mask else 0)
        return len(self.calls) * each + (len(self.calls) - 1) * _MERGE_KERNELS

    @property
    def scratch_bytes(self) -> int:
        """What is allocated while the node runs, besides its results."""
        shapes, itemsize = self._shapes, self._itemsize
        if not self.calls:
            return min(self._scores, _MOST_SCORES) * _SCORE_SCRATCH[self._backward]
        scratch = max(map(self._mask_elements, self.calls)) * (itemsize + 2)
        of_one_head = 2 * shapes.batch * shapes.keys * shapes.size
        if self.kernel == "efficient" and shapes.heads > shapes.key_heads:
            scratch += of_one_head * shapes.heads * itemsize * (2 if self._backward else 1)
        if shapes.value_size < shapes.size:  # Padded copies of values, results and their gradients.
            scratch += of_one_head * shapes.heads * itemsize * (2 if self._backward else 1)
        if len(self.calls) > 1 and self._backward:
            scratch += of_one_head * shapes.key_heads * 4
        return scratch

    def seconds(self, gpu: Gpu) -> float:
        hardware, shapes, work = self._hardware, self._shapes, as_attention(self._node)
        if not work.flops:
            return 0.0
        per_score = (10 if self._backward else 4) * shapes.size
        overhead = (self.launches - 1) * hardware.kernel_overhead
        if not self.calls:
            passes = _WRITTEN_BYTES[self._backward]
            passes += DROPOUT_MASK_BYTES if self._node.attrs["dropout"] else 0
            rate = hardware.flops if self._itemsize == 2 else gpu.float32_flops
            return self._scores * (per_score / rate + passes / hardware.memory_bandwidth) + overhead
        if self.calls[0].by_position:  # The kernel cannot skip what a mask hides.
            pairs = sum(map(_area, self.calls))
            flops = float(shapes.batch * shapes.heads * pairs * per_score)
            work = work._replace(flops=flops, seen=pairs / shapes.queries)
        elif shapes.value_size < shapes.size:  # The kernel works on the padding too.
            padded = 2 * shapes.size / (shapes.size + shapes.value_size)
            work = work._replace(flops=work.flops * padded, traffic=work.traffic * padded)
        share = 1.0
        if self._itemsize == 2 and self.kernel != "cudnn":
            share = _FLASH_SHARE if self._prefers_cudnn else 1.0
            share *= _EFFICIENT_SHARE if self.kernel == "efficient" else 1.0
        moved = _MASK_BYTES * sum(map(self._mask_elements, self.calls))
        moved += _MERGE_PASSES * int(work.traffic) // 2 if len(self.calls) > 1 else 0
        kernels = attention_seconds(hardware, gpu, work._replace(flops=work.flops / share))
        return kernels + moved / hardware.memory_bandwidth + overhead
