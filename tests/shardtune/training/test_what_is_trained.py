"""Training a file changes what training its source model in PyTorch changes, and says so."""

import json
import random

import numpy as np
import onnx
import pytest
import torch
import transformers

import shardtune
from opgraph.training.step import Training
from passes.variants import expanded
from shardtune.models.model_kinds import open_model
from shardtune.models.parameters import parameter_of
from shardtune.models.workload import make_workload
from shardtune.options.settings import Settings
from tests.support.cli import invoke
from tests.support.layouts import picked_plan
from tests.support.onnx_files import model_of, normal, onnxruntime_outputs
from tests.support.plans import CASES, arrays, assert_close, make_space, run_plan

pytestmark = pytest.mark.usefixtures("on_threads")

REPORTS = CASES / "reports"
TRAINING_CASES = [
    *("causal-mask-initializer", "classes-on-axis-one", "clip-at-its-bound"),
    *("exported-group-norm", "exported-masked-encoder", "exported-regression-head"),
    *("one-element-parameters", "weights-in-constant-nodes"),
]
LONE = REPORTS / "one-element-parameters.onnx"


def workload_of(path, batch, training):
    return make_workload(open_model(path, {}), Settings(devices=1, training=training), batch)


def random_plans(step):
    rng = random.Random(0)
    for graph, devices in ((step, 1), (step, 3), (expanded(step), 3)):
        yield picked_plan(make_space(graph, (devices,)), rng.choice)


def assert_losses(workload, losses):
    """The last loss follows from every update before it."""
    for plan in random_plans(workload.step):
        outputs, _, _ = run_plan(plan, workload.inputs, steps=len(losses))
        np.testing.assert_allclose(outputs["loss"], losses[-1], rtol=1e-4)


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_losses_are_those_of_pytorch_under_random_plans(name):
    path = REPORTS / f"{name}.onnx"
    case = json.loads(path.with_suffix(".training.json").read_text())
    unfreeze = ("scale",) if path == LONE else ()
    training = Training(case["loss"], optimizer=case["optimizer"], lr=case["lr"], unfreeze=unfreeze)
    assert_losses(workload_of(path, arrays(path, "training"), training), case["losses"])


