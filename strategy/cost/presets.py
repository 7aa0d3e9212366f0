"""The GPUs and networks that a cluster can name instead of giving figures.

`experiments/accuracy/fit_gpu.py` and `fit_newer_gpus.py` fit the kernels' and links' figures, and
`fit_runs.py` the few that only whole training steps show. docs/reference/accuracy.md
names the sources and the errors.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from strategy.cost.hardware import Gpu, Hardware, LinkSpeed, Software

_GIB = 2**30

SUSTAINED = 0.88
"""The share of a short burst's arithmetic that an H100 keeps up within its power limit."""
B200_SUSTAINED = 0.68
"""The same for a B200. A GB200 has more power and liquid cooling, and is given the H100's."""
B200_ATTENTION = 1000e12
"""What attention keeps up in training on a B200. The timed kernels were an inference engine's. A
free fit puts it above the rate of large products, which cannot be, so it is held below that."""
A100_FLOPS = 240e12
"""What large products keep up on an A100."""
LAUNCH_COST = 40e-6
"""The host's seconds for each kernel, with Python and autograd."""
CONTENTION = 0.5
"""NCCL's kernels take multiprocessors and memory bandwidth from those that they overlap."""
BUSY_NETWORK = 0.88
"""The share of a benchmark's bandwidth that is left while all hosts of a job communicate."""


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


class _Datasheet(NamedTuple):
    multiprocessors: int
    peak_flops: float
    """Dense, in 16 bits with float32 accumulation."""
    float32_flops: float
    gib: float
    """What PyTorch sees."""
    memory_bandwidth: float


def _scaled(sheet: _Datasheet, flops: float, attention: float, link: LinkSpeed) -> Hardware:
    """A GPU with these sustained rates, whose other kernels reach the shares of the datasheet's
    figures that they do on an H100."""
    h100, streaming = _h100(), sheet.memory_bandwidth / 3.35e12
    assert h100.gpu
    gpu = Gpu(
        sheet.multiprocessors,
        h100.gpu.float32_flops * sheet.float32_flops / 67e12,
        h100.gpu.unaligned_flops * min(1, flops / h100.flops),
        attention,
        h100.gpu.indexed_bandwidth * min(streaming, sheet.multiprocessors / 132),
        peak_flops=sheet.peak_flops,
    )
    memory, bandwidth = int(sheet.gib * _GIB), h100.memory_bandwidth * streaming
    return replace(
        h100, flops=flops, within_host=link, gpu=gpu, memory=memory, memory_bandwidth=bandwidth
    )


def _h200() -> Hardware:
    sheet = _Datasheet(132, 989.4e12, 67e12, 139.8, 4.8e12)
    link = LinkSpeed(0.77e-6, 363e9, CONTENTION, 5.8e6)
    return _scaled(sheet, 783e12 * SUSTAINED, 628e12 * SUSTAINED, link)


def _b200() -> Hardware:
    sheet = _Datasheet(148, 2250e12, 75e12, 178.4, 7.7e12)
    link = LinkSpeed(1.59e-6, 721e9, CONTENTION, 27.2e6)
    return _scaled(sheet, 1488e12 * B200_SUSTAINED, B200_ATTENTION, link)


def _gb200() -> Hardware:
    sheet = _Datasheet(152, 2500e12, 80e12, 184.0, 8e12)
    link = LinkSpeed(2.23e-6, 672e9, CONTENTION, 25e6)
    gpu = _scaled(sheet, 1635e12 * SUSTAINED, B200_ATTENTION * 851 / 770, link)
    return replace(gpu, nvlink_domain=72)


def _pcie(port: float) -> LinkSpeed:
    """From two L40S on PCIe 4. More GPUs may share a slower bridge, which is not modelled."""
    return LinkSpeed(4.8e-6, 0.65 * port, CONTENTION, 23e3)


def _l40s() -> Hardware:
    sheet = _Datasheet(142, 362e12, 91.6e12, 44.5, 864e9)
    return _scaled(sheet, 212e12 * SUSTAINED, 199e12 * SUSTAINED, _pcie(32e9))


def _untimed(sheet: _Datasheet, share: float, port: float = 32e9) -> Callable[[], Hardware]:
    """A card that keeps up `share` of its peak in products, with attention in the L40S's ratio."""
    flops = sheet.peak_flops * share
    return lambda: _scaled(sheet, flops, flops * _ATTENTION_ON_CARDS, _pcie(port))


