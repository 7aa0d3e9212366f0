"""The time of one kernel on a GPU, as PyTorch's libraries run it.

There are three kinds of kernel. A *product* (or a convolution, which is one) cuts its result into
tiles, and the multiprocessors work through the tiles in *waves*. *Attention* does the same with
blocks of queries. Every other kernel *streams* its operands through memory.

The rates are the device's (see `Gpu`). The numbers here have no unit, and hold for every device.
`experiments/accuracy/fit_gpu.py` fits them to kernel times from an H100.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from opgraph.ir.dims import evaluate
from opgraph.ir.graph import Node
from opgraph.ops.collectives import COMMUNICATION
from opgraph.ops.dropout import DROPOUT
from opgraph.ops.elementwise import CAST
from opgraph.ops.micro_batches import ACCUMULATE
from opgraph.ops.normalization import SOFTMAX, SOFTMAX_GRAD
from opgraph.ops.record import nbytes, touched_bytes
from strategy.cost.hardware import Gpu, Hardware

_TILE = 128
"""Rows and columns of a product's tile, and queries in a block of attention."""
_LEAST_TILE = 64
_ALIGNMENT = 16
"""Bytes. The fast kernels need every row of every matrix to start at a multiple of this."""
_FUSED_PASSES = 1.2
"""A fused kernel that reduces rows does not quite reach the bandwidth of a plain one."""
SCORE_PASSES = 3.07
"""Frameworks that fuse kernels but store attention's scores still pass over these this many times
for a softmax or its gradient. That includes the dropout which their published runs apply."""
DROPOUT_KERNELS, DROPOUT_MASK_BYTES = 10, 61
"""shardtune hashes a dropout mask with plain kernels, which move these bytes for each element."""


class ProductShape(NamedTuple):
    """How a product falls short of the rate that large ones reach."""

    ramp: float = 90.0
    """Starting and finishing a tile costs as much as this many steps along the summed axis."""
    waves: float = 0.19
    """The exponent on the idle part of the last wave. Libraries win the rest back, by smaller
    tiles and by splitting the sum."""
    sharpness: float = 2.6
    """The norm that joins the times of arithmetic and of memory traffic. 1 would be their sum."""


class AttentionShape(NamedTuple):
    """How attention falls short of its rate on long sequences with heads of size 128."""

    softmax: float = 31.0
    """The softmax of a score costs as much as this much more of a head's size."""
    ramp: float = 329.0
    """Starting and finishing a block costs as much as this many keys."""
    waves: float = 0.67
    backward: float = 1.18
    """The time of an operation in the backward kernel, relative to the forward one."""
    backward_kernels: float = 9.8
    """How many times `kernel_overhead` the several kernels of the backward pass take."""


PRODUCT, ATTENTION = ProductShape(), AttentionShape()


class Product(NamedTuple):
    """`batch` times [m, k] by [k, n]."""

    batch: int
    m: int
    k: int
    n: int
    traffic: float
    """Bytes of the operands and the result."""
    itemsize: int = 2
    aligned: bool = True


def _idle_factor(tiles: int, gpu: Gpu) -> float:
    """The places in all waves, over those that hold a tile."""
    return ceil(tiles / gpu.multiprocessors) * gpu.multiprocessors / tiles


def product_seconds(
    hardware: Hardware, gpu: Gpu, product: Product, shape: ProductShape = PRODUCT
) -> float:
    batch, m, k, n, traffic, itemsize, aligned = product
    if not batch * m * n:
        return 0.0
    if itemsize > 2:  # without tensor cores, neither alignment nor a tile's start matters much
        rate, depth = gpu.float32_flops * 4 / itemsize, float(k)
    elif aligned:
        rate, depth = hardware.flops, k + shape.ramp
    else:
        rate, depth = gpu.unaligned_flops, k
    area = ceil(m / _LEAST_TILE) * ceil(n / _LEAST_TILE) * _LEAST_TILE**2
    idle = _idle_factor(batch * ceil(m / _TILE) * ceil(n / _TILE), gpu) ** shape.waves
    arithmetic = 2 * batch * area * depth * idle / rate
    moving, power = traffic / hardware.memory_bandwidth, shape.sharpness
    return hardware.kernel_overhead + float((arithmetic**power + moving**power) ** (1 / power))


def as_product(node: Node) -> Product:
    assert node.op.product
    itemsize = node.outputs[0].dtype.itemsize
    batch, m, k, n, row_lengths = node.op.product(node)
    aligned = all(length * itemsize % _ALIGNMENT == 0 for length in row_lengths)
    return Product(batch, m, k, n, touched_bytes(node), itemsize, aligned)


