import pytest

from runtime import host


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/a/b", {"a/memory.max": 4096, "a/b/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_memory_is_what_the_cgroup_allows(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert host.total_memory() == 4096
