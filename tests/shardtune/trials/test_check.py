"""Faults that leave the largest values right must still make a plan a mismatch."""

from dataclasses import replace

import numpy as np
import pytest

import shardtune
from runtime.collectives import flat as collectives
from runtime.execution import executor
from runtime.execution.device import Device

pytestmark = pytest.mark.usefixtures("on_threads")


@pytest.fixture
def split_trial(tmp_path):
    """The row of a graph's data-parallel plan on two devices."""

    def search(graph, inputs, **options):
        run = shardtune.search(graph, 2, out=tmp_path, inputs=inputs, trials=2, **options)
        assert list(run.results["origin"]) == ["single", "data_parallel"]
        assert run.results["status"][0] == "ok"
        return run.results.iloc[1]

    return search


@pytest.mark.parametrize(("large", "dtype"), [(50000, "int64"), (-3.4e38, "float32")])
def test_a_large_value_hides_no_error(large, dtype, split_trial, monkeypatch):
    def off_by_four(node, x, out, *arguments):
        planned = collectives.schedule(node, x, out, *arguments)
        planned.calls.append(lambda: np.add(out, 4, out=out, where=out == 17))
        return planned

    monkeypatch.setattr(executor, "schedule", off_by_four)
    b = shardtune.Builder()
    graph = b.finish({"y": b.input("x", (2, 2)).sum([0]).cast(dtype)})
    assert split_trial(graph, {"x": np.float32([[large, 10], [0, 7]])})["status"] == "mismatch"


def test_an_overflow_is_not_excused_by_float64(split_trial):
    x = np.float32([-3e38, 0, 3e38, 3e38])  # the second half overflows alone
    b = shardtune.Builder()
    row = split_trial(b.finish({"y": b.input("x", (4,)).sum()}), {"x": x})
    assert row["status"] == "mismatch"
    assert "output 'y' differs from the unsharded model's in a NaN or an infinity" in row["error"]


def spoil_after_the_step(monkeypatch, name, amount):
    """The second device is left with an error in the last element of a weight."""
    record = Device.record

    def spoiling(device, *arguments):
        record(device, *arguments)
        if device._endpoint.rank == 1:
            device.state([name])[name].flat[-1] += amount

    monkeypatch.setattr(Device, "record", spoiling)


@pytest.mark.parametrize("passes", [[], ["shard-optimizer"]])
@pytest.mark.parametrize("name", ["w", "w/m", "w/v", "optimizer/beta1_power"])
def test_every_block_and_copy_of_an_update_is_checked(name, passes, split_trial, monkeypatch):
    monkeypatch.setattr("shardtune.trials.comparing._BLOCK_ELEMENTS", 5)
    spoil_after_the_step(monkeypatch, name, 1e-3)
    b = shardtune.Builder()
    graph = b.finish({"y": (b.input("x", (4, 6)) @ b.weight("w", (6, 4))).apply("Tanh").mean()})
    row = split_trial(graph, None, train=True, optimizer="adam", with_passes=passes)
    assert row["status"] == "mismatch"
    assert f"the update of '{name}'" in row["error"]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("fault", [0, 1])
def test_state_that_the_forward_pass_changes_is_checked(train, fault, split_trial, monkeypatch):
    b = shardtune.Builder()
    x, seen = b.input("x", (4, 3)), b.state("seen", (1, 3), "float32", 0.0)
    total = seen + x.sum([0])
    graph = b.finish({"y": (x * b.weight("w", np.float32([1, 2, 3]))).mean(), "total": total})
    graph = replace(graph, outputs={"y": graph.outputs["y"]}, updates={"seen": total.value})
    spoil_after_the_step(monkeypatch, "seen", fault)
    row = split_trial(graph, {"x": np.arange(12, dtype="f").reshape(4, 3)}, train=train)
    assert row["status"] == ("mismatch" if fault else "ok")
    assert not fault or "the update of 'seen'" in row["error"]
