"""Operators, converters and passes that users add."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from ray import cloudpickle

import shardtune
from opgraph.evaluation.evaluate import evaluate
from opgraph.ops import ADDED_OPERATORS
from opgraph.training.step import Training, training_step
from tests.support.cli import invoke, refusal
from tests.support.onnx_files import model_of, normal
from tests.support.plans import assert_close
from tests.support.plugins import forget_plugins

pytestmark = pytest.mark.usefixtures("on_threads")

PLUGIN = """
import numpy as np
import shardtune


def project(x, w, gain):
    return gain * np.einsum("...k,kn->...n", x, w)


def project_gradient(g, y, x, w, gain):
    return g.apply("MatMul", w, transpose_b=True) * gain, (x.transpose((1, 0)) @ g) * gain


def fuse_swish(node):
    gate = node.op == "Mul" and node.producer(node.inputs[1], "Sigmoid")
    if gate and gate.inputs[0].value == node.inputs[0].value:
        return node.inputs[0].apply("acme.Swish")


shardtune.add_operator("acme.Project", project, "...k,kn->...n", gradient=project_gradient)
shardtune.add_operator("acme.Swish", lambda x: x / (1 + np.exp(-x)), "...->...")
shardtune.add_converter("local.Project", lambda x, w, **a: x.apply("acme.Project", w, **a))
shardtune.add_pass("acme.swish", fuse_swish)
"""
X, W = normal(5, 7), normal(7, 3, seed=1)
Y = 0.5 * X @ W / (1 + np.exp(-0.5 * X @ W))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    text = """(float[5,7] x) => (float[5,3] y) {
        p = local.Project<gain=0.5>(x, w)  s = Sigmoid(p)  y = Mul(p, s) }"""
    onnx.save(model_of(text, w=W), "model.onnx")
    np.savez("x.npz", x=X)
    yield
    forget_plugins()


def search(*options):
    invoke("search", "model.onnx", "--devices", 2, "--out", "run", *options, "--plugin=plugin.py")
    return shardtune.load("run")


def graph_of(op, *shapes, **attrs):
    b = shardtune.Builder()
    inputs = [b.input(f"x{number}", shape) for number, shape in enumerate(shapes)]
    return b.finish({"y": b.apply(op, *inputs, **attrs)})


def strategies(run, op):
    return set(run.operators.query("op == @op")["strategy"])


def test_an_added_operator_is_imported_and_split_along_every_letter():
    with search("--trials", 1, "--pin", "Project*=((1,2),(2,1))") as run:
        assert set(run.results["status"]) == {"ok"}
        assert_close(run.execute({"x": X}), {"y": Y})
    graph = graph_of("acme.Project", (5, 7), (7, 3), gain=0.5)
    run = shardtune.search(graph, 2, sampler="grid")
    assert set(run.results["status"]) == {"ok"}
    splits = {"((1,1),(1,1))", "((2,1),(1,1))", "((1,2),(2,1))", "((1,1),(1,2))"}
    assert strategies(run, "acme.Project") == splits


def test_a_letter_that_is_whole_is_never_split():
    shardtune.add_operator("acme.Top", lambda x, n: np.sort(x)[..., -n:], "...k->...n", whole="k")
    with shardtune.search(graph_of("acme.Top", (5, 7), n=2), 2, sampler="grid") as run:
        assert strategies(run, "acme.Top") == {"((1,1),)", "((2,1),)"}
        np.testing.assert_array_equal(run.execute({"x0": X}, 1)["y"], np.sort(X)[:, -2:])


def test_dots_broadcast():
    shardtune.add_operator("acme.Hypot", np.hypot, "...,...->...")
    run = shardtune.search(graph_of("acme.Hypot", (5, 1), (7,)), 2, sampler="grid")
    assert set(run.results["status"]) == {"ok"}
    assert strategies(run, "acme.Hypot") == {"((1,1),(1,))", "((2,1),(1,))", "((1,1),(2,))"}


def test_a_wrong_rule_is_a_mismatch_and_never_best():
    shardtune.add_operator("acme.Sort", np.sort, "bk->bk")
    run = shardtune.search(graph_of("acme.Sort", (5, 8)), 2, sampler="grid")
    wrong = run.operators.merge(run.results.query("status == 'mismatch'"), on="trial")
    assert list(wrong["strategy"]) == ["((1,2),)"]
    assert run.best.strategies["acme.Sort"] != ((1, 2),)


def test_the_gradient_trains_the_model():
    with search("--train", "--loss", "mse", "--lr", 0.1, "--trials", 3) as run:
        assert set(run.results["status"]) == {"ok"}
        run.train([{"x": X, "labels": np.zeros((5, 3))}], save_model="trained.onnx")
    p = 0.5 * X @ W
    gate = 1 / (1 + np.exp(-p))
    gradient = 0.5 * X.T @ (2 * Y / Y.size * gate * (1 + p * (1 - gate)))
    trained = onnx.numpy_helper.to_array(onnx.load("trained.onnx").graph.initializer[0])
    assert_close({"w": (W - trained) / np.float32(0.1)}, {"w": gradient})


def test_the_search_decides_an_added_pass():
    results = search(
        "--trials", 4, "--without-pass=expand", "--without-pass=fuse-collectives"
    ).results
    assert set(results["status"]) == {"ok"}
    assert set(results["passes"]) == {"", "acme.swish"}
    chosen = results["param_acme.swish"].fillna(False)  # a baseline has no parameters
    assert list(chosen) == list(results["passes"] == "acme.swish")
    fused = results.query("passes == 'acme.swish'")["trial"].iloc[0]
    before, _, after = invoke("show", "run", "--trial", fused, "--ir").stdout.partition(
        "== after acme.swish =="
    )
    assert ("Sigmoid(" in before, "Sigmoid(" in after, "acme.Swish(" in after) == (
        True,
        False,
        True,
    )


def test_without_its_plugin_a_run_can_be_read_but_not_run():
    search("--trials", 3, "--with-pass", "acme.swish")
    forget_plugins()

    assert "acme.Project" in set(shardtune.load("run").operators["op"])
    assert "acme.swish" in invoke("show", "run").stdout
    assert "acme.Project" in invoke("show", "run", "--trial", 1, "--node", "*").stdout
    invoke("export", "run", "--to", "jax", "--trial", 0, "--output", "plan.json")
    invoke("report", "run")
    assert "operator 'acme.Project'" in refusal("show", "run", "--ir")
    running = "run", "run", "--inputs", "x.npz", "--outputs", "y.npz"
    assert "--plugin" in refusal(*running)
    invoke(*running, "--plugin", "plugin.py")
    assert_close(dict(np.load("y.npz")), {"y": Y})


def test_a_run_needs_the_passes_that_it_was_searched_with():
    shardtune.add_pass("acme.nothing", lambda node: None)
    graph = graph_of("Relu", (4, 4))
    shardtune.search(graph, 2, out="run", with_passes=["acme.nothing"], trials=1)
    shardtune.search(graph, 2, out="free", trials=1)
    forget_plugins()
    with pytest.raises(shardtune.RunError, match=r"pass 'acme\.nothing'.*--plugin"):
        shardtune.load("run").execute({"x0": np.ones((4, 4))})
    with pytest.raises(shardtune.RunError, match=r"added_passes was \['acme\.nothing'\]"):
        shardtune.search(graph, 2, out="free", trials=2)


def test_an_operator_reaches_a_process_that_has_no_plugin():
    search("--predict-only", "--trials", 1)
    code = (
        "import pickle, sys, numpy as np\n"
        "out = np.empty((1, 1))\n"
        "pickle.load(sys.stdin.buffer).kernel(np.ones((1, 3)), np.ones((3, 1)), out=out, gain=2)\n"
        "print(out.item(), {'onnx', 'optuna', 'pandas'} & set(sys.modules))"
    )
    sent = cloudpickle.dumps(ADDED_OPERATORS["acme.Project"])
    done = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True)
    assert done.stdout.split() == [b"6.0", b"set()"]


def test_a_converter_comes_before_the_built_in_one():
    onnx.save(model_of("(float[5,7] x) => (float[5,7] y) { y = Relu(x) }"), "relu.onnx")
    shardtune.add_converter("Relu", lambda x: -x)
    with shardtune.search("relu.onnx", 2, trials=1) as run:
        np.testing.assert_array_equal(run.execute({"x": X})["y"], -X)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import absent", "'plugin.py' raised ModuleNotFoundError"),
        ("shardtune.add_operator('Relu', abs, '...->...')", "as in 'acme.Name'"),
        ("shardtune.add_pass('expand', abs)", "as in 'acme.Name'"),
        ("shardtune.add_operator('a.B', '...->...', abs)", "must be a function"),
        ("shardtune.add_operator('a.B', abs, 'ij')", "not a rule"),
        ("shardtune.add_operator('a.B', abs, 'ii->i')", "not a rule"),
        ("shardtune.add_operator('a.B', abs, 'i->i', whole='j')", "'j' is to stay whole"),
        ("shardtune.add_operator('acme.Project', project, 'k,kn->n')", "does not fit 'k'"),
        ("shardtune.add_operator('acme.Project', project, 'mk,nk->mn')", "'k' is both 7 and 3"),
        ("shardtune.add_operator('acme.Project', project, 'mk,kn->mz')", "no operand has 'z'"),
        ("shardtune.add_operator('acme.Project', project, 'mk->m')", "takes 1 operands"),
        ("shardtune.add_operator('acme.Project', project, 'mk,kn->nm')", "rule says [3, 5]"),
        ("project.__code__ = (lambda x, w, gain: x.fill(0)).__code__", "read-only"),
        ("shardtune.add_converter('local.Project', lambda x: x)", "converter raised TypeError"),
        ("shardtune.add_converter('Mul', lambda a, b: None)", "must return a tensor"),
        ("shardtune.add_converter('Sigmoid', lambda x: x.apply('acme.Swish', a={}))", "not dict"),
        ("shardtune.add_converter('Sigmoid', lambda x: x.apply('acme.Swich'))", "mean acme.Swish"),
        ("shardtune.add_pass('acme.swish', lambda node: 1 / 0)", "acme.swish raised Zero"),
        ("shardtune.add_pass('acme.swish', lambda n: n.inputs[0])", "with float32[5, 7]"),
    ],
)
def test_a_faulty_plugin(line, cause, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN + line)
    options = "--devices", 2, "--with-pass", "acme.swish", "--plugin", "plugin.py"
    assert cause in refusal("search", "model.onnx", *options)


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (None, "no gradient rule"),
        (lambda g, y, x, w: g, "must give 2 results"),
        (lambda g: g, "gradient of acme.Add raised TypeError"),
    ],
)
def test_a_faulty_gradient(gradient, cause):
    shardtune.add_operator("acme.Add", np.add, "...,...->...", gradient=gradient)
    b = shardtune.Builder()
    graph = b.finish({"y": b.input("x", (3,)).apply("acme.Add", b.weight("w", np.ones(3, "f4")))})
    assert evaluate(graph, {"x": np.ones(3)}).outputs["y"].tolist() == [2, 2, 2]
    with pytest.raises(shardtune.ModelError, match=cause):
        training_step(graph, Training(loss="mse"))


SCALING = """
import shardtune
SCALE = 2.0
def scaled(x):
    return x * SCALE
shardtune.add_operator("acme.Scale", lambda x: scaled(x), "...->...", gradient=lambda g, y, x: g)
"""


@pytest.mark.parametrize("edit", [("2.0", "3.0"), ("x * SCALE", "x + SCALE"), (": g)", ": -g)")])
def test_a_run_notices_that_a_plugin_changed(edit):
    exec(SCALING, {})
    b = shardtune.Builder()
    graph = b.finish({"y": b.input("x", (4, 4)).apply("acme.Scale")})

    def search(out=None):
        return shardtune.search(graph, 2, trials=1, predict_only=True, out=out).location

    folder = search()
    exec(f"# Neither a comment nor a line's number counts.\n{SCALING}", {})
    assert search() == folder
    exec(SCALING.replace(*edit), {})
    assert search() != folder
    with pytest.raises(shardtune.RunError, match=r"the operator 'acme\.Scale' changed"):
        search(folder)
    with pytest.raises(shardtune.RunError, match=r"the operator 'acme\.Scale' changed"):
        shardtune.load(folder, model=graph).execute({"x": np.ones((4, 4), np.float32)})
