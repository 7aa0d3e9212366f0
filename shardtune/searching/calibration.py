"""Times kernels and collectives on the real devices, for the cost model."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import date
from importlib.metadata import version

import numpy as np

from opgraph.build.builder import Builder
from opgraph.errors import OptionError
from opgraph.inputs import make_up
from opgraph.ir.graph import Graph, Value
from opgraph.ir.program import Program
from opgraph.ops.record import nbytes
from passes.program.fuse_kernels import fuse_kernels
from runtime.group import DeviceGroup, summarize
from shardtune.common.cache import cache_folder
from shardtune.common.files import write_atomically
from shardtune.options.cluster_file import format_cluster, read_cluster
from shardtune.version import VERSION
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.layouts.layout import Layout, Mesh

_REPEATS = 7
"""The quickest counts: a disturbance only ever slows a probe, and trials correct the rest."""
_SMALL, _LARGE = 256, 1 << 20
"""Elements in the two messages that give a link's latency and bandwidth."""
_GPU_SCALE = 4
"""By how much each size of a probe grows on a GPU, to fill it and to overflow its cache."""


def _whole(value: Value, mesh: Mesh) -> Layout:
    return Layout.replicated(mesh, tuple((dim,) for dim in value.shape))


def load_replicated(group: DeviceGroup, graph: Graph, mesh: Mesh) -> None:
    """Load a graph of which every device runs all."""
    arguments = {value.name: _whole(value, mesh).box for value in graph.arguments}
    outputs = {name: _whole(value, mesh).box for name, value in graph.outputs.items()}
    group.load(Program(mesh, graph, arguments, outputs, {}), {})
    group.feed(make_up(graph), {})
    group.time(2)


def _kernels(group: DeviceGroup, hardware: Hardware) -> Hardware:
    """As many devices as have a core run the probes together, since they share the memory bus."""
    b, backend = Builder(), group.pool.backend
    scale = _GPU_SCALE if backend.has_gpus else 1
    square, thin, wide = (
        b.input("a", (768 * scale, 768 * scale)),
        b.input("b", (8, 2048 * scale)),
        b.input("c", (2048 * scale, 2048 * scale)),
    )
    chain = wide
    for _ in range(8):
        chain = chain * wide
    outputs = {"square": square @ square, "thin": thin @ wide, "chain": chain}
    with b.scope("plain", basic=True):
        outputs |= {"add": wide + chain, "tiny": -b.input("d", (1,))}
    graph = fuse_kernels(b.finish(outputs)) if backend.library == "numpy" else b.finish(outputs)
    load_replicated(group, graph, (max(1, round(hardware.devices / hardware.devices_per_core)),))
    runs = [[each.node_seconds for each in group.profile()] for _ in range(_REPEATS)]
    times = dict(
        zip((n.outputs[0] for n in graph.nodes), np.min(runs, axis=0).mean(axis=0), strict=True)
    )
    seconds = {name: float(times[value]) for name, value in graph.outputs.items()}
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
    measured = replace(measured, cache_bandwidth=None, kernel_overhead=seconds["tiny"])
    if backend.has_gpus:  # a GPU streams a product's operands while it multiplies
        return replace(measured, flops=flops / seconds["square"], packing_bandwidth=None)
    return measured


def _link(group: DeviceGroup, hardware: Hardware, axis: int) -> LinkSpeed:
    """Fit the cost model's formula for an AllReduce along one axis of the hosts x devices mesh."""
    mesh = (hardware.hosts, hardware.devices_per_host)
    seconds, large = [], _LARGE * (_GPU_SCALE**2 if group.pool.backend.has_gpus else 1)
    for elements in (_SMALL, large):
        b = Builder()
        x = b.input("x", (elements,))
        box = _whole(x.value, mesh).box
        y = x.apply("AllReduce", axes=(axis,), reduction="sum", have=box, want=box)
        load_replicated(group, b.finish({"y": y}), mesh)
        seconds.append(min(summarize(group.time(_REPEATS)).steps) / hardware.devices_per_core)
    members, size = mesh[axis], 4 * large
    moving = max(seconds[1] - seconds[0] - size / hardware.memory_bandwidth, seconds[1] / 4)
    return LinkSpeed(seconds[0] / (members - 1), 2 * size * (1 - 1 / members) / moving)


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


def calibrate(group: DeviceGroup) -> Hardware:
    hardware = _kernels(group, layout_of(group))
    if hardware.devices_per_host > 1:
        hardware = replace(hardware, within_host=_link(group, hardware, 1))
    if hardware.hosts > 1:
        hardware = replace(hardware, between_hosts=_link(group, hardware, 0))
    return hardware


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
