"""A run never runs a file that it did not record, nor a graph that is not its model's."""

import json
import runpy
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import shardtune
from opgraph.frontends.onnx import file as onnx_file
from opgraph.frontends.onnx import support
from tests.support.onnx_files import model_of, normal

FIXTURES = Path(__file__).parents[2] / "fixtures"
BATCH = {"x": normal(5, 3)}
NET = """
import pathlib, torch
from parts.scale import SCALE
pathlib.Path("imported").touch()
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * SCALE
def build(): return Net(3, 2)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, on_threads, monkeypatch):
    monkeypatch.chdir(tmp_path)


def search(model, trials=1, **options):
    options = {"inputs": BATCH, "predict_only": True, "out": "run"} | options
    return shardtune.search(model, 1, trials=trials, **options)


def executed(model=None, batch=BATCH):
    with shardtune.load("run", model=model) as run:
        [result] = run.execute(batch).values()
    return result


def as_if_by_another_release():
    description = json.loads(Path("run/run.json").read_text())
    description["identity"].pop("importer", None)
    description["model"].pop("module", None)
    description["versions"]["shardtune"] = "0.1.0"
    Path("run/run.json").write_text(json.dumps(description))


def test_an_edited_file_is_not_run_unless_it_is_named_and_then_its_graph_is_compared():
    Path("parts").mkdir()
    Path("parts/scale.py").write_text("SCALE = 2.0")
    Path("net.py").write_text(NET)
    run = search("net.py:build")
    before = executed()
    for name in ("net.py", "parts/scale.py", "parts/__init__.py"):
        original = Path(name).read_text() if Path(name).exists() else None
        Path(name).write_text(f"{original or ''}\n# a comment")
        Path("imported").unlink()
        with pytest.raises(shardtune.RunError, match=f"{name}' changed.*--model"):
            run.execute(BATCH)
        assert not Path("imported").exists()
        np.testing.assert_array_equal(executed("net.py:build"), before)
        Path(name).write_text(original or "")
    Path("parts/scale.py").write_text("SCALE = 3.0")
    with pytest.raises(shardtune.RunError, match=r"3\.0 in the model, but 2\.0 in the run"):
        executed("net.py:build")


def test_a_graph_that_holds_all_its_weights_is_not_run_once_its_file_differs():
    code = "b = shardtune.Builder(); return b.finish({'y': b.input('x', (5, 3)) * 2})"
    Path("net.py").write_text(f"import shardtune\ndef build(): {code}")
    search("net.py:build")
    Path("net.py").write_text(Path("net.py").read_text().replace("* 2", "* 3"))
    for model in (None, "net.py:build"):
        with pytest.raises(shardtune.RunError, match="search again"):
            executed(model)
    Path("net.py").unlink()
    np.testing.assert_array_equal(executed(), BATCH["x"] * 2)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


class Clipped(nn.Linear):
    bound = 1e6

    def forward(self, pair):
        return super().forward(pair.left + pair.right).clamp(max=self.bound)


def test_another_module_is_refused_even_where_the_sample_shows_no_difference():
    model, batch = Clipped(3, 2), {"pair": Pair(torch.ones(5, 3), torch.ones(5, 3))}
    search(model, inputs=batch)
    model.requires_grad_(False)
    np.testing.assert_allclose(executed(model, batch), model(**batch), atol=1e-6)
    model.bound = 1e5
    with pytest.raises(shardtune.RunError, match=r"is not the model.*100000"):
        executed(model, batch)


class Gated(nn.Linear):
    """It can be written in two ways, as two releases may import one model."""

    def forward(self, x):
        y = nn.functional.dropout(super().forward(x), self.rate)
        return (y.sigmoid() if self.is_fused else self.top / (1 + (-y).exp())).mean()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_of_another_release_is_compared_by_its_results(dtype):
    torch.manual_seed(0)
    model, options = Gated(3, 2), {"train": True, "micro_batches": 2, "dtype": dtype}
    model.is_fused, model.top, model.rate = True, 1, 0.25
    search(model, **options)
    before, model.is_fused = executed(model), False
    with pytest.raises(shardtune.RunError, match="is not the model"):
        executed(model)
    as_if_by_another_release()
    np.testing.assert_array_equal(executed(model), before)
    search(model, **options)
    as_if_by_another_release()
    model.top = 2
    with pytest.raises(shardtune.RunError, match="the output 'loss' differs"):
        executed(model)
    model.rate = 0.5
    with pytest.raises(shardtune.RunError, match=r"dropout are \[0\.5\]"):
        executed(model)


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("hidden(x).tanh()", "hidden(x).sin()", "'loss' differs"),
        ("BatchNorm1d(8)", "BatchNorm1d(8, eps=2e-5)", "'norm.eps' is 2e-05, not 1e-05"),
        (".requires_grad_(False)", "", "'frozen.weight' among its trained"),
    ],
)
def test_a_stored_run_of_release_2_refuses_an_edited_model(old, new, difference):
    shutil.copytree(FIXTURES / "format-2/pytorch", "run")
    Path("model.py").write_text((FIXTURES / "format-2/model.py").read_text().replace(old, new))
    batch = {
        name: np.load(FIXTURES / "format-2/pytorch.npz")[name][0] for name in ("ids", "labels")
    }
    with pytest.raises(shardtune.RunError, match=difference):
        executed(batch=batch)


def test_continuing_a_run_of_release_2_keeps_its_record_of_the_module():
    shutil.copytree(FIXTURES / "format-2/pytorch", "run")
    arrays = np.load(FIXTURES / "format-2/pytorch.npz")
    batch = {name: arrays[name][0] for name in ("ids", "labels")}
    model = runpy.run_path(FIXTURES / "format-2/model.py")["build"]()
    shardtune.search(model, 2, inputs=batch, train=True, trials=1, out="run")
    model.norm.eps = 2e-5
    with pytest.raises(shardtune.RunError, match=r"'norm\.eps' is 2e-05"):
        executed(model, batch)


def test_made_up_values_are_never_executed():
    model = Clipped(3, 2)
    model.register_buffer("ramp", torch.empty(3, device="meta"), persistent=False)
    model.forward = lambda x: nn.Linear.forward(model, x * model.ramp)
    with search(model) as run, pytest.raises(shardtune.RunError, match=r"'ramp'.*made up"):
        run.execute(BATCH)


def scaled(body, functions=""):
    return model_of(
        f"(float[5,3] x) => (float[] y) {{ {body} y = Mul(z, w) }} {functions}", w=BATCH["x"]
    )


def test_a_run_of_an_onnx_file_that_is_refused_now_opens_but_does_not_execute(monkeypatch):
    onnx.save(scaled("z = Relu<slope=1.0>(x)"), "model.onnx")
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.setattr(support, "_check_valid", lambda *_: None)
        search("model.onnx")
    assert len(shardtune.load("run").operators)
    with pytest.raises(shardtune.ModelError, match="attribute 'slope'"):
        executed()


def test_a_run_of_an_onnx_file_that_was_misread_does_not_execute(monkeypatch):
    leaky = "Leaky<a: float = 0.5>(t) => (u) { u = LeakyRelu<alpha: float = @a>(t) }"
    function = f'<domain: "local", opset_import: ["" : 18]> {leaky}'
    onnx.save(scaled("z = local.Leaky(x)", function), "model.onnx")
    with monkeypatch.context() as as_in_the_first_release:
        misread = scaled("z = LeakyRelu(x)")
        as_in_the_first_release.setattr(onnx_file, "inline_functions", lambda _: misread)
        search("model.onnx")
    as_if_by_another_release()
    with pytest.raises(shardtune.RunError, match="the output 'y' differs"):
        executed()
