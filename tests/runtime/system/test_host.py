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
