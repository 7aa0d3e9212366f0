"""What commands write replaces nothing that they should keep, and paths mean what they say."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import shardtune
from shardtune.common.files import check_writable, write_atomically
from tests.support.cli import invoke, refusal
from tests.support.onnx_files import model_of, normal

SMALL = {"batch": 4, "width": 4, "hidden": 8, "layers": 1}
RUN = ("run", "run", "--inputs", "batch.npz")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(model="mlp", out="run", **options):
    options = {"dims": SMALL if model == "mlp" else {}, "trials": 1} | options
    return shardtune.search(model, 2, out=out, predict_only=True, **options)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_replaces_the_inputs_the_model_or_the_run(no_devices):
    model = model_of("(float[4,6] x) => (float[4,6] y) { y = MatMul(x, w) }", w=normal(6, 6))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.savez("batch.npz", x=normal(4, 6), labels=normal(4, 6))
    predict("m.onnx", train=True, loss="mse")
    Path("link").symlink_to("m.data")
    before = contents()
    for path in ("m.onnx", "m.data", "link", "run/study.db", "run/../run/run.json"):
        assert "would overwrite" in refusal("export", "run", "--to", "jax", "--output", path)
    for path in ("m.onnx", "m.data", "link", "run/study.db", "batch.npz"):
        assert "--outputs would overwrite" in refusal(*RUN, "--outputs", path)
        message = refusal(*RUN, "--outputs", "new", "--save-model", path)
        assert "--save-model would overwrite" in message
    assert "the file of --save-model" in refusal(*RUN, "--outputs", "new", "--save-model", "./new")
    uri = Path("run").absolute().as_uri()
    assert "own files" in refusal("export", uri, "--to", "jax", "--output", "run/study.db")
    assert contents() == before


def test_a_link_is_written_through():
    Path("link").symlink_to("real")
    for data in (b"made", b"replaced"):
        write_atomically(Path("link"), data)
        assert Path("link").is_symlink() and Path("real").read_bytes() == data


@pytest.mark.parametrize("write", [check_writable, lambda path: write_atomically(path, b"")])
def test_what_is_no_regular_file_is_refused(write):
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    Path("loop").symlink_to("loop")
    for name in ("pipe", "link", "loop"):
        with pytest.raises(shardtune.OptionError, match="not a regular file"):
            write(Path(name))
    assert Path("pipe").is_fifo()


def test_a_run_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    predict(out="~/runs/a")
    assert shardtune.load("~/runs/a").path == tmp_path / "home/runs/a"
    assert not Path("~").exists()


def test_a_run_and_its_model_are_found_after_a_change_of_folder(on_threads, monkeypatch):
    model = model_of("(float[4,6] x) => (float[4,6] y) { y = MatMul(x, w) }", w=normal(6, 6))
    onnx.save(model, "m.onnx")
    with predict("m.onnx") as run:
        monkeypatch.chdir("run")
        assert len(run.results) == 1
        y = run.execute({"x": np.eye(4, 6)})["y"]
    np.testing.assert_allclose(y, normal(6, 6)[:4])


def test_a_run_at_a_uri_is_named_by_it(tmp_path):
    uri = (tmp_path / "run").as_uri()
    result = invoke("search", "mlp", "--devices", 2, "--predict-only", "--trials", 1, "--out", uri)
    assert f"Run folder: {uri}" in result.stdout


def test_a_description_without_an_identity_is_damaged():
    Path("run.json").write_text(json.dumps({"format": 1}))
    assert "is damaged" in refusal("show", ".")


def test_a_function_gets_the_same_sizes_again_and_imports_its_neighbour(on_threads, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net").mkdir()
    Path("net/net_widths.py").write_text("WIDTH = 3")
    Path("net/model.py").write_text(
        "import numpy, shardtune\n"
        "from net_widths import WIDTH\n"
        "def build(batch='batch', scale=1):\n"
        "    b = shardtune.Builder()\n"
        "    w = b.weight('w', scale * numpy.eye(WIDTH, dtype='f'))\n"
        "    return b.finish({'y': b.input('x', (batch, WIDTH)) @ w})\n"
    )
    x, before = normal(4, 3), list(sys.path)
    predict("net/model.py:build", inputs={"x": x}, dims={"scale": 2})
    with shardtune.load("run") as run:
        np.testing.assert_array_equal(run.execute({"x": x})["y"], 2 * x)
    assert sys.path == before


def test_the_order_of_pins_identifies_a_run_only_where_it_matters():
    rows, inner = "((2,1),(1,1))", "((1,2),(2,1))"
    apart, overlapping = ([(first, rows), ("*down.MatMul", inner)] for first in ("*up.M*", "*Mul"))
    predict(out="apart", pins=dict(apart))
    predict(out="apart", pins=dict(reversed(apart)))
    predict(pins=dict(overlapping))
    with pytest.raises(shardtune.RunError, match="pin_order was"):
        predict(pins=dict(reversed(overlapping)))
