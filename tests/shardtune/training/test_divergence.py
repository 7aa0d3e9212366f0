"""A loss that stops being finite is traced to the first value that did."""

import numpy as np
import pytest

import shardtune

pytestmark = pytest.mark.usefixtures("on_threads")

GOOD = {"x": np.ones((3, 3), "f"), "labels": np.zeros((3, 3), "f")}


def train(function, batches, folder, lr=1e-3):
    b = shardtune.Builder()
    y = function(b, b.input("x", (3, 3)) * b.weight("w", np.ones(3, "f")))
    options = {"loss": "mse", "lr": lr, "trials": 1, "predict_only": True, "out": folder}
    with shardtune.search(b.finish({"y": y}), 1, train=True, **options) as run:
        run.train(batches)


def masked_log(b, h):
    """The mask's infinities, and NaNs that the model removes, come first but are not at fault."""
    mask = np.where(np.tri(3, k=-1), 0, -np.inf).astype("f")
    weights = (h + b.weight("mask", mask, trainable=False)).apply("Softmax")
    return weights.apply("IsNaN").apply("Where", 0, weights) + h.apply("Log").apply("Neg")


@pytest.mark.parametrize("good_steps", [0, 2, 70])
def test_the_first_bad_result_is_named(good_steps, tmp_path):
    def batches():
        batch = {name: array.copy() for name, array in GOOD.items()}
        yield from [batch] * good_steps
        batch["x"] *= -1
        yield batch

    cause = f"at step {good_steps + 1}, is the result of Log 'Log', which holds NaN"
    with pytest.raises(shardtune.Error, match=cause):
        train(masked_log, batches(), tmp_path)


@pytest.mark.parametrize("good_steps", [0, 63])
def test_a_bad_gradient_is_named_although_its_own_loss_was_finite(good_steps, tmp_path):
    batches = [*[GOOD] * good_steps, GOOD | {"x": np.zeros((3, 3), "f")}, GOOD]
    advice = "may help" if good_steps else "will not help"
    cause = f"at step {good_steps + 1}, is the gradient of 'Sqrt'.*--lr {advice}"
    with pytest.raises(shardtune.Error, match=cause):
        train(lambda b, h: h.apply("Sqrt"), batches, tmp_path)


def test_state_too_large_to_copy_is_not_traced(tmp_path, monkeypatch):
    monkeypatch.setattr("shardtune.training.recent_steps._MOST_BYTES", 0)
    monkeypatch.setattr("shardtune.training.recent_steps._BATCH_BYTES", 0)
    with pytest.raises(shardtune.Error, match=r"at step 3 after \S+\. Nothing was saved"):
        train(masked_log, [GOOD, GOOD, GOOD | {"x": -GOOD["x"]}], tmp_path)