class _Device(NamedTuple):
    make: Callable[[], Hardware]
    port: float
    """The bytes per second of the network port that each GPU usually has."""
    evidence: str
    """How far the figures have been checked, if not against whole training runs."""
    time_error: float | None = None
    memory_error: float | None = None
    """As `Gpu` defines them. docs/reference/accuracy.md has the runs."""
    per_host: int = 8


_KERNELS = "is fitted to kernel times, and has not been compared with a whole training run"
_ONE_MODEL = "is fitted to kernel times, and has been compared with runs of only one dense model"
_DATASHEET = "is worked out from a data sheet, and has not been compared with any measurement"
_ATTENTION_ON_CARDS = 199 / 212
_POWER_BOUND, _RATE_BOUND = 212 * SUSTAINED / 362, A100_FLOPS / 312e12
"""The share of its peak that a card is taken to keep up: the L40S's if it has little power for
that peak, and otherwise the A100's."""
_DEVICES = {
    "h100": _Device(_h100, 400e9 / 8, "", 0.1),
    "a100-80gb": _Device(_a100, 200e9 / 8, "", 0.08),
    "a100-40gb": _Device(_small_a100, 200e9 / 8, "", 0.08),
    "h200": _Device(_h200, 400e9 / 8, _KERNELS),
    "b200": _Device(_b200, 400e9 / 8, "", 0.05, 0.03),
    "gb200": _Device(_gb200, 400e9 / 8, _ONE_MODEL, per_host=4),
    "l40s": _Device(_l40s, 50e9 / 8, _KERNELS),
    "l4": _Device(
        _untimed(_Datasheet(58, 121e12, 30.3e12, 22.0, 300e9), _POWER_BOUND), 12.5e9 / 8, _DATASHEET
    ),
    "a10g": _Device(
        _untimed(_Datasheet(80, 70e12, 35e12, 22.1, 600e9), _RATE_BOUND), 12.5e9 / 8, _DATASHEET
    ),
    "rtx4090": _Device(
        _untimed(_Datasheet(128, 165e12, 82.6e12, 24.0, 1008e9), _RATE_BOUND),
        12.5e9 / 8,
        _DATASHEET,
    ),
    "rtx5090": _Device(
        _untimed(_Datasheet(170, 209.5e12, 104.8e12, 31.4, 1792e9), _RATE_BOUND, 64e9),
        12.5e9 / 8,
        _DATASHEET,
    ),
}
PRESETS = tuple(_DEVICES)


def usual_devices_per_host(device: str) -> int:
    return _DEVICES[device].per_host


def evidence_for(device: str) -> str:
    """For a preset that has no known error, the rest of a sentence that says what it rests on."""
    return _DEVICES[device].evidence if device in _DEVICES else ""


_VARIANTS = {
    r"\bH[18]00 PCIe": (114, 756e12),
    r"\bH[12]00 NVL": (132, 835.5e12),
}
"""The multiprocessors and the dense 16-bit rate of GPUs that are named like a faster preset."""
_USUAL_MULTIPROCESSORS = 128
"""For a GPU that is not known. The count matters only to products too small to fill it."""


def datasheet_of(name: str) -> tuple[int, float | None]:
    """The two figures that calibration does not measure, by the driver's name for a GPU."""
    unknown = _USUAL_MULTIPROCESSORS, None
    words = re.split(r"[ -]", name.lower().replace("rtx ", "rtx"))
    if "mig" in words or "laptop" in words:
        return unknown
    for pattern, figures in _VARIANTS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return figures
    gpu = next((preset(each).gpu for each in PRESETS if each.split("-")[0] in words), None)
    return (gpu.multiprocessors, gpu.peak_flops) if gpu else unknown


def preset(
    device: str,
    hosts: int = 1,
    devices_per_host: int | None = None,
    network: str = "infiniband",
    port: float | None = None,
) -> Hardware:
    """A cluster of these GPUs, with NVLink or else PCIe within each host."""
    known = _DEVICES[device]
    hardware = known.make()
    assert hardware.gpu
    return replace(
        hardware,
        hosts=hosts,
        devices_per_host=devices_per_host or known.per_host,
        between_hosts=NETWORKS[network].link(port or known.port),
        gpu=replace(
            hardware.gpu, name=device, time_error=known.time_error, memory_error=known.memory_error
        ),
        software=Software(launch_cost=LAUNCH_COST),
    )
