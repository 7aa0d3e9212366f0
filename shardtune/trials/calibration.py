"""Times kernels and collectives on the real devices, for the cost model."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from importlib.metadata import version
from math import log2

import numpy as np

from opgraph.build.builder import Builder
from opgraph.errors import OptionError
from opgraph.evaluation.inputs import make_up
from opgraph.ir.graph import Graph, Value
from opgraph.ir.program import Program
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import nbytes
from passes.program.fuse_kernels import fuse_kernels
from runtime.group import DeviceGroup, summarize
from shardtune.common.cache import cache_folder
from shardtune.common.files import write_atomically
from shardtune.options.cluster_file import format_cluster, read_cluster
from shardtune.version import VERSION
from strategy.cost.gpu_kernels import kernel_seconds
from strategy.cost.hardware import Hardware, LinkSpeed, Software
from strategy.cost.presets import PRESETS, SUSTAINED, datasheet_of, preset
from strategy.layouts.layout import Layout, Mesh

_REPEATS = 7
"""The quickest counts: a disturbance only ever slows a probe, and trials correct the rest."""
_SMALL, _LARGE = 256, 1 << 20
"""Elements in the two messages that give a link's latency and bandwidth."""
_OVERLAP_SECONDS = 0.04
"""About how long the collective takes that is timed beside kernels."""
_OVERLAP_WIDTH, _MOST_PRODUCTS = 384, 200
"""The side of the matrices that those kernels multiply, and the most products."""
_GPU_WIDTH = 8192
"""The side of a matrix that fills a GPU and overflows its cache."""
_LAUNCHES = 200


def _whole(value: Value, mesh: Mesh) -> Layout:
    return Layout.replicated(mesh, tuple((dim,) for dim in value.shape))


def load_replicated(group: DeviceGroup, graph: Graph, mesh: Mesh) -> None:
    """Load a graph of which every device runs all."""
    arguments = {value.name: _whole(value, mesh).box for value in graph.arguments}
    outputs = {name: _whole(value, mesh).box for name, value in graph.outputs.items()}
    group.load(Program(mesh, graph, arguments, outputs, {}), {})
    group.feed(make_up(graph), {})
    group.time(2)


def _time_outputs(group: DeviceGroup, hardware: Hardware, graph: Graph) -> dict[str, float]:
    """The seconds of the node that makes each output.

    As many devices as have a core run the probes together, since they share the memory bus.
    """
    load_replicated(group, graph, (max(1, round(hardware.devices / hardware.devices_per_core)),))
    runs = [[each.node_seconds for each in group.profile()] for _ in range(_REPEATS)]
    times = dict(
        zip((n.outputs[0] for n in graph.nodes), np.min(runs, axis=0).mean(axis=0), strict=True)
    )
    return {name: float(times[value]) for name, value in graph.outputs.items()}


def _kernels(group: DeviceGroup, hardware: Hardware) -> Hardware:
    b, backend = Builder(), group.pool.backend
    square, thin, wide = (
        b.input("a", (768, 768)),
        b.input("b", (8, 2048)),
        b.input("c", (2048, 2048)),
    )
    chain = wide
    for _ in range(8):
        chain = chain * wide
    outputs = {"square": square @ square, "thin": thin @ wide, "chain": chain}
    with b.scope("plain", basic=True):
        outputs |= {"add": wide + chain, "tiny": -b.input("d", (1,))}
    graph = fuse_kernels(b.finish(outputs)) if backend.library == "numpy" else b.finish(outputs)
    seconds = _time_outputs(group, hardware, graph)
    work = {name: graph.producers[graph.outputs[name].name] for name in ("square", "thin")}
    (flops, streamed), (thin_flops, thin_streamed) = (n.op.work(n) for n in work.values())
    packing = thin_streamed / max(seconds["thin"] - thin_flops * seconds["square"] / flops, 1e-5)
    size = nbytes(wide.value)
    memory = 3 * size / seconds["add"]
    measured = replace(
        hardware,
        flops=flops / max(seconds["square"] - streamed / packing, seconds["square"] / 2),
        packing_bandwidth=packing,
        memory_bandwidth=memory,
        cache_bandwidth=22 * size / max(seconds["chain"] - 2 * size / memory, seconds["chain"] / 4),
        kernel_overhead=seconds["tiny"] / 4,  # timed alone, with cold caches
    )
    if backend.library == "numpy":
        return measured
    # PyTorch fuses no chains, and has a single kernel for each composite operator.
    return replace(measured, cache_bandwidth=None, kernel_overhead=seconds["tiny"])


