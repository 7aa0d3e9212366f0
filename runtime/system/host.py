"""What this machine offers."""

from __future__ import annotations

import os
import platform
import re
import resource
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_NOT_RECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")
"""Keys of `memory.stat`: two of cgroup version 2, and two of version 1."""
_USABLE_SHARE = 0.9
"""Of the free memory. Ray kills workers when a host is 95% full, and peaks are only predicted."""
_BESIDE_A_JOB = 128 << 20
"""Bytes for BLAS's buffers, and for the blocks in which a device reads, compares and saves."""


def usable_cores() -> int:
    """The cores that affinity and the cgroup's quota leave to this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for _, (quota, period) in _limits(
        "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    ):
        cores = min(cores, max(1, quota // period))
    return cores


def share_of_cores(pool: int, pools: int, rank: int = 0, devices: int = 1) -> list[int]:
    """The logical CPUs for device `rank` of `devices`, in pool number `pool` of `pools`.

    The machine is divided among the pools, and then a pool's part among its devices.
    """
    if not hasattr(os, "sched_getaffinity"):
        return []
    of_pool = _part(_physical_cores(os.sched_getaffinity(0)), pool, pools)
    return [cpu for core in _part(of_pool, rank, devices) for cpu in core]


def _part(cores: list[list[int]], number: int, parts: int) -> list[list[int]]:
    """One of `parts` parts. It has whole cores if possible, since hyperthreads slow each other.

    With too few cores a part is one hyperthread, and with too few of those it is everything.
    """
    if each := len(cores) // parts:
        return cores[number * each : (number + 1) * each]
    hyperthreads = [cpu for turn in zip_longest(*cores) for cpu in turn if cpu is not None]
    return [[hyperthreads[number]]] if parts <= len(hyperthreads) else cores


def _physical_cores(cpus: Collection[int]) -> list[list[int]]:
    """These logical CPUs grouped by core, socket by socket. Without sysfs each is its own core."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        topology = _CPUS / f"cpu{cpu}" / "topology"
        try:
            socket = int((topology / "physical_package_id").read_text())
            first = int(re.split("[,-]", (topology / "thread_siblings_list").read_text())[0])
        except OSError:
            socket, first = 0, cpu
        cores.setdefault((socket, first), []).append(cpu)
    return [cores[place] for place in sorted(cores)]


def pin_to(cores: Collection[int]) -> None:
    """Keep every thread of this process on these cores. Threads that start later inherit that."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of our cgroup and of those above it, and whether each is of version 1.

    A container sees its own cgroup as the root.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from ((root / each, bool(controllers)) for each in (group, *group.parents))


def _limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[tuple[Path, list[int]]]:
    """Each of our cgroups in which these files set a limit, and the numbers in them."""
    for folder, is_v1 in _cgroups(controller):
        with suppress(OSError):  # hidden
            words = " ".join((folder / name).read_text() for name in (v1 if is_v1 else v2)).split()
            if words[0].isdigit():  # not "max" or -1
                yield folder, list(map(int, words))


def _memory_limits() -> dict[Path, int]:
    found = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return {folder: limit for folder, [limit] in found}


def total_memory() -> int:
    """The bytes that the machine and the cgroup's limit leave to this process."""
    return min(
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_memory_limits().values()]
    )


def free_memory() -> int:
    """What is not in use of those bytes. Cached files count as free, since they can be dropped."""
    left = (limit - _used_in(folder) for folder, limit in _memory_limits().items())
    return max(0, min([psutil.virtual_memory().available, *left]))


def room_in(free: int) -> int:
    """The bytes that a job may take on a device that has this many free."""
    return max(1, int(_USABLE_SHARE * free) - _BESIDE_A_JOB)


def _used_in(cgroup: Path) -> int:
    with suppress(OSError):
        lines = map(str.split, (cgroup / "memory.stat").read_text().splitlines())
        return sum(int(line[1]) for line in lines if line[0] in _NOT_RECLAIMABLE)
    return 0


def process_allowance() -> int:
    """The bytes that `ulimit -d` and `ulimit -v` let this process take beyond what it has."""
    used = psutil.Process().memory_info()
    uses = {resource.RLIMIT_DATA: getattr(used, "data", 0), resource.RLIMIT_AS: used.vms}
    caps = ((resource.getrlimit(kind)[0], size) for kind, size in uses.items())
    left = (max(0, cap - size) for cap, size in caps if cap != resource.RLIM_INFINITY)
    return min(left, default=sys.maxsize)
