"""Bad input gets one message that names its cause, and exit status 2, before any device starts."""

import subprocess
import sys

import numpy as np
import pytest

import shardtune
from tests.support.cli import refusal
from tests.support.plans import CASES, arrays

pytestmark = pytest.mark.usefixtures("no_devices")

BERT, VIT = CASES / "models" / "bert.onnx", CASES / "models" / "vit.onnx"
SIZED = (BERT, "--dim", "batch=2", "--dim", "sequence=4")


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing.onnx"], "neither a file nor a built-in"),
        ([CASES], "is a folder"),
        ([BERT.with_suffix(".inputs.npz")], "not an ONNX model"),
        ([CASES / "reports" / "no-default-opset.onnx"], "ai.onnx.ml.LinearRegressor: '"),
        (["model.py"], "name the function"),
        (["model.py:build"], "no such file"),
        ([BERT], "--dim batch=SIZE --dim sequence=SIZE"),
        ([*SIZED, "--dim", "bath=2"], "'batch', 'sequence'"),
        ([*SIZED, "--dynamic", "width"], "'batch', 'sequence'"),
        ([BERT, "--dim", "batch=0", "--dim", "sequence=4"], "--dim batch"),
        ([BERT, "--dim", "batch"], "NAME=SIZE"),
        ([BERT, "--dim", "batch=many"], "many"),
        ([BERT, "--dim", "batch=2", "--dim", "sequence=100"], "do not broadcast"),
        ([BERT, "--inputs", "absent.npz"], "cannot read"),
        ([BERT, "--inputs", BERT], "not a whole .npz"),
        ([BERT, "--inputs", BERT.with_suffix(".inputs.npz"), "--dim", "batch=3"], "inputs have 8"),
        (["mlp", "--devices", 0], "--devices"),
        (["mlp", "--devices", 100_000], "the limit is"),
        (["mlp", "--devices", 100_000, "--predict-only"], "the limit is"),
        (["mlp", "--dim", "layers=1000000"], "the limit is"),
        (["mlp", "--dim", "batch=100000000000"], "--predict-only"),
        (["mlp", "--dim", f"batch={10**16}", "--predict-only"], "the limit is"),
        (["mlp", "--dim=batch=4194304", "--recipe=pp=2", "--predict-only"], "the limit is 4096"),
        (["mlp", "--dim=batch=8192", "--recipe=dp=1,tp=2,micro_batch=1"], "larger micro_batch"),
        (["mlp", "--dim=batch=8192", "--micro-batches=8192"], "the limit is 4096"),
        (["mlp", "--devices=512", "--stages=512", "--predict-only"], "the limit is 256"),
        (
            [
                "mlp",
                "--devices=64",
                "--stages=64",
                "--micro-batches=4096",
                "--dim=batch=4096",
                "--predict-only",
            ],
            "the limit is 2048 for a pipeline of 64 parts",
        ),
        (["mlp", "--trials", 10**9], "the limit is 10000 without --timeout"),
        (["gpt", "--dim", "heads=0"], "--dim heads"),
        (["mlp", "--memory-limit", "1e999GB"], "too large"),
        (["mlp", "--memory-limit", "1e15GB"], "too large"),
        (["gpt", "--dim", "heads=7"], "multiple of heads"),
        (["mlp", "--trials", 0], "--trials"),
        (["mlp", "--timeout", "nan"], "--timeout"),
        (["mlp", "--memory-limit", "2 lots"], "2GiB"),
        (["mlp", "--with-pass", "expand", "--without-pass", "expand"], "both"),
        (["mlp", "--dtype", "float16"], "bfloat16"),
        (["mlp", "--pin", "nothing*=((1,1),(1,1))"], "layers.0.up.MatMul"),
        (["mlp", "--pin", "*MatMul=((3,1),(1,1))"], "((1,2),(2,1))"),
        (["mlp", "--pin", "*MatMul=rows"], "not a strategy"),
        (["mlp", "--lr", 0.1], "needs --train"),
        (["mlp", "--train", "--lr", -1], "--lr"),
        (["mlp", "--train", "--freeze", "*bias"], "matches no weight"),
        (["mlp", "--train", "--freeze", "*"], "nothing to train"),
        ([*SIZED, "--train"], "--loss"),
        ([CASES / "traps" / "mean-uneven.onnx", "--train", "--loss", "mse"], "nothing to train"),
    ],
)
def test_options(arguments, cause):
    assert cause in refusal("search", "--devices", 2, *arguments)