def test_default_attribute_of_a_function_under_random_plans():
    path = REPORTS / "function-default-attribute.onnx"
    workload = workload_of(path, arrays(path, "inputs"), None)
    for plan in random_plans(workload.step):
        assert_close(run_plan(plan, workload.inputs)[0], arrays(path, "expected"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A default export, a batch, and PyTorch's losses and logits in three steps of AdamW."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=29,
        hidden_size=16,
        intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(29, (4, 6))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    path = tmp_path_factory.mktemp("llama") / "llama.onnx"
    torch.onnx.export(model, (tokens,), path, verbose=False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, path, dict.fromkeys(("input_ids", "labels"), tokens.numpy()), losses


def test_an_exported_llama_trains_exactly_its_parameters(llama):
    model, path, batch, losses = llama
    workload = workload_of(path, batch, Training("causal-lm", optimizer="adamw"))
    step = workload.step
    found = [parameter_of(step, name) for name in step.gradients]
    assert len(found) == len(list(model.parameters()))
    assert {model.get_parameter(each.name) for each in found} == set(model.parameters())
    for name, each in zip(step.gradients, found, strict=True):
        shape = tuple(model.get_parameter(each.name).shape)
        assert step.weights[name].value.shape == shape[:: -1 if each.transposed else 1]
    assert_losses(workload, losses)


def test_both_copies_of_a_tied_weight_are_saved(llama, tmp_path):
    model, path, batch, losses = llama
    options = {"loss": "causal-lm", "optimizer": "adamw", "trials": 1, "predict_only": True}
    with shardtune.search(path, 1, inputs=batch, train=True, out=tmp_path / "r", **options) as run:
        got = run.train([batch] * 3, save_model=tmp_path / "trained.onnx")
    np.testing.assert_allclose(got, losses, rtol=1e-4)
    [logits] = onnxruntime_outputs(tmp_path / "trained.onnx", input_ids=batch["labels"]).values()
    want = model(torch.tensor(batch["labels"])).logits.detach()
    np.testing.assert_allclose(logits, want, atol=1e-4)


def test_patterns_match_parameter_names_and_spare_tables(llama):
    _, path, batch, _ = llama
    training = Training("causal-lm", freeze=("*",), unfreeze=("*n*",))
    step = workload_of(path, batch, training).step
    names = {parameter_of(step, name).name for name in step.gradients}
    assert "model.layers.0.self_attn.q_proj.weight" in names
    assert "model.layers.0.mlp.up_proj.weight" not in names
    assert all(name.endswith(".weight") for name in names)  # `unsqueeze_14` is a rotary table


def test_a_value_computed_from_a_parameter_is_not_trained(tmp_path):
    model = onnx.load(REPORTS / "exported-regression-head.onnx")
    [info] = (each for each in model.graph.value_info if each.name == "val_1")
    info.metadata_props[0].value = "['1.weight', 'exp', 'val_0']"
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(shardtune.ModelError, match=r"computed from '1\.weight'.*optimize=False"):
        workload_of(tmp_path / "m.onnx", None, Training("mse"))
    workload = workload_of(tmp_path / "m.onnx", None, Training("mse", freeze=("1.weight",)))
    assert "val_1" not in workload.step.gradients
    assert parameter_of(workload.step, "val_1") is None


def test_a_parameter_that_the_exporter_repeated_trains_as_one(tmp_path):
    class Token(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token = torch.nn.Parameter(torch.tensor(normal(1, 1, 3)))

        def forward(self, x):
            return torch.cat([self.token.expand(len(x), -1, -1), x], 1)

    model, x, labels = Token().eval(), torch.tensor(normal(4, 2, 3)), normal(4, 3, 3, seed=1)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", verbose=False)
    (model(x) - torch.tensor(labels)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    options = {"loss": "mse", "lr": 1, "trials": 1, "predict_only": True, "out": tmp_path / "r"}
    with shardtune.search(tmp_path / "m.onnx", 1, train=True, **options) as run:
        run.train([{"x": x.numpy(), "labels": labels}], save_model=tmp_path / "trained.onnx")
    [y] = onnxruntime_outputs(tmp_path / "trained.onnx", x=x.numpy()).values()
    np.testing.assert_allclose(y, model(x).detach(), atol=1e-6)


def summary_of(path, folder, *options):
    options = "--train", "--loss", "mse", "--predict-only", "--trials", 1, "--out", folder, *options
    return " ".join(invoke("search", path, "--devices", 1, *options).stdout.split())


def test_the_summary_names_what_is_not_trained_and_what_was_guessed(tmp_path):
    text = summary_of(LONE, tmp_path / "guessed")
    assert "Not trained: 'scale'." in text
    assert "Guessed to be: 'bias', 'w'. Guessed not to be: 'scale'." in text
    assert "Not trained: none." in summary_of(LONE, tmp_path / "all", "--unfreeze", "scale")
    text = summary_of(REPORTS / "exported-group-norm.onnx", tmp_path / "recorded")
    assert "Not trained: 'val_8', 'val_11'." in text
    assert "Guessed" not in text


def test_unfreeze_that_matches_nothing():
    with pytest.raises(shardtune.OptionError, match=r"--unfreeze 'gain' matches no .*'scale'"):
        workload_of(LONE, None, Training("mse", unfreeze=("gain",)))


@pytest.mark.parametrize("axis", [1, -1])
def test_labels_that_fit_either_axis_need_the_axis(axis, tmp_path):
    path, text = tmp_path / "m.onnx", "(float[2,3,3] x) => (float[] y) { y = Mul(x, w) }"
    onnx.save(model_of(text, w=np.ones(3, "f")), path)
    batch = {"x": normal(2, 3, 3), "labels": np.array([[0, 1, 2], [2, 2, 0]])}
    for sample in (batch, None):
        with pytest.raises(shardtune.OptionError, match="--class-axis 1 or --class-axis -1"):
            workload_of(path, sample, Training("cross-entropy"))
    options = "--train", "--loss", "cross-entropy", "--class-axis", axis, "--predict-only"
    invoke("search", path, "--devices", 1, "--trials", 1, "--out", tmp_path / "run", *options)
    logits, labels = torch.tensor(batch["x"]), torch.tensor(batch["labels"])
    want = torch.nn.functional.cross_entropy(logits.movedim(axis, 1), labels)
    with shardtune.load(tmp_path / "run") as run:
        np.testing.assert_allclose(run.execute(batch)["losses"], [want], rtol=1e-5)
