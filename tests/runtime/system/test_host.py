import resource

import pytest

from runtime.system import host


def pretend(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/a/b", {"a/memory.max": 4096, "a/b/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_memory_is_what_the_cgroup_allows(own, files, tmp_path, monkeypatch):
    pretend(own, files, tmp_path, monkeypatch)
    assert host.total_memory() == 4096


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_are_what_the_cgroup_allows(own, files, cores, tmp_path, monkeypatch):
    pretend(own, files, tmp_path, monkeypatch)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert host.usable_cores() == cores


SIBLINGS = {
    "adjacent": ["0-1", "0-1", "2-3", "2-3", "4-5", "4-5", "6-7", "6-7"],
    "apart": ["0,4", "1,5", "2,6", "3,7"] * 2,
    "unknown": [],
}


@pytest.mark.parametrize(
    ("siblings", "allowed", "pools", "devices", "expected"),
    [
        ("apart", range(8), 1, 2, [{0, 4, 1, 5}, {2, 6, 3, 7}]),
        ("apart", range(8), 2, 2, [{0, 4}, {1, 5}, {2, 6}, {3, 7}]),
        ("apart", [0, 1, 4], 1, 2, [{0, 4}, {1}]),
        ("adjacent", range(8), 1, 3, [{0, 1}, {2, 3}, {4, 5}]),
        ("adjacent", range(8), 1, 5, [{0}, {2}, {4}, {6}, {1}]),
        ("adjacent", range(8), 2, 3, [{0}, {2}, {1}, {4}, {6}, {5}]),
        ("apart", [0, 1, 4, 5], 2, 3, [{0, 4}] * 3 + [{1, 5}] * 3),
        ("unknown", range(4), 1, 2, [{0, 1}, {2, 3}]),
    ],
)
def test_devices_get_whole_cores_before_they_share_one(
    siblings, allowed, pools, devices, expected, tmp_path, monkeypatch
):
    files = {}
    for cpu, text in enumerate(SIBLINGS[siblings]):
        files[f"cpu{cpu}/topology/thread_siblings_list"] = text
        files[f"cpu{cpu}/topology/physical_package_id"] = 0
    pretend("", files, tmp_path, monkeypatch)
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    places = [(pool, pools, rank, devices) for pool in range(pools) for rank in range(devices)]
    assert [set(host.share_of_cores(*place)) for place in places] == expected


def test_cached_files_count_as_free_memory(tmp_path, monkeypatch):
    files = {"a/memory.max": 4096, "a/memory.stat": "anon 1000\nfile 3000\nshmem 96"}
    pretend("0::/a", files, tmp_path, monkeypatch)
    assert host.free_memory() == 3000


def test_a_cap_on_the_process_leaves_what_it_does_not_use_yet(monkeypatch):
    caps = {resource.RLIMIT_DATA: 1 << 40, resource.RLIMIT_AS: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (caps[kind], caps[kind]))
    assert 1 << 39 < host.process_allowance() < 1 << 40
