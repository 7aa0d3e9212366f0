"""What this machine offers."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """The cores that affinity and the cgroup's quota leave to this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for quota, period in _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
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


def _limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files of our cgroup, and of those above it, wherever a limit is set.

    A container sees its own cgroup as the root.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (_CGROUPS / controller, v1) if controllers else (_CGROUPS, v2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            with suppress(OSError):  # hidden
                words = " ".join((root / each / name).read_text() for name in names).split()
                if words[0].isdigit():  # not "max" or -1
                    yield list(map(int, words))


def total_memory() -> int:
    """The bytes that the machine and the cgroup's limit leave to this process."""
    limits = (limit for [limit] in _limits("memory", ["memory.max"], ["memory.limit_in_bytes"]))
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])