def _gpu_probes(width: int) -> Graph:
    """Each output is named for the figure that sets its time."""
    b = Builder()
    wide = b.input("x", (width, width))
    x, half = wide.cast("bfloat16"), width // 2

    def corner(matrix: Tensor, size: int) -> Tensor:
        rows = matrix.apply("Slice", axis=0, start=0, count=size)
        return -rows.apply("Slice", axis=1, start=0, count=size)

    small, odd = corner(wide, half), corner(x, half - 1)
    heads = x.reshape((1, width // 128, width, 128))
    return b.finish(
        {
            "flops": x @ x,
            # It is launched while the product runs, so the host does not delay it.
            "kernel_overhead": -b.input("tiny", (1,)),
            "float32_flops": small @ small,
            "unaligned_flops": odd @ odd,
            "attention_flops": heads.apply("Attention", heads, heads, causal=True)[0],
            "indexed_bandwidth": x.cast("float32"),
            "memory_bandwidth": -wide,
        }
    )


def _launch_cost(group: DeviceGroup) -> float:
    """A chain of kernels on one element takes as long as the host needs to launch them."""
    b = Builder()
    x = b.input("x", (1,))
    for _ in range(_LAUNCHES):
        x = -x
    load_replicated(group, b.finish({"y": x}), (1,))
    return min(summarize(group.time(_REPEATS)).steps) / _LAUNCHES


def _gpu_kernels(group: DeviceGroup, hardware: Hardware, width: int) -> Hardware:
    """Scale each of a preset's figures until the model of its probe takes the measured time."""
    graph = _gpu_probes(width)
    seconds = _time_outputs(group, hardware, graph)
    like = preset(PRESETS[0])
    assert like.gpu
    multiprocessors, peak_flops = datasheet_of(group.pool.processor)
    gpu = replace(like.gpu, name="", time_error=None, memory_error=None)
    gpu = replace(gpu, multiprocessors=multiprocessors, peak_flops=peak_flops)
    overhead = min(seconds.pop("kernel_overhead"), min(seconds.values()) / 20)
    hardware = replace(hardware, flops=like.flops, kernel_overhead=overhead)
    for name in ["memory_bandwidth", *seconds, *seconds]:  # every kernel depends on the first
        node = graph.producers[graph.outputs[name].name]
        ratio = kernel_seconds(hardware, gpu, node) / seconds[name]
        if hasattr(gpu, name):
            gpu = replace(gpu, **{name: getattr(gpu, name) * ratio})
        else:
            hardware = replace(hardware, **{name: getattr(hardware, name) * ratio})
    return replace(
        hardware,
        flops=hardware.flops * SUSTAINED,
        gpu=replace(gpu, attention_flops=gpu.attention_flops * SUSTAINED),
        software=Software(launch_cost=_launch_cost(group)),
    )


def _all_reduce_seconds(
    group: DeviceGroup, hardware: Hardware, axis: int, elements: int, products: int = 0
) -> float:
    """Along one axis of the mesh of hosts and their devices, while `products` MatMuls run."""
    b, mesh = Builder(), (hardware.hosts, hardware.devices_per_host)
    x = b.input("x", (elements,))
    box = _whole(x.value, mesh).box
    y = x.apply("AllReduce", axes=(axis,), reduction="sum", have=box, want=box)
    outputs = {"y": y}
    if products:
        square = b.input("a", (_OVERLAP_WIDTH, _OVERLAP_WIDTH))
        outputs = {f"product{number}": square @ square for number in range(products)}
        outputs["y"] = y.apply("Wait", x)
    load_replicated(group, b.finish(outputs), mesh)
    return min(summarize(group.time(_REPEATS)).steps) / hardware.devices_per_core


def _contention(group: DeviceGroup, hardware: Hardware) -> float:
    """Time an AllReduce between hosts and kernels that take as long, apart and together."""
    elements = int(np.clip(hardware.between_hosts.bandwidth * _OVERLAP_SECONDS / 4, _SMALL, _LARGE))
    comm = _all_reduce_seconds(group, hardware, 0, elements)
    products = int(np.clip(comm * hardware.flops / (2 * _OVERLAP_WIDTH**3), 1, _MOST_PRODUCTS))
    compute, both = (_all_reduce_seconds(group, hardware, 0, n, products) for n in (1, elements))
    return float(np.clip((both - max(comm, compute)) / min(comm, compute), 0, 1))


def _link(group: DeviceGroup, hardware: Hardware, axis: int) -> LinkSpeed:
    """Fit the cost model's formula for an AllReduce."""
    seconds = [_all_reduce_seconds(group, hardware, axis, n) for n in (_SMALL, _LARGE)]
    members, size = (hardware.hosts, hardware.devices_per_host)[axis], 4 * _LARGE
    moving = max(seconds[1] - seconds[0] - size / hardware.memory_bandwidth, seconds[1] / 4)
    return LinkSpeed(seconds[0] / (members - 1), 2 * size * (1 - 1 / members) / moving)


def _gpu_link(group: DeviceGroup, hardware: Hardware, axis: int, width: int) -> LinkSpeed:
    """Fit NCCL's formula to three sizes. Contention is not measured, but taken from a preset."""
    counts = width**2 // 16, width**2
    least, *longer = (_all_reduce_seconds(group, hardware, axis, n) for n in (_SMALL, *counts))
    members = (hardware.hosts, hardware.devices_per_host)[axis]
    sizes = 8 * (1 - 1 / members) * np.array(counts)
    moving = np.maximum(np.array(longer) - least, np.array(longer) / 4)
    linear, root = np.linalg.solve(np.stack([sizes, np.sqrt(sizes)], axis=1), moving).tolist()
    if min(linear, root) <= 0:
        linear, root = float(moving[1] / sizes[1]), 0.0
    steps = 2 * (members - 1 if axis else log2(members))
    launching = hardware.software.launch_cost + hardware.kernel_overhead
    like = preset(PRESETS[0])
    return replace(
        like.within_host if axis else like.between_hosts,
        latency=max(least - launching, least / 10) / steps,
        bandwidth=1 / linear,
        half_rate_bytes=(root / linear) ** 2,
    )


def layout_of(group: DeviceGroup) -> Hardware:
    """The group's shape, with default speeds. Unequal hosts count as the largest equal ones."""
    pool = group.pool
    per_host = int(np.gcd.reduce(list(Counter(pool.hosts).values())))
    return Hardware(
        hosts=pool.size // per_host,
        devices_per_host=per_host,
        memory=pool.memory,
        devices_per_core=pool.devices_per_core,
    )


def _with_links(hardware: Hardware, link: Callable[[int], LinkSpeed]) -> Hardware:
    if hardware.devices_per_host > 1:
        hardware = replace(hardware, within_host=link(1))
    return replace(hardware, between_hosts=link(0)) if hardware.hosts > 1 else hardware


def calibrate_gpus(group: DeviceGroup, width: int = _GPU_WIDTH) -> Hardware:
    """The figures of a preset. `width` is the size of the probes, a multiple of 128."""
    hardware = _gpu_kernels(group, layout_of(group), width)
    return _with_links(hardware, partial(_gpu_link, group, hardware, width=width))


def calibrate(group: DeviceGroup) -> Hardware:
    if group.pool.backend.has_gpus:
        return calibrate_gpus(group)
    hardware = _kernels(group, layout_of(group))
    hardware = _with_links(hardware, partial(_link, group, hardware))
    if hardware.hosts == 1:
        return hardware
    link = replace(hardware.between_hosts, contention=_contention(group, hardware))
    return replace(hardware, between_hosts=link)


def calibrate_cached(group: DeviceGroup, transport: str) -> Hardware:
    """One host is measured once a day. A network is measured each time: nothing identifies it."""
    pool, shape = group.pool, layout_of(group)
    if shape.hosts > 1:
        return calibrate(group)
    blas = [value for name, value in sorted(os.environ.items()) if name.startswith("OPENBLAS")]
    versions = VERSION, pool.backend, version(pool.backend.library)
    identity = repr((shape, pool.processor, pool.threads, transport, blas, versions, date.today()))
    name = f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.toml"
    with suppress(OptionError, OSError):
        return read_cluster(cache_folder() / name)
    hardware = calibrate(group)
    with suppress(OSError):
        text = format_cluster(hardware, f"Measured on {pool.processor}.")
        write_atomically(cache_folder() / name, text.encode())
    return hardware
