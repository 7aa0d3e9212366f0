"""Batch normalisation in training mode, and its running statistics."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import shardtune
from opgraph.build.batch_norm import batch_norm_training
from opgraph.build.builder import Builder
from tests.support.onnx_files import imported, model_of, normal, onnxruntime_outputs
from tests.support.plans import CASES, arrays, make_space, random_plan, run_plan

CASE = CASES / "reports" / "batch-norm-in-training-mode.onnx"


def stored(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("seed", range(3))
def test_running_statistics_are_pytorchs_under_any_plan(seed):
    x, layer = normal(5, 3, 4) * 3 + 2, torch.nn.BatchNorm1d(3, momentum=0.3)
    for _ in range(3):
        want = layer(torch.from_numpy(x)).detach()
    b = Builder()
    starts = {"scale": 1, "bias": 0, "running_mean": 0, "running_var": 1}
    operands = [b.state(name, (3,), "float32", start) for name, start in starts.items()]
    y, *averages = batch_norm_training(
        b.input("x", x.shape), *operands, epsilon=1e-5, kept=0.7, unbiased=True
    )
    for old, new in zip(operands[2:], averages, strict=True):
        b.update(old, new)
    plan = random_plan(make_space(b.finish({"y": y}), (3,)), seed)
    outputs, state, _ = run_plan(plan, {"x": x}, steps=3)
    np.testing.assert_allclose(outputs["y"], want, atol=1e-5)
    for name in ("running_mean", "running_var"):
        np.testing.assert_allclose(state[name], getattr(layer, name), rtol=1e-5)


def test_training_saves_the_statistics_that_onnx_defines(tmp_path, on_threads):
    expected = json.loads(CASE.with_suffix(".training.json").read_text())
    batch, saved = arrays(CASE, "training"), tmp_path / "trained.onnx"
    options = {"train": True, "loss": "mse", "lr": expected["lr"], "inputs": batch}
    with shardtune.search(CASE, 3, out=tmp_path / "run", trials=3, **options) as run:
        assert set(run.results["status"]) == {"ok"}
        np.testing.assert_allclose(run.train([batch] * 5), expected["losses"], rtol=1e-3)
    with shardtune.load(tmp_path / "run") as run:
        run.train([batch], save_model=saved)
    model = onnx.load(CASE)
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in ("new_mean", "new_variance"))
    want = onnxruntime_outputs(model, x=batch["x"])
    for name in ("mean", "variance"):
        np.testing.assert_allclose(stored(saved)[name], want[f"new_{name}"], atol=1e-6)


def test_inference_leaves_the_statistics_alone(tmp_path, on_threads):
    model, x = onnx.load(CASE), arrays(CASE, "training")["x"]
    model.graph.output.append(onnx.helper.make_tensor_value_info("new_mean", 1, [4]))
    onnx.save(model, tmp_path / "model.onnx")
    with shardtune.search(tmp_path / "model.onnx", 2, out=tmp_path / "run", trials=1) as run:
        first, second = (run.execute({"x": x})["new_mean"] for _ in range(2))
    assert first.any()
    np.testing.assert_array_equal(first, second)


def test_a_statistic_that_is_also_a_bias_is_not_overwritten(tmp_path):
    text = """(float[5,2] x) => (float[5,2] y) {
        y, m, v = BatchNormalization <training_mode = 1> (x, gain, zeros, zeros, variance) }"""
    ones = np.ones(2, "float32")
    model = model_of(text, gain=ones, zeros=0 * ones, variance=ones)
    assert list(imported(model, tmp_path).updates) == ["variance"]
    options = {"train": True, "loss": "mse", "predict_only": True, "out": tmp_path / "run"}
    with pytest.raises(shardtune.Error, match="running statistics 'zeros' would not be updated"):
        shardtune.search(tmp_path / "model.onnx", 1, **options)
