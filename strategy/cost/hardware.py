"""The figures from which the cost model prices work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

MAX_DEVICES = 16_384
MAX_NODES = 500_000
"""Operators in one step."""
MAX_STAGES = 256
MAX_MICRO_BATCHES = 4096
MAX_CHUNK_RUNS = 131_072
"""A step's micro-batches times its pipeline's chunks. The simulator plays each such run."""
USABLE_SHARE = 0.9
"""The share of a device's memory that predicted plans fill by default. The rest is for what they
leave out: the allocator's fragments, and the buffers of the driver and of collectives."""


@dataclass(frozen=True)
class LinkSpeed:
    latency: float
    """Seconds for an empty message."""
    bandwidth: float
    """Bytes per second that one device can receive."""
    contention: float | None = None
    """While a collective on this link overlaps with kernels, both take 1 + `contention` times as
    long. So at 0 the overlap is free, and at 1 it gains nothing. `Hardware` has the defaults."""
    half_rate_bytes: float = 0.0
    """Between GPUs, the size of a collective that reaches half of that bandwidth."""


@dataclass(frozen=True)
class Gpu:
    """What a GPU has beside the figures of any device. `gpu_kernels.py` prices with these."""

    multiprocessors: int
    float32_flops: float
    """Per second, in products that use no tensor cores."""
    unaligned_flops: float
    """Per second, in 16-bit products whose rows are not multiples of 16 bytes."""
    attention_flops: float
    """Per second, in 16-bit attention over long sequences, with heads of size 128."""
    indexed_bandwidth: float
    """Bytes per second in elementwise kernels that convert, broadcast or rearrange. Their time
    goes by elements, each of which counts as 4 bytes."""
    peak_flops: float | None = None
    """The datasheet's dense 16-bit rate, on which utilisation (MFU) is based."""
    name: str = ""
    """The preset that the figures come from, if any."""
    time_error: float | None = None
    """The preset's mean relative error in step time, on published runs left out of its fit."""
    memory_error: float | None = None
    """Its median relative error in peak memory, on such runs."""


@dataclass(frozen=True)
class Software:
    """How another framework on the GPUs runs a job. With every switch off, it is shardtune."""

    fused_kernels: bool = False
    """Runs of elementwise work are one kernel each, as with `torch.compile` or in Megatron."""
    tensor_overlap: bool = False
    """A product and the collective on its activations run in pieces, and so overlap each other."""
    recomputes_whole_layers: bool = False
    """A recomputed layer runs to its end, as in Megatron. PyTorch stops at the last saved value."""
    narrow_gradients: bool = False
    """Gradients that were summed in float32 are reduced between devices in 16 bits."""
    keeps_gathered_activations: bool = False
    """Under sequence parallelism, a product's gathered operand is saved for the backward pass, as
    autograd does. Megatron and shardtune's own jobs gather it again."""
    plain_modules: bool = False
    """The model runs as PyTorch's own modules: a linear layer adds its bias inside the product,
    the loss stores log-probabilities, and 16-bit gradients stay until the backward pass ends."""
    static_buffers: bool = False
    """The float32 gradients and the rounded weights are allocated once, as in Megatron."""
    sends_tokens_once: bool = False
    """A token goes once to each host and device that has some of its experts, as in DeepEP."""
    launch_cost: float = 10e-6
    """Seconds of the host's time for each kernel. The host runs ahead of the device."""

    @property
    def is_shardtune(self) -> bool:
        return self == Software(launch_cost=self.launch_cost)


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
    gpu: Gpu | None = None
    """With this, the devices are GPUs, and `flops` is the rate of 16-bit products."""
    software: Software = Software()
    """Only GPUs are priced by it."""
    nvlink_domain: int | None = None
    """The devices that the link `within_host` joins, if those are more than a host has."""

    @cached_property
    def devices_per_domain(self) -> int:
        """The consecutive ranks that `within_host` joins. Prices treat these as one host.

        A job that needs several domains takes equal parts of them, as 128 GPUs take 64 of 72.
        """
        hosts = max(1, (self.nvlink_domain or 0) // self.devices_per_host)
        if self.hosts <= hosts:
            return self.devices
        even = (count for count in range(hosts, hosts // 2, -1) if self.hosts % count == 0)
        return next(even, hosts) * self.devices_per_host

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
        near = self.devices_per_domain
        links = ([False] if near > 1 else []) + ([True] if self.devices > near else [])
        return self.overlaps and any(self.contention(link) < 1 for link in links)
