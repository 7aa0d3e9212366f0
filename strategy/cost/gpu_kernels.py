"""The time of one kernel on a GPU, as PyTorch's libraries run it.

There are three kinds of kernel. A *product* (or a convolution, which is one) cuts its result into
tiles, and the multiprocessors work through the tiles in *waves*. *Attention* does the same with
blocks of queries. Every other kernel *streams* its operands through memory.

The rates are the device's (see `Gpu`). The numbers here have no unit, and hold for every device.
`experiments/accuracy/fit_gpu.py` fits them to kernel times from an H100.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from opgraph.ir.dims import concrete
from opgraph.ir.graph import Node, Value
from opgraph.ops.collectives import COMMUNICATION
from opgraph.ops.record import nbytes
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

PASSES = {
    "Softmax": 2.32,
    "LogSoftmax": 2.32,
    "SoftmaxGrad": 2.07,
    "LayerNorm": 1.32,
    "LayerNormGrad": 1.59,
    "RMSNorm": 1.25,
    "RMSNormGrad": 1.86,
    "CrossEntropySums": 10.6,
    "LogitsGrad": 6.61,
    "AdamWeightDecay": 1.12,
    "Adam": 1.12,
    "ReduceSum": 1.29,
    "ScatterAdd": 3.15,
}
"""How many times longer than one pass over their operands and results these kernels take. The two
of cross-entropy are several kernels each, which work on float32 copies of the logits."""

CONVOLUTIONS = {"Conv": "xwy", "ConvInputGrad": "ywx", "ConvWeightGrad": "yxw"}
"""Which of the operands and the result are the image x, the weight w and the features y."""
ATTENTIONS = ("Attention", "AttentionGrad")
_LOOKUPS = ("Gather", "GatherElements", "GatherND")
_REARRANGING = ("Concat", "Unslice", "Expand", "JoinRanks")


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


def _shape(value: Value) -> tuple[int, ...]:
    return concrete(value.shape, {})


def _traffic(node: Node) -> int:
    return sum(map(nbytes, node.inputs + node.outputs))


def _is_aligned(itemsize: int, row_lengths: Sequence[int]) -> bool:
    return all(length * itemsize % _ALIGNMENT == 0 for length in row_lengths)


def as_product(node: Node) -> Product:
    """A MatMul or a convolution, as the product that the GPU computes."""
    itemsize = node.outputs[0].dtype.itemsize
    shapes = [_shape(value) for value in node.inputs + node.outputs]
    if roles := CONVOLUTIONS.get(node.op.name):
        x, w, y = (shapes[roles.index(role)] for role in "xwy")
        groups, pixels = max(1, x[1] // max(w[1], 1)), y[0] * prod(y[2:])
        features, window = w[0] // groups, prod(w[1:])
        m, k, n = {
            "y": (pixels, window, features),
            "x": (pixels, features * prod(w[2:]), w[1]),
            "w": (features, pixels, window),
        }[roles[-1]]
        aligned = _is_aligned(itemsize, (w[1], features))
        return Product(groups, m, k, n, _traffic(node), itemsize, aligned)
    a, b, (*outer, m, n) = shapes
    batch, transposed = prod(outer), node.attrs["transpose_a"]
    if len(b) == 2 and not transposed:  # one tall matrix, not a batch
        batch, m = 1, batch * m
    aligned = _is_aligned(itemsize, (a[-1], b[-1], n))
    return Product(batch, m, a[-2 if transposed else -1], n, _traffic(node), itemsize, aligned)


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
    backward = node.op.name == "AttentionGrad"
    q, k = node.inputs[3 * backward :][:2]
    (batch, heads, queries, size), keys = _shape(q), _shape(k)[2]
    flops = node.op.work(node).flops
    seen = flops / max(1, batch * heads * queries * size * (10 if backward else 4))
    blocks = batch * heads * ceil((keys if backward else queries) / _TILE)
    return Attention(flops, _traffic(node), size, seen, blocks, q.dtype.itemsize, backward)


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


def is_product(node: Node) -> bool:
    return node.op.name == "MatMul" or node.op.name in CONVOLUTIONS


def is_streaming(node: Node) -> bool:
    """Whether the node is a kernel that is neither a product nor attention."""
    op = node.op
    return not (op.view or op in COMMUNICATION or is_product(node) or op.name in ATTENTIONS)


def _is_indexed(node: Node) -> bool:
    """Whether PyTorch works out an address for each element, as it does if it must convert,
    broadcast or rearrange. That bounds the elements per second, however small they are."""
    if node.op.name in _REARRANGING:
        return True
    result = node.outputs[0]
    if node.op.name in PASSES or node.reduced or len(node.outputs) > 1:
        return False
    converts = node.op.name in ("Cast", "Accumulate") and node.inputs[0].dtype != result.dtype
    return converts or any(value.rank and value.shape != result.shape for value in node.inputs)


def streamed_bytes(node: Node) -> float:
    """What a kernel that stands alone reads and writes."""
    if node.op.name in _LOOKUPS:  # It reads only the rows that it picks.
        return 2 * nbytes(node.outputs[0])
    if node.op.name == "Accumulate":  # It reads the sum so far, too.
        return _traffic(node) + nbytes(node.outputs[0])
    return _traffic(node)


def streaming_seconds(hardware: Hardware, gpu: Gpu, node: Node) -> float:
    if hardware.software.fused_kernels:
        return fused_seconds(hardware, node, streamed_bytes(node)) + hardware.kernel_overhead
    busy = streamed_bytes(node) * PASSES.get(node.op.name, 1) / hardware.memory_bandwidth
    if node.op.name not in _LOOKUPS and _is_indexed(node):
        busy = max(busy, 4 * prod(_shape(node.outputs[0])) / gpu.indexed_bandwidth)
    return busy + hardware.kernel_overhead


def fused_seconds(hardware: Hardware, node: Node, traffic: float) -> float:
    """A node's part of a fused kernel, for which it moves `traffic` bytes to or from memory."""
    if node.op.name in ("Softmax", "SoftmaxGrad"):
        return streamed_bytes(node) * SCORE_PASSES / hardware.memory_bandwidth
    passes = min(PASSES.get(node.op.name, 1), _FUSED_PASSES)
    return traffic * passes / hardware.memory_bandwidth


def kernel_seconds(hardware: Hardware, gpu: Gpu, node: Node) -> float:
    """The device's time for a node whose shapes are local and bound, and which is no view."""
    if is_product(node):
        return product_seconds(hardware, gpu, as_product(node))
    if node.op.name in ATTENTIONS:
        return attention_seconds(hardware, gpu, as_attention(node))
    seconds = streaming_seconds(hardware, gpu, node)
    return max(seconds, node.op.work(node).flops / hardware.flops)  # a user's operator may multiply
