"""The figures from which the cost model prices work."""

from __future__ import annotations

from dataclasses import dataclass

MAX_DEVICES = 16_384
MAX_NODES = 500_000
"""Operators in one step."""


@dataclass(frozen=True)
class LinkSpeed:
    latency: float
    """Seconds for an empty message."""
    bandwidth: float
    """Bytes per second that one device can receive."""
    contention: float | None = None
    """While a collective on this link overlaps with kernels, both take 1 + `contention` times as
    long. So at 0 the overlap is free, and at 1 it gains nothing. `Hardware` has the defaults."""


@dataclass(frozen=True)
class Hardware:
    """The defaults are roughly those of one core of an x86 server running numpy."""

    hosts: int = 1
    devices_per_host: int = 1
    flops: float = 100e9
    """Per second and device, in large matrix products."""
    memory: int | None = None
    """Bytes per device."""
    memory_bandwidth: float = 30e9
    """Bytes per second that one device reads and writes in elementwise kernels."""
    cache_bandwidth: float | None = None
    """The same within a fused kernel. Without it, fused intermediates are free, as on a GPU."""
    packing_bandwidth: float | None = None
    """How fast a matrix product gets through its operands besides multiplying them. Without it,
    they stream at `memory_bandwidth` while it multiplies."""
    kernel_overhead: float = 1e-6
    within_host: LinkSpeed = LinkSpeed(4e-6, 6e9)
    between_hosts: LinkSpeed = LinkSpeed(2e-3, 0.4e9)
    devices_per_core: float = 1.0
    """Above 1, devices take turns, and a step lasts as long as the work of all that share."""
    overlaps: bool = True
    """False for software that never computes while it communicates."""

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    def contention(self, between_hosts: bool) -> float:
        """That of one link. By default a collective within a host is the processor's own work, as
        it is over shared memory, and one between hosts mostly waits for the network."""
        link, default = (self.between_hosts, 0.2) if between_hosts else (self.within_host, 1.0)
        return default if link.contention is None else link.contention

    @property
    def gains_from_overlap(self) -> bool:
        links = [False] * (self.devices_per_host > 1) + [True] * (self.hosts > 1)
        return self.overlaps and any(self.contention(link) < 1 for link in links)
