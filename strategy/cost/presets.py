"""The GPUs and networks that a cluster can name instead of giving figures.

`experiments/accuracy/fit_gpu.py` fits the kernels' and links' figures, and
`experiments/accuracy/fit_runs.py` the few that only whole training steps show. docs/gpu-accuracy.md
names the sources and the errors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from strategy.cost.hardware import Gpu, Hardware, LinkSpeed, Software

_GIB = 2**30

SUSTAINED = 0.88
"""The share of a short burst's arithmetic that an H100 keeps up within its power limit."""
A100_FLOPS = 240e12
"""What large products keep up on an A100."""
LAUNCH_COST = 40e-6
"""The host's seconds for each kernel, with Python and autograd."""
CONTENTION = 0.5
"""NCCL's kernels take multiprocessors and memory bandwidth from those that they overlap."""
BUSY_NETWORK = 0.88
"""The share of a benchmark's bandwidth that is left while all hosts of a job communicate."""

TIME_ERROR, MEMORY_ERROR = 0.09, 0.1
"""See `Gpu.time_error` and `Gpu.memory_error`."""


class Network(NamedTuple):
    """A kind of network between hosts, whatever the rate of its ports."""

    latency: float
    share: float
    """The part of a port's nominal rate that a benchmark of collectives reaches."""
    half_rate_bytes: float

    def link(self, port: float) -> LinkSpeed:
        """`port` is the nominal bytes per second for each GPU."""
        bandwidth = port * self.share * BUSY_NETWORK
        return LinkSpeed(self.latency, bandwidth, CONTENTION, self.half_rate_bytes)


NETWORKS = {
    "infiniband": Network(9.9e-6, 0.95, 4e6),
    "roce": Network(14.3e-6, 0.9, 4e6),
}


def _h100() -> Hardware:
    return Hardware(
        flops=798e12 * SUSTAINED,
        memory=79 * _GIB,
        memory_bandwidth=3.07e12,
        kernel_overhead=3.8e-6,
        within_host=LinkSpeed(0.73e-6, 374e9, CONTENTION, 9.1e6),
        gpu=Gpu(132, 50.7e12, 137e12, 619e12 * SUSTAINED, 1.48e12, peak_flops=989.4e12),
    )


def _a100() -> Hardware:
    """No kernel was timed on one. Attention has the rate that FlashAttention-2's authors report,
    and the other kernels reach the shares of the datasheet's figures that they do on an H100."""
    return Hardware(
        flops=A100_FLOPS,
        memory=79 * _GIB,
        memory_bandwidth=1.87e12,
        kernel_overhead=3.8e-6,
        within_host=LinkSpeed(1.34e-6, 248e9, CONTENTION, 14.1e6),
        gpu=Gpu(108, 18.5e12, 90e12, 220e12, 0.97e12, peak_flops=312e12),
    )


def _small_a100() -> Hardware:
    return replace(_a100(), memory=39 * _GIB, memory_bandwidth=1.42e12)


_DEVICES = {
    "h100": (_h100, 400e9 / 8),
    "a100-80gb": (_a100, 200e9 / 8),
    "a100-40gb": (_small_a100, 200e9 / 8),
}
"""Each device, and the bytes per second of the port that each GPU usually has."""
PRESETS = tuple(_DEVICES)
USUAL_DEVICES_PER_HOST = 8


def preset(
    device: str,
    hosts: int = 1,
    devices_per_host: int = USUAL_DEVICES_PER_HOST,
    network: str = "infiniband",
    port: float | None = None,
) -> Hardware:
    """A cluster of these GPUs, with NVLink within each host."""
    make, usual_port = _DEVICES[device]
    hardware = make()
    assert hardware.gpu
    return replace(
        hardware,
        hosts=hosts,
        devices_per_host=devices_per_host,
        between_hosts=NETWORKS[network].link(port or usual_port),
        gpu=replace(hardware.gpu, name=device, time_error=TIME_ERROR, memory_error=MEMORY_ERROR),
        software=Software(launch_cost=LAUNCH_COST),
    )
