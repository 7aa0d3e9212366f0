"""Whatever a generator of batches does with the run, training goes on as if it had not."""

import numpy as np
import pytest

import shardtune
from runtime.group import DeviceFault, DeviceGroup
from shardtune.training import devices
from tests.support.threads import ThreadPool

SMALL = {"batch": 6, "width": 10, "hidden": 14, "layers": 1}


def batch(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((6, 10), np.float32) for name in ("x", "labels")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = {"dims": SMALL, "train": True, "optimizer": "adam", "lr": 0.05, "trials": 2}
    out = tmp_path_factory.mktemp("run")
    return shardtune.search("mlp", 2, out=out, predict_only=True, **options).path


@pytest.fixture
def groups(monkeypatch):
    """Every group of devices that has been started."""
    started = []

    def start(size, *_, **__):
        started.append(DeviceGroup(ThreadPool(size)))
        return started[-1]

    monkeypatch.setattr(devices, "start_group", start)
    return started


def lose_a_device(run):
    def fail(*_):
        raise DeviceFault("device 1 was lost")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceFault):
        patch.setattr(DeviceGroup, "run", fail)
        run.execute(batch(9))


@pytest.mark.parametrize(
    "interruption",
    [
        pytest.param(lambda run: run.execute(batch(9), trial=1), id="execute"),
        pytest.param(lambda run: run.execute(batch(9), trial=0), id="another-trial"),
        pytest.param(lambda run: run.train([batch(8), batch(9)], trial=1), id="train"),
        pytest.param(lambda run: run.close(), id="close"),
        pytest.param(lose_a_device, id="failure"),
    ],
)
def test_training_is_not_disturbed(interruption, folder, groups, tmp_path):
    def interrupted(run):
        for _ in range(3):
            yield batch(0)
            interruption(run)

    with shardtune.load(folder) as run:
        expected = run.train([batch(0)] * 3, trial=1, save_model=tmp_path / "a.onnx")
    with shardtune.load(folder) as run:
        losses = run.train(interrupted(run), trial=1, save_model=tmp_path / "b.onnx")
    np.testing.assert_array_equal(losses, expected)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert all(group.closed for group in groups)


def test_execute_gives_the_same_during_training_and_reuses_its_devices(folder, groups):
    during = []

    def batches(run):
        for _ in range(3):
            yield batch(0)
            during.append(run.execute(batch(9))["losses"])

    with shardtune.load(folder) as run:
        before = run.execute(batch(9))["losses"]
        run.train(batches(run))
        assert [group.closed for group in groups] == [False, True]
    np.testing.assert_array_equal(during, [before] * 3)


def test_a_close_during_training_frees_the_devices_when_it_ends(folder, groups):
    run = shardtune.load(folder)
    run.train(run.close() or batch(0) for _ in range(2))
    assert [group.closed for group in groups] == [True]
