"""A lack of memory or disk ends in a message, and before any work where it can be foreseen."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import shardtune
from shardtune.models import memory_needs
from tests.support.cli import refusal

SMALL = {"batch": 4, "width": 4, "hidden": 8, "layers": 1}


def exhaust(*_, **__):
    np.empty(1 << 60, np.uint8)


def test_a_failed_allocation_in_a_search_gets_a_message(tmp_path, monkeypatch, no_devices):
    monkeypatch.setattr("shardtune.trials.reference.evaluate_streaming", exhaust)
    with pytest.raises(shardtune.Error, match=r"ran out of memory \(Unable to allocate") as raised:
        shardtune.search("mlp", 2, out=tmp_path, dims=SMALL)
    assert isinstance(raised.value, MemoryError)


def test_a_failed_allocation_elsewhere_gets_a_message(tmp_path, monkeypatch, on_threads):
    run = shardtune.search("mlp", 2, out=tmp_path, dims=SMALL, predict_only=True, trials=1)
    monkeypatch.setattr("shardtune.storage.runs.reader.RunFolder.plan", exhaust)
    with pytest.raises(shardtune.Error, match="ran out of memory"):
        run.execute({"x": np.ones((4, 4))})
    assert "ran out of memory" in refusal(
        "export", tmp_path, "--to", "jax", "--output", tmp_path / "plan.json"
    )


def gibibytes(count, combine):
    """A model that makes `count` tensors of 1 GiB from one input, and sums what they combine to."""
    b = shardtune.Builder()
    x = b.input("x", (1 << 14, 1)) * b.input("row", (1, 1 << 14))
    return b.finish({"y": combine(x, range(2, count + 2)).sum()})


def all_at_once(x, factors):
    return sum([(x * factor).transpose((1, 0)) for factor in factors])


def one_by_one(x, factors):
    return sum((x * factor).transpose((1, 0)) for factor in factors)


def test_a_lack_of_disk_is_refused_at_once(tmp_path, monkeypatch, no_devices):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=16 << 30))
    with pytest.raises(shardtune.OptionError, match=r"needs 4\d.* of disk.* has 1\d.*TMPDIR"):
        shardtune.search(gibibytes(40, all_at_once), 2, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ({"width": 1 << 16, "hidden": 1 << 17}, "alone takes"),
        ({"width": 1 << 14, "hidden": 1 << 14, "layers": 9}, "the weights take.*--address"),
    ],
)
def test_what_this_machine_cannot_hold_is_refused(dims, cause, tmp_path, monkeypatch, no_devices):
    monkeypatch.setattr(memory_needs, "total_memory", lambda: 16 << 30)
    monkeypatch.setattr("shardtune.training.devices.joins_a_cluster", lambda _: False)
    with pytest.raises(shardtune.OptionError, match=cause):
        shardtune.search("mlp", 2, out=tmp_path, dims=SMALL | dims)


def test_activations_count_only_while_they_are_needed():
    peaks = [
        memory_needs.peak_activation_bytes(gibibytes(40, way)) for way in (all_at_once, one_by_one)
    ]
    assert [peak >> 30 for peak in peaks] == [41, 4]