class Attention(NamedTuple):
    flops: float
    traffic: float
    size: int
    """Of a head."""
    seen: float
    """The keys that a query sees, on average."""
    blocks: int
    itemsize: int
    backward: bool


def as_attention(node: Node) -> Attention:
    backward = node.op.gpu_kernel == "attention gradient"
    heads, queries, size, keys, traffic, itemsize, _ = as_product(node)
    flops = node.op.work(node).flops
    seen = flops / max(1, heads * queries * size * (10 if backward else 4))
    blocks = heads * ceil((keys if backward else queries) / _TILE)
    return Attention(flops, traffic, size, seen, blocks, itemsize, backward)


def attention_seconds(
    hardware: Hardware, gpu: Gpu, attention: Attention, shape: AttentionShape = ATTENTION
) -> float:
    flops, traffic, size, seen, blocks, itemsize, backward = attention
    if not flops:
        return 0.0
    rate = gpu.attention_flops if itemsize == 2 else gpu.float32_flops
    slowdown = (
        (1 + shape.softmax / size)
        / (1 + shape.softmax / 128)
        * (1 + shape.ramp / seen)
        * max(1, gpu.multiprocessors / blocks) ** shape.waves
        * (shape.backward if backward else 1)
    )
    busy = max(flops * slowdown / rate, traffic / hardware.memory_bandwidth)
    return busy + hardware.kernel_overhead * (shape.backward_kernels if backward else 1)


def is_gemm(node: Node) -> bool:
    """Whether the node is a product that runs as one matrix multiplication, unlike attention."""
    return bool(node.op.product) and not node.op.is_attention


def is_streaming(node: Node) -> bool:
    return not (node.op.view or node.op.product or node.op in COMMUNICATION)


def _is_indexed(node: Node) -> bool:
    """Whether PyTorch works out an address for each element, as it does if it must convert,
    broadcast or rearrange. That bounds the elements per second, however small they are."""
    if node.op.gpu_kernel == "rearrangement":
        return True
    result = node.outputs[0]
    if node.op.gpu_passes or node.reduced or len(node.outputs) > 1:
        return False
    converts = node.op in (CAST, ACCUMULATE) and node.inputs[0].dtype != result.dtype
    return converts or any(value.rank and value.shape != result.shape for value in node.inputs)


def streamed_bytes(node: Node) -> float:
    """What a kernel that stands alone reads and writes."""
    if node.op.gpu_kernel == "lookup":
        return 2 * nbytes(node.outputs[0])
    if node.op is ACCUMULATE:  # It reads the sum so far, too.
        return touched_bytes(node) + nbytes(node.outputs[0])
    return touched_bytes(node)


def streaming_seconds(hardware: Hardware, gpu: Gpu, node: Node) -> float:
    if hardware.software.fused_kernels:
        return fused_seconds(hardware, node, streamed_bytes(node)) + hardware.kernel_overhead
    busy = streamed_bytes(node) * (node.op.gpu_passes or 1) / hardware.memory_bandwidth
    if node.op is DROPOUT and hardware.software.is_shardtune:
        busy += DROPOUT_MASK_BYTES * evaluate(node.outputs[0].size, {}) / hardware.memory_bandwidth
    if node.op.gpu_kernel != "lookup" and _is_indexed(node):
        busy = max(busy, 4 * evaluate(node.outputs[0].size, {}) / gpu.indexed_bandwidth)
    return busy + hardware.kernel_overhead


def fused_seconds(hardware: Hardware, node: Node, traffic: float) -> float:
    """A node's part of a fused kernel, for which it moves `traffic` bytes to or from memory."""
    if node.op in (SOFTMAX, SOFTMAX_GRAD):
        return streamed_bytes(node) * SCORE_PASSES / hardware.memory_bandwidth
    passes = min(node.op.gpu_passes or 1, _FUSED_PASSES)
    return traffic * passes / hardware.memory_bandwidth


def kernel_seconds(hardware: Hardware, gpu: Gpu, node: Node) -> float:
    """The device's time for a node whose shapes are local and bound, and which is no view."""
    if is_gemm(node):
        return product_seconds(hardware, gpu, as_product(node))
    if node.op.is_attention:
        return attention_seconds(hardware, gpu, as_attention(node))
    seconds = streaming_seconds(hardware, gpu, node)
    return max(seconds, node.op.work(node).flops / hardware.flops)  # a user's operator may multiply
