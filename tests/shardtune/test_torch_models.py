"""PyTorch's kinds of MODEL, from the search to a saved checkpoint."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import shardtune
from opgraph.errors import InputError, ModelError, OptionError, RunError
from opgraph.training.step import Training
from shardtune.export.document import plan_document
from shardtune.models.model_kinds import open_model
from shardtune.storage.runs.reader import RunFolder
from tests.support import torch_models
from tests.support.cli import invoke
from tests.support.torch_oracle import assert_same_outputs, assert_same_step, imported


class Small(nn.Module):
    """Has a tied weight, running statistics, and a buffer that is in no state dict."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.register_buffer("ramp", torch.arange(6.0), persistent=False)

    def forward(self, x, scale=1.0):
        y = self.second(self.norm(self.first(x)).tanh()) * self.ramp * scale
        return {"loss": (y - x).square().mean(), "y": y}


def rows(count):
    return {"x": torch.randn(count, 6, generator=torch.Generator().manual_seed(count))}


def predicted(model, out, **options):
    return shardtune.search(model, 2, out=out, predict_only=True, trials=1, **options)


def test_a_module_trains_as_in_pytorch_and_its_state_dict_loads_back(on_threads, tmp_path):
    model, batches = Small(), [{**rows(count), "scale": 0.5} for count in (8, 5, 3)]
    options = {"train": True, "lr": 0.1, "dynamic": ["batch"], "trials": 3}
    with shardtune.search(model, 2, inputs=batches[0], out=tmp_path / "run", **options) as run:
        assert set(run.results["status"]) == {"ok"}
        losses = run.train(batches, save_model=tmp_path / "trained.safetensors")
        with pytest.raises(InputError, match=r"'scale' is 2, but the plan was made for 0\.5"):
            run.train([{**rows(4), "scale": 2}])
        with pytest.raises(OptionError, match=r"name a \.safetensors file"):
            run.train(batches, save_model=tmp_path / "trained.onnx")

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, got in zip(batches, losses, strict=True):
        optimizer.zero_grad()
        (loss := model(**batch)["loss"]).backward()
        optimizer.step()
        assert got == pytest.approx(loss.item(), rel=1e-5)
    saved = safetensors.torch.load_file(tmp_path / "trained.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()))


def test_a_search_does_not_continue_for_another_graph_with_the_same_weights(tmp_path):
    model = Small()
    predicted(model, tmp_path, inputs=rows(4), train=True)
    predicted(model, tmp_path, inputs=rows(4), train=True)
    model.norm.eval()
    with pytest.raises(RunError, match="the model's graph changed"):
        predicted(model, tmp_path, inputs=rows(4), train=True)


def test_a_stored_run_opens_without_torch_and_a_pytorch_model_asks_for_it(tmp_path):
    predicted(Small(), tmp_path / "run", inputs=rows(4), train=True)
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import shardtune
        from shardtune.cli import main
        assert len(shardtune.load("run").operators)
        export = "export run --to dtensor --output plan.json"
        for words in ("show run", export, "search hf:x --devices 2"):
            sys.argv[1:] = words.split()
            try:
                main()
            except SystemExit as stop:
                print("status", stop.code or 0)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "status 1" not in done.stdout and done.stdout.endswith("status 2\n"), done.stderr
    assert "pip install 'shardtune[torch]'" in done.stderr
    weights = json.loads((tmp_path / "plan.json").read_text())["weights"]
    assert {w["parameter"] for w in weights} == Small().state_dict().keys() - {"second.weight"}


def test_a_modules_own_tensors_are_exported_and_draw_no_warning(tmp_path, caplog):
    """Equal weights are no sign of an exporter's copies, and dropout's counter is not a buffer."""
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6))
    model[3].load_state_dict(model[0].state_dict())
    model[0].requires_grad_(False)
    options = {"train": True, "loss": "mse", "unfreeze": ["0.weight"], "for_": "dtensor"}
    predicted(
        model, tmp_path, inputs=dict.fromkeys(("input", "labels"), torch.ones(4, 6)), **options
    )
    assert not [each.message for each in caplog.records if each.levelname == "WARNING"]
    plan = RunFolder(tmp_path).plan(0)
    assert plan.graph.gradients.keys() == dict(model.named_parameters()).keys() - {"0.bias"}
    weights = plan_document(plan, "dtensor", 2)["weights"]
    assert {each["parameter"] for each in weights} == model.state_dict().keys()


def test_a_function_gives_the_same_random_weights_each_time(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build(width=3): return torch.nn.Linear(width, 2)"
    )
    first, second = (open_model(f"{tmp_path}/net.py:build", {"width": 5}) for _ in range(2))
    assert first.digest() == second.digest()
    assert first.state_dict["weight"].shape == (2, 5)


def saved_program(path, model, batch, **options):
    torch.export.save(torch.export.export(model, (), batch, **options), path)
    return path


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    model, path = Small(), tmp_path_factory.mktemp("program") / "small.pt2"
    sizes = {"x": {0: Dim("rows", max=9)}}
    return model, saved_program(path, model, rows(4), dynamic_shapes=sizes)


