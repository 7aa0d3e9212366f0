"""Training searches and `run --steps`, on threads."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import shardtune
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from runtime.collectives import flat as collectives
from runtime.execution import executor
from shardtune.models.model_kinds import open_model
from shardtune.training import saving
from tests.support.cli import invoke, refusal
from tests.support.plans import CASES, arrays, assert_close, load_case, training_of

pytestmark = pytest.mark.usefixtures("on_threads")

BERT = CASES / "models" / "bert.onnx"
SMALL = {"batch": 6, "width": 10, "hidden": 14, "layers": 1}
TEXT = {"batch": 2, "sequence": 5, "width": 8, "heads": 2, "layers": 1, "vocab": 11}


def search_case(model, devices, out, **options):
    settings, losses = training_of(model)
    batch = arrays(model, "training")
    options = {**settings, "trials": 2, **options}
    return shardtune.search(model, devices, out=out, inputs=batch, train=True, **options), losses


def mlp_batch():
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((6, 10), np.float32) for name in ("x", "labels")}


@pytest.mark.sample(0, "bert-2")
@pytest.mark.parametrize(
    ("name", "devices"), [("vit", 1), ("vit", 4), ("llama", 3), ("bert", 2), ("bert", 4)]
)
def test_five_steps_give_the_losses_of_pytorch(name, devices, tmp_path):
    model = CASES / "models" / f"{name}.onnx"
    run, losses = search_case(model, devices, tmp_path, sampler="random", trials=6)
    assert set(run.results["status"]) == {"ok"}
    for trial in (None, len(run.results) - 1):
        with shardtune.load(tmp_path) as fresh:
            got = fresh.train([arrays(model, "training")] * 5, trial)
            np.testing.assert_allclose(got, losses, rtol=1e-3)


@pytest.mark.sample(0, "gpt2", "dlrm")
@pytest.mark.parametrize("name", ["bert-legacy", "dlrm", "gpt2", "mixtral", "resnet"])
def test_the_loss_falls_with_left_padded_inputs_too(name, tmp_path):
    model = CASES / "models" / f"{name}.onnx"
    batch, [expected] = arrays(model, "inputs"), arrays(model, "expected").values()
    if "attention_mask" in batch:
        batch["attention_mask"] = (np.arange(12) >= np.arange(8)[:, None]).astype(np.int64)
    loss = "causal-lm" if name in ("gpt2", "mixtral") else "mse"
    batch["labels"] = np.ones_like(expected) if loss == "mse" else batch["input_ids"]
    options = {"train": True, "loss": loss, "trials": 4, "sampler": "random"}
    if name == "gpt2":  # The file has its tied embedding twice, and no record of the tie.
        options["freeze"] = ["model.lm_head.weight", "val_303"]
    with shardtune.search(model, 2, out=tmp_path, inputs=batch, **options) as run:
        assert set(run.results["status"]) == {"ok"}
        assert (np.diff(run.train([batch] * 4, trial=3)) < 0).all()


def test_a_gradient_that_is_too_small_does_not_hide_behind_the_rate(tmp_path, monkeypatch):
    def averaging(node, x, out, *arguments):
        planned = collectives.schedule(node, x, out, *arguments)
        if out.size > 1:  # the loss stays right
            planned.calls.append(lambda: np.divide(out, 2, out=out))
        return planned

    monkeypatch.setattr(executor, "schedule", averaging)
    run = shardtune.search("mlp", 2, out=tmp_path, dims=SMALL, train=True, lr=1e-12, trials=2)
    assert list(run.results["status"]) == ["ok", "mismatch"]
    assert "gradient" in run.results["error"][1]


def test_a_wrong_gather_of_the_new_weights_is_a_mismatch(tmp_path, monkeypatch):
    def forgetful(node, *arguments):
        planned = collectives.schedule(node, *arguments)
        return replace(planned, calls=[]) if node.op.name == "AllGather" else planned

    monkeypatch.setattr(executor, "schedule", forgetful)
    options = {"train": True, "with_passes": ["shard-optimizer"], "trials": 2}
    results = shardtune.search("mlp", 2, out=tmp_path, dims=SMALL, **options).results
    assert list(results["status"]) == ["ok", "mismatch"]


def test_shard_optimizer_cuts_the_state_of_adam_fourfold(tmp_path):
    def data_parallel(**passes):
        out = tmp_path / next(iter(passes))
        options = {"train": True, "optimizer": "adam", "trials": 2, **passes}
        return shardtune.search(
            "gpt", 4, out=out, dims={**TEXT, "batch": 4}, **options
        ).results.iloc[1]

    plain = data_parallel(without_passes=["shard-optimizer"])
    sharded = data_parallel(with_passes=["shard-optimizer"])
    assert plain["optimizer_bytes"] >= 3.5 * sharded["optimizer_bytes"]
    assert plain["reduce_scatter"] == 0 < sharded["reduce_scatter"]


def test_a_run_that_is_opened_again_starts_from_the_models_own_weights(tmp_path):
    options = {"dims": SMALL, "train": True, "optimizer": "adam", "trials": 3}
    with shardtune.search("mlp", 2, out=tmp_path, **options) as run:
        first = run.train(mlp_batch() for _ in range(3))
    with shardtune.load(tmp_path) as run:
        np.testing.assert_array_equal(run.train([mlp_batch()] * 3), first)
        np.testing.assert_array_equal(run.execute(mlp_batch())["losses"], first[:1])
    assert first[2] < first[0]


def test_state_survives_a_change_of_batch_size(tmp_path):
    options = {"dims": SMALL, "dynamic": ["batch"], "train": True, "optimizer": "momentum"}
    batches = [{key: value[:rows] for key, value in mlp_batch().items()} for rows in (6, 1, 5, 6)]
    with shardtune.search("mlp", 3, out=tmp_path, trials=2, **options) as run:
        losses = run.train(batches, trial=1)
    with shardtune.load(tmp_path) as run:
        np.testing.assert_allclose(losses, run.train(batches, trial=0), rtol=1e-5)
    assert losses[3] < losses[0]


@pytest.mark.parametrize("external", [False, True])
def test_a_saved_model_has_the_trained_weights(external, tmp_path, monkeypatch):
    if external:
        monkeypatch.setattr(saving, "_LARGEST_EMBEDDED", 0)
    passes = ["concat-matmul", "shard-optimizer"]
    _, losses = search_case(BERT, 2, tmp_path / "run", with_passes=passes)
    saved, data = tmp_path / "trained.onnx", BERT.with_suffix(".training.npz")
    invoke(
        "run",
        tmp_path / "run",
        "--inputs",
        data,
        "--outputs",
        tmp_path / "o.npz",
        "--trial",
        1,
        "--steps",
        4,
        "--save-model",
        saved,
    )

    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["losses"], losses[:4], rtol=1e-3)
    batch = dict(np.load(data))
    labels = batch.pop("labels")
    [output] = onnxruntime.InferenceSession(saved).run(None, batch)
    assert np.mean((output - labels) ** 2) == pytest.approx(losses[4], rel=1e-3)
    assert bool(list(tmp_path.glob("trained.onnx.*.data"))) == external


@pytest.mark.parametrize(("name", "dims"), [("mlp", SMALL), ("gpt", TEXT), ("llama", TEXT)])
def test_a_built_in_model_saves_as_onnx(name, dims, tmp_path):
    options = {"dims": dims, "train": True, "lr": 1e-30, "trials": 1}
    model = open_model(name, dims)
    graph = model.graph({}, model.sizes)
    inputs = make_up(graph)
    expected = evaluate(graph, inputs).outputs
    labels = inputs.get("input_ids", inputs.get("x"))
    with shardtune.search(name, 1, out=tmp_path / "run", **options) as run:
        run.train([{**inputs, "labels": labels}], save_model=tmp_path / "m.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(list(expected), inputs)
    assert_close(dict(zip(expected, outputs, strict=True)), expected)


def test_divergence_is_reported_and_damages_no_file(tmp_path):
    shardtune.search("mlp", 2, out=tmp_path / "run", dims=SMALL, train=True, lr=1e4, trials=2)
    np.savez(tmp_path / "x.npz", **mlp_batch())
    (saved := tmp_path / "m.onnx").write_text("precious")
    command = (
        "run",
        tmp_path / "run",
        "--inputs",
        tmp_path / "x.npz",
        "--outputs",
        tmp_path / "o.npz",
    )
    assert "not finite" in refusal(*command, "--steps", 50, "--save-model", saved)
    assert saved.read_text() == "precious"


def test_the_runs_own_model_is_not_overwritten(tmp_path):
    for suffix in (".onnx", ".training.json", ".training.npz"):
        (tmp_path / f"m{suffix}").write_bytes(BERT.with_suffix(suffix).read_bytes())
    run, _ = search_case(tmp_path / "m.onnx", 1, tmp_path / "run", trials=1)
    with pytest.raises(shardtune.OptionError, match="would overwrite"):
        run.train([arrays(BERT, "training")], save_model=tmp_path / "m.onnx")


def test_frozen_weights_are_named_and_stay(tmp_path):
    frozen = next(name for name in load_case(BERT).weights if "word_embeddings" in name)
    data, out = BERT.with_suffix(".training.npz"), tmp_path / "run"
    options = "--devices", 1, "--inputs", data, "--trials", 1, "--out", out
    result = invoke("search", BERT, *options, "--train", "--loss", "mse", "--freeze", "*word_emb*")
    assert f"Not trained: '{frozen}'" in result.stdout
    with shardtune.load(out) as run:
        run.train([dict(np.load(data))], save_model=tmp_path / "m.onnx")
    before, after = (
        {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
        for path in (BERT, tmp_path / "m.onnx")
    )
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert len(changed) > 20
    assert frozen not in changed
