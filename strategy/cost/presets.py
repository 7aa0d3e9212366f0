"""The GPUs and networks that a cluster can name instead of giving figures.

`experiments/fit_gpu.py` fits the kernels' and links' figures, and `experiments/fit_runs.py` the
few that only whole training steps show. docs/absent-hardware.md names the sources and the errors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from strategy.cost.hardware import Gpu, Hardware, LinkSpeed, Software

_GIB = 2**30
_CONTENTION = 0.25
"""NCCL's kernels take multiprocessors and memory bandwidth from those that they overlap."""


class Network(NamedTuple):
    """A kind of network between hosts, whatever the rate of its ports."""

    latency: float
    share: float
    """The part of a port's nominal rate that collectives reach."""
    half_rate_bytes: float

    def link(self, port: float) -> LinkSpeed:
        """`port` is the nominal bytes per second for each GPU."""
        return LinkSpeed(self.latency, port * self.share, _CONTENTION, self.half_rate_bytes)


NETWORKS = {
    "infiniband": Network(9.9e-6, 0.95, 4e6),
    "roce": Network(14.3e-6, 0.9, 4e6),
}
SUSTAINED = 0.9
"""The share of a short burst's arithmetic that a GPU keeps up within its power limit."""
FLASH2_ON_H100 = 0.61
"""The rate of FlashAttention-2 on an H100, relative to the preset's, which is that of cuDNN."""

_H100 = Hardware(
    flops=798e12 * SUSTAINED,
    memory=79 * _GIB,
    memory_bandwidth=3.07e12,
    kernel_overhead=3.8e-6,
    within_host=LinkSpeed(0.73e-6, 374e9, _CONTENTION, 9.1e6),
    gpu=Gpu(132, 50.7e12, 137e12, 619e12 * SUSTAINED, 1.48e12, peak_flops=989.4e12),
    software=Software(),
)
_A100 = Hardware(
    flops=260e12,
    memory=79 * _GIB,
    memory_bandwidth=1.87e12,
    kernel_overhead=3.8e-6,
    within_host=LinkSpeed(1.34e-6, 248e9, _CONTENTION, 14.1e6),
    gpu=Gpu(108, 18.5e12, 90e12, 200e12, 0.97e12, peak_flops=312e12),
    software=Software(),
)
_DEVICES = {
    "h100": (_H100, 400e9 / 8),
    "a100-80gb": (_A100, 200e9 / 8),
    "a100-40gb": (replace(_A100, memory=39 * _GIB, memory_bandwidth=1.42e12), 200e9 / 8),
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
    hardware, usual_port = _DEVICES[device]
    assert hardware.gpu
    return replace(
        hardware,
        hosts=hosts,
        devices_per_host=devices_per_host,
        between_hosts=NETWORKS[network].link(port or usual_port),
        gpu=replace(hardware.gpu, name=device),
    )
