"""What this machine offers."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that affinity and the cgroup's quota leave to this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if all((root / name).exists() for name in files):
            quota, period = " ".join((root / name).read_text() for name in files).split()
            if quota.isdigit():
                return max(1, min(cores, int(quota) // int(period)))
    return cores


def share_of_cores(number: int, shares: int) -> list[int]:
    """One of `shares` disjoint sets of cores. Empty if they cannot be had, or are not needed."""
    if shares == 1 or not hasattr(os, "sched_getaffinity"):
        return []
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // shares
    return cores[number * share : (number + 1) * share]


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


def _memory_limits() -> Iterator[int]:
    """Of this process's cgroup and of those above it. A container sees its own as the root."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # v2, v1
            group = Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # hidden, or "max"
                    yield int((_CGROUPS / controllers / each / name).read_text())


def total_memory() -> int:
    """The bytes that the machine and the cgroup's limit leave to this process."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_memory_limits()])
