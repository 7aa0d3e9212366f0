"""A run of an ONNX file that shardtune 0.1 accepted or misread keeps working, with a warning."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import shardtune
from opgraph.errors import ModelError
from opgraph.frontends.onnx import importer
from tests.support.onnx_files import model_of, normal

X = normal(4, 6)
W = np.abs(normal(4, 6, seed=1))


def scaled(body, opset=18, functions=""):
    """`body` makes `z` of `x`. The weight is there because only weights need the model's file."""
    text = f"(float[4,6] x) => (float[] y) {{ {body} y = Mul(z, w) }} {functions}"
    return model_of(text, opset, w=W)


FLAWED = {
    "attribute 'slope'": scaled("z = Relu<slope=1.0>(x)"),
    "has opset 99": scaled("z = Relu(x)", 99),
    "'t' more than once": scaled("t = Neg(x) t = Relu(x) z = Abs(t)"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, on_threads, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardtune.api.write_report", lambda *_: None)


def search(trials, **options):
    return shardtune.search("model.onnx", 2, trials=trials, predict_only=True, **options)


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize("flaw", FLAWED)
def test_only_a_stored_run_may_have_an_invalid_model(flaw, out, monkeypatch, caplog):
    onnx.save(FLAWED[flaw], "model.onnx")
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.setattr(importer, "check_valid", lambda *_: None)
        folder = search(1, out=out).location
    assert not caplog.text

    with shardtune.load(folder) as run:
        np.testing.assert_array_equal(run.execute({"x": X})["y"], np.maximum(X, 0) * W)
    assert flaw in caplog.text and "may be wrong" in caplog.text

    with pytest.raises(ModelError, match=flaw):
        search(1, out=out and "another", seed=1)
    assert [path.parent for path in Path().rglob("run.json")] == [Path(folder)]


@pytest.mark.parametrize("first_format", [1, 2])
def test_a_run_that_dropped_default_attributes_warns_even_when_continued(first_format, caplog):
    leaky = "Leaky<a: float = 0.5>(t) => (u) { u = LeakyRelu<alpha: float = @a>(t) }"
    function = f'<domain: "local", opset_import: ["" : 18]> {leaky}'
    onnx.save(scaled("z = local.Leaky(x)", functions=function), "model.onnx")
    description = search(1, out="run").path / "run.json"
    description.write_text(
        json.dumps(json.loads(description.read_text()) | {"format": first_format})
    )
    with search(2, out="run") as run:
        assert ("default attributes" in caplog.text) == (first_format == 1)
        caplog.clear()
        run.execute({"x": X})
        assert ("default attributes" in caplog.text) == (first_format == 1)