@pytest.mark.parametrize(
    ("memory", "options", "cause"),
    [(15, [], "the weights take 16 MiB"), (63, ["--train", "--optimizer=adam"], "take 64 MiB")],
)
def test_weights_that_only_fit_one_by_one(memory, options, cause, monkeypatch):
    monkeypatch.setattr("shardtune.models.memory_needs.total_memory", lambda: memory << 20)
    assert cause in refusal("search", "mlp", "--devices", 2, *options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("MatMul --shape=8,4", "it takes 2 operands"),
        ("Slice --shape=8,4 --attr=axis=0 --attr=start=0", "missing 1 required attribute: 'count'"),
        ("MatMul --shape=8,4 --shape=4,4 --attr=transpose_b=no", "true or false"),
        ("Relu --shape=8 --strategy=((2,),) --out-strategy=()", "the output's counts"),
    ],
)
def test_questions_about_strategies(arguments, cause):
    assert cause in refusal("strategies", *arguments.split(), "--devices", 2)


@pytest.mark.parametrize("length", [0, 10, 70_000, -3])
def test_a_truncated_model(length, tmp_path):
    (tmp_path / "m.onnx").write_bytes(BERT.read_bytes()[:length])
    assert "cut short" in refusal("search", "m.onnx", "--devices", 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.update(ids=x.pop("input_ids")), "'input_ids' is missing and 'ids' is not"),
        (lambda x: x.update(input_ids=x["input_ids"][0]), "has shape [12]"),
        (lambda x: x.update(input_ids=x["input_ids"][:3]), "'batch' is 3 in input 'input_ids'"),
        (lambda x: x.update(input_ids=x["input_ids"] + 0.5), "dtype float64"),
        (lambda x: x.update(input_ids=x["input_ids"].astype(str)), "dtype <U"),
        (lambda x: x.update(input_ids=x["input_ids"] + 1000), "out of range"),
        (lambda x: x.update(input_ids=x["input_ids"].astype(object)), "plain arrays"),
    ],
)
def test_inputs(change, cause):
    inputs = arrays(BERT, "inputs")
    change(inputs)
    np.savez("x.npz", **inputs)
    assert cause in refusal("search", BERT, "--devices", 2, "--inputs", "x.npz")


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (None, "'labels' is missing"),
        (np.zeros((8, 2), int), "'labels' has shape [8, 2]"),
        (np.full(8, 10), "classes are 0 to 9"),
        (np.full(8, -1), "holds -1"),
        (np.full(8, -100), "no row"),
    ],
)
def test_labels(labels, cause):
    inputs = arrays(VIT, "inputs") | ({} if labels is None else {"labels": labels})
    with pytest.raises(shardtune.InputError) as raised:
        shardtune.search(VIT, 2, inputs=inputs, train=True, loss="cross-entropy")
    assert cause in str(raised.value)


def test_an_output_that_is_all_nan_could_not_tell_plans_apart():
    b = shardtune.Builder()
    graph = b.finish({"y": b.input("x", (4, 4)).apply("Sqrt")})
    with pytest.raises(shardtune.InputError, match="'y' is all NaN"):
        shardtune.search(graph, 2, inputs={"x": -np.ones((4, 4), np.float32)})


@pytest.mark.parametrize("command", ["show", "run --inputs x --outputs y"])
def test_a_folder_that_is_no_run(command):
    assert "not a run folder" in refusal(*command.split(), ".")


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from shardtune.cli import cli\n"
        "for name in cli.commands: cli([name, '--help'], standalone_mode=False)\n"
        "assert not {'numpy', 'optuna', 'pandas', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path):
    (tmp_path / "strategy.py").write_text("raise SystemExit('this must not run')")
    command = [sys.executable, "-m", "shardtune", "search", "mlp", "--devices=2", "--predict-only"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "strategy.py' hides the package 'strategy'" in result.stderr
