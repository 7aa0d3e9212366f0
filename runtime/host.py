"""What this machine offers."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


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


def cores_of_lane(lane: int, lanes: int) -> list[int]:
    """One of `lanes` disjoint sets of cores. Empty if they cannot be had, or are not needed."""
    if lanes == 1 or not hasattr(os, "sched_getaffinity"):
        return []
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // lanes
    return cores[lane * share : (lane + 1) * share]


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


def total_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
