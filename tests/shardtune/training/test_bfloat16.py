"""Searching, training and saving with `--dtype bfloat16`."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import shardtune
from opgraph.evaluation.widening import WidenedKernel
from opgraph.ir.dtypes import BFLOAT16
from tests.support.onnx_files import model_of, normal, onnxruntime_outputs

TEXT = "(float[6,8] x) => (float[6,4] y) { h = MatMul(x, a) t = Tanh(h) y = MatMul(t, b) }"
BATCH = {"x": normal(6, 8), "labels": normal(6, 4, seed=1)}


@pytest.fixture
def model(tmp_path, on_threads):
    onnx.save(model_of(TEXT, a=normal(8, 16, seed=2), b=normal(16, 4, seed=3)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_inference_takes_and_gives_float32_and_holds_half_the_weights(model, tmp_path):
    options = {"dtype": "bfloat16", "trials": 3, "pins": {"MatMul.h*": "((1,1),(1,2))"}}
    with shardtune.search(model, 2, out=tmp_path / "run", **options) as run:
        got, rows = run.execute({"x": BATCH["x"]})["y"], run.results
    want = onnxruntime_outputs(model, x=BATCH["x"])["y"]
    assert got.dtype == "float32"
    np.testing.assert_allclose(got, want, atol=0.02 * abs(want).max())
    assert set(rows["status"]) == {"ok"}
    assert rows["max_error"].max() < 1e-5
    assert rows["precision_error"].between(1e-4, 0.02).all()
    assert rows["weight_bytes"].max() <= 2 * (8 * 16 // 2 + 16 * 4)


def test_a_gradient_that_only_bfloat16_gets_wrong_is_a_mismatch(model, tmp_path, monkeypatch):
    """The fault is in the smaller gradient, and is gone when the program is widened."""
    call = WidenedKernel.__call__

    def faulty(kernel):
        call(kernel)
        for out in kernel._outputs:
            if out.shape == (16, 4) and out.dtype == BFLOAT16:
                out *= BFLOAT16.type(1.5)

    monkeypatch.setattr(WidenedKernel, "__call__", faulty)
    options = {"train": True, "loss": "mse", "trials": 1, "dtype": "bfloat16"}
    [row] = shardtune.search(model, 1, out=tmp_path / "run", **options).results.itertuples()
    assert row.status == "mismatch" and "in bfloat16, the gradient of 'b' is off" in row.error


def trial_of_a_new_classifier(out, biases, magnitude=1):
    """It gives each of two classes about a half, and the labels are even."""
    b = shardtune.Builder()
    scores = b.input("x", (6, 8)) @ b.weight("w", 1e-3 / magnitude * normal(8, 2, seed=2))
    graph = b.finish({"y": scores + b.weight("c", np.zeros(biases, "float32"))})
    inputs = {"x": magnitude * BATCH["x"], "labels": np.arange(6) % 2}
    options = {"train": True, "loss": "cross-entropy", "trials": 1, "dtype": "bfloat16"}
    [row] = shardtune.search(graph, 1, out=out, inputs=inputs, **options).results.itertuples()
    return row


@pytest.mark.parametrize("biases", [1, 2])
def test_a_bias_whose_terms_cancel_is_no_mismatch(tmp_path, on_threads, biases):
    row = trial_of_a_new_classifier(tmp_path, biases)
    assert row.status == "ok", row.error


def test_a_bias_before_batch_normalisation_is_no_mismatch(tmp_path, on_threads):
    """Its gradient is zero in theory, and the errors of its many terms have one sign."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    inputs = {"input": torch.randn(4, 3, 48, 48), "labels": torch.arange(4)}
    options = {"train": True, "loss": "cross-entropy", "trials": 1, "dtype": "bfloat16"}
    run = shardtune.search(nn.Sequential(*layers), 1, out=tmp_path, inputs=inputs, **options)
    [row] = run.results.itertuples()
    assert row.status == "ok", row.error


def test_a_gradient_that_is_zero_in_theory_is_bounded_by_its_terms(
    tmp_path, on_threads, monkeypatch
):
    """One bias for both classes changes nothing. The fault is less than one step of bfloat16 of
    all gradients, but a third of the length of the bias's own terms."""
    call = WidenedKernel.__call__

    def faulty(kernel):
        call(kernel)
        if kernel._op.name == "ReduceSum" and kernel._outputs[0].dtype == BFLOAT16:
            kernel._outputs[0][...] += BFLOAT16.type(0.1)

    monkeypatch.setattr(WidenedKernel, "__call__", faulty)
    row = trial_of_a_new_classifier(tmp_path, biases=1, magnitude=100)
    assert row.status == "mismatch" and "the gradient of 'c' is off" in row.error


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_training_saves_the_master_weights(model, tmp_path, micro_batches):
    losses, weights = {}, {}
    for dtype in ("float32", "bfloat16"):
        options = {"train": True, "loss": "mse", "trials": 2, "micro_batches": micro_batches}
        with shardtune.search(model, 2, out=tmp_path / dtype, dtype=dtype, **options) as run:
            assert set(run.results["status"]) == {"ok"}
            assert set(run.results["precision_error"].notna()) == {dtype == "bfloat16"}
            losses[dtype] = run.train([BATCH] * 5, save_model=tmp_path / "trained.onnx")
        weights[dtype] = numpy_helper.to_array(
            onnx.load(tmp_path / "trained.onnx").graph.initializer[0]
        )
    np.testing.assert_allclose(losses["bfloat16"], losses["float32"], rtol=0.02)
    full, mixed = (each - normal(8, 16, seed=2) for each in weights.values())
    assert np.linalg.norm(mixed - full) < 0.02 * np.linalg.norm(full)
    assert (weights["bfloat16"] != weights["bfloat16"].astype(BFLOAT16)).any()


def test_a_result_that_is_lost_only_to_rounding_is_a_mismatch(tmp_path, on_threads):
    b = shardtune.Builder()
    h = b.input("x", (4, 4)) @ b.weight("w", np.eye(4, dtype="float32"))
    graph, inputs = b.finish({"y": 1 / (h - 1)}), {"x": np.full((4, 4), 1.001, "float32")}
    with pytest.raises(shardtune.Error):
        shardtune.search(graph, 1, out=tmp_path, inputs=inputs, dtype="bfloat16", trials=1).best  # noqa: B018
    (row,) = shardtune.load(tmp_path).results.itertuples()
    assert row.status == "mismatch"
    assert row.error.startswith("in bfloat16, output 'y'")