def rewritten(path, target, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_a_pt2_file_keeps_its_names_its_ties_and_its_dynamic_sizes(program):
    model, path = program
    graph = imported(path, rows(5), Training(), ["batch"])
    assert_same_step(graph, model, rows(7))
    assert list(imported(path, rows(5)).outputs) == ["loss", "y"]
    with pytest.raises(InputError, match="needs 9 >= batch"):
        imported(path, rows(10))


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_the_pickles_and_the_python_in_a_pt2_file_are_never_run(program, tmp_path):
    (model, path), mark = program, tmp_path / "ran"
    code = f"open('{mark}', 'w')"

    def edited(old, new):
        def change(name, data):
            return data.replace(old.encode(), new.encode()) if name.endswith(".json") else data

        return rewritten(path, tmp_path / "edited.pt2", change)

    def with_traps(name, data):
        if "sample_inputs" in name:
            return pickle.dumps(_Touch(mark))
        if name.endswith("models/model.json"):
            return json.dumps(json.loads(data) | {"guards_code": [code]})
        return data

    trapped = rewritten(path, tmp_path / "trapped.pt2", with_traps)
    assert_same_step(imported(trapped, rows(5), Training()), model, rows(5))
    for old, new, cause in [
        ('"use_pickle": false', '"use_pickle": true', r"stores 'first\.weight' as a pickle"),
        ('"expr_str": "', f'"expr_str": "{code} and ', "expr_str .* is not plain data"),
        ('"name": "x"', f'"name": "x={code}"', "name .* is not plain data"),
        ("torch.ops.aten.tanh.default", "torch.load", "target .* is not plain data"),
    ]:
        with pytest.raises(ModelError, match=cause):
            open_model(edited(old, new), {})
    assert not mark.exists()


def test_a_damaged_pt2_file_is_refused(program, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(program[1].read_bytes()[:900])
    with pytest.raises(ModelError, match="is damaged"):
        open_model(tmp_path / "cut.pt2", {})


def test_a_hugging_face_folder_in_bfloat16_is_read_as_float32(tmp_path):
    model, batch = torch_models.build("qwen3"), torch_models.batch("qwen3")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert_same_step(imported(f"hf:{tmp_path}", batch, Training()), model.float(), batch)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_devices_can_read_a_hugging_face_folder_for_themselves(name, tmp_path):
    """GPT-2 is saved as the hub has it: without the prefix, and without its tied head."""
    model = torch_models.build(name)
    (model.transformer if name == "gpt2" else model).save_pretrained(tmp_path, max_shard_size="8KB")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    sources = open_model(f"hf:{tmp_path}", {}).sources()
    assert len({file for key in model.state_dict() for file in sources[key].files}) > 1
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(sources[key].load(tuple(tensor.shape)), tensor)


def test_a_head_that_the_files_lack_is_drawn_by_transformers(tmp_path):
    model = torch_models.build("llama")
    model.model.save_pretrained(tmp_path)
    model.config.update({"architectures": [type(model).__name__], "tie_word_embeddings": False})
    model.config.save_pretrained(tmp_path)
    sources = open_model(f"hf:{tmp_path}", {}).sources()
    assert sources["model.norm.weight"].files
    assert sources["lm_head.weight"].load(tuple(model.lm_head.weight.shape)).std() > 0


def test_the_layers_that_a_folded_plan_leaves_out_are_not_called_untrained(tmp_path):
    config = torch_models.build("llama").config
    config.num_hidden_layers = 8
    config.save_pretrained(tmp_path)
    options = "--train", "--predict-only", "--trials", 1, "--out", tmp_path / "run"
    text = " ".join(invoke("search", f"hf:{tmp_path}", "--devices", 2, *options).stdout.split())
    assert f"{3 + 8 * 9} weights" in text
    assert "layers." not in text.partition("Not trained:")[2].partition("Run folder")[0]


def test_a_prediction_needs_only_the_configuration(tmp_path):
    torch_models.build("llama").config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(_Touch(tmp_path / "ran")))
    run = predicted(f"hf:{tmp_path}", tmp_path / "run", train=True, dims={"batch": 4})
    stored = json.loads((run.path / "run.json").read_text())
    assert stored["identity"]["dims"] == {"batch": 4, "sequence": 64}
    with pytest.raises(ModelError, match=r"has no model\.safetensors.*--predict-only"):
        open_model(f"hf:{tmp_path}", {}).digest()
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_own_code_is_refused(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="own code is never run"):
        open_model(f"hf:{tmp_path}", {})


def test_a_model_on_the_meta_device_gets_its_rotary_frequencies():
    real, batch = torch_models.build("llama"), torch_models.batch("llama")
    with torch.device("meta"):
        model = type(real)(real.config)
    graph = imported(model, batch)

    assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))
    assert graph.weights.keys() == real.state_dict().keys()
    assert all(np.isfinite(weight.load()).all() for weight in graph.weights.values())
    assert_same_outputs(graph.with_sources(open_model(real, {}).sources()), real, batch)
