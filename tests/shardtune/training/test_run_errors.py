"""When a run has no answer, its message names the cause and the way out."""

import numpy as np
import pytest

import shardtune
from runtime.group import DeviceFault, DeviceGroup
from tests.support.cli import invoke

pytestmark = pytest.mark.usefixtures("on_threads")

SMALL = {"batch": 4, "width": 4, "hidden": 8, "layers": 1}


@pytest.fixture
def predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def search(model="mlp", **options):
        options = {"dims": SMALL, "trials": 1} | options
        return shardtune.search(model, 2, out="run", predict_only=True, **options)

    return search


def test_more_trials_are_advised_until_a_plan_was_sought_that_fits(predict):
    for trials, advice in ((2, "Raise --trials"), (3, "Raise --memory-limit")):
        with pytest.raises(shardtune.RunError, match=advice):
            predict(trials=trials, memory_limit=10).best  # noqa: B018


def test_a_fault_of_a_device_is_one_line(predict, monkeypatch):
    def fail(*_):
        raise DeviceFault("device 1 was lost:\n  it died")

    predict()
    np.savez("x.npz", x=np.ones((4, 4)))
    monkeypatch.setattr(DeviceGroup, "run", fail)
    result = invoke("run", "run", "--inputs", "x.npz", "--outputs", "y.npz", status=1)
    assert result.stderr == "error: device 1 was lost: it died\n"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_data_is_not_blamed_on_the_rate(predict):
    good = {"x": np.ones((4, 4)), "labels": np.ones((4, 4))}
    with predict(train=True) as run:
        with pytest.raises(shardtune.InputError, match="before any training"):
            run.train([good | {"labels": np.full((4, 4), 1e30)}])
        with pytest.raises(shardtune.InputError, match="step 2, where input 'labels' holds NaN"):
            run.train([good, good | {"labels": np.full((4, 4), np.nan)}])


def test_only_another_shape_is_answered_with_dynamic(predict):
    with predict() as run:
        with pytest.raises(shardtune.InputError, match=r"has shape \[3, 4\].*--dynamic"):
            run.execute({"x": np.ones((3, 4))})
        with pytest.raises(shardtune.InputError) as raised:
            run.execute({"has shape": np.ones((4, 4))})
    assert "--dynamic" not in str(raised.value)


def test_gpt_names_its_last_position(predict):
    dims = {"batch": 1, "sequence": 4, "width": 4, "heads": 1, "layers": 1, "vocab": 4}
    with predict("gpt", dims=dims, dynamic=["sequence"]) as run:
        assert run.execute({"input_ids": np.zeros((1, 256), int)})["logits"].shape == (1, 256, 4)
        with pytest.raises(shardtune.InputError, match=r"'embed\.positions' holds 256 positions"):
            run.execute({"input_ids": np.zeros((1, 257), int)})
