"""`hf:` and `weights=` give a model the values that `from_pretrained` gives it."""

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import core_model_loading as loading

import shardtune
from opgraph.errors import Error, ModelError
from opgraph.frontends.torch.tensors import owned_tensors
from opgraph.ir.region import Region
from opgraph.ir.sources import FileRange
from shardtune.models.model_kinds import open_model
from shardtune.pytorch.initial import initial_parts
from shardtune.pytorch.placement import Placement
from shardtune.pytorch.world import World
from shardtune.storage.checkpoints import hugging_face_names
from shardtune.storage.checkpoints.reader import StoredTensors

CHECKPOINT = Path(__file__).parents[1] / "fixtures/format-2/checkpoint-train"
SIZES = {"vocab_size": 17, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}


def saved(folder, kind="LlamaForCausalLM", **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**SIZES | settings))
    model.save_pretrained(folder)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def on_meta(model, kind=None):
    with torch.device("meta"):
        return (kind or type(model))(model.config)


def loaded(module, weights, ranks=1):
    """The first of `ranks` parts of each tensor."""
    owned = owned_tensors(module)
    shards = {
        name: SimpleNamespace(placement=Placement.spread(x.shape, ranks), dtype=x.dtype)
        for name, x in owned.items()
        if name == x.name and x.saved
    }
    stored = weights and StoredTensors.open(weights)
    return initial_parts(module, owned, shards, stored, World(), torch.device("cpu"))


def test_a_rank_reads_just_its_own_experts(tmp_path, monkeypatch):
    model = saved(tmp_path, "MixtralForCausalLM", num_local_experts=12)
    assert any(".w3." in key for key in StoredTensors.open(tmp_path).shapes)
    torch.testing.assert_close(loaded(on_meta(model), tmp_path), dict(model.state_dict()))
    sources = open_model(f"hf:{tmp_path}", {}).sources()
    for name, tensor in model.state_dict().items():
        source = pickle.loads(pickle.dumps(getattr(sources[name], "found", None)))
        np.testing.assert_array_equal(source.load(tuple(tensor.shape)), tensor)
    sizes, read = [], FileRange.read
    monkeypatch.setattr(FileRange, "read", lambda *a: sizes.append(a[2].size) or read(*a))
    parts = loaded(on_meta(model), tmp_path, ranks=4)
    assert sum(sizes) == sum(part.numel() for part in parts.values())


class Doubled(loading.ConversionOps):
    def convert(self, tensors, target_patterns, **_):
        return {target_patterns[0]: 2 * next(iter(tensors.values()))[0]}


@pytest.mark.parametrize(
    ("targets", "operations"),
    [
        (["a"], [loading.Transpose()]),
        (["a"], [loading.PermuteForRope()]),
        (["a", "b"], [loading.Interleave(dim=1), loading.Chunk(dim=1)]),
        (["a"], [Doubled()]),
    ],
)
def test_any_part_of_a_converted_tensor_is_right(targets, operations, tmp_path, monkeypatch):
    x, config = torch.randn(8, 6).bfloat16(), SimpleNamespace(num_attention_heads=2)
    safetensors.torch.save_file({"old": x}, tmp_path / "model.safetensors")
    rule, own = (loading.WeightConverter(["old"], [*targets], operations) for _ in range(2))
    own.add_tensor("a", "old", "old", x.clone)
    wanted = own.convert("a", config=config)
    monkeypatch.setattr(hugging_face_names, "get_model_conversion_mapping", lambda _: [rule])
    model = SimpleNamespace(base_model_prefix="model", config=config)
    stored = StoredTensors.open(tmp_path)
    found = hugging_face_names.tensors_in_files(model, wanted, {"old": "old"}, stored)
    assert found.keys() == set(targets)
    for name, each in found.items():
        assert (each.source.files is None) == isinstance(operations[0], Doubled)
        for region in (Region.whole(each.shape), Region(((1, 4, 5), range(1, 3)))):
            got = each.source.read(each.shape, region).astype("float32")
            np.testing.assert_array_equal(got, wanted[name].float().numpy()[region.index])


def test_the_configuration_is_what_auto_config_makes_of_it(tmp_path):
    saved(tmp_path / "a", "MistralForCausalLM")
    edit_config(tmp_path / "a", layer_types=["full_attention"], attn_implementation="some/kernel")
    module = open_model(f"hf:{tmp_path}/a", {}).module
    assert type(module) is transformers.MinistralForCausalLM
    assert module.config._attn_implementation == "sdpa"
    sizes = {"num_heads": 4, "n_groups": 1, "state_size": 4}
    model = saved(tmp_path / "b", "Mamba2ForCausalLM", **sizes)
    assert "__float__" in (tmp_path / "b/config.json").read_text()
    opened = open_model(f"hf:{tmp_path}/b", {})
    assert tuple(opened.module.config.time_step_limit) == tuple(model.config.time_step_limit)


def test_the_files_that_the_index_names_are_fetched(tmp_path, monkeypatch):
    model, name = saved(tmp_path / "hub"), "model.safetensors-00001-of-00001.safetensors"
    (tmp_path / "hub/model.safetensors").rename(tmp_path / "hub" / name)
    index = {"weight_map": dict.fromkeys(model.state_dict(), name)}
    (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps(index))

    def download(_, allow_patterns):
        for file in (x for pattern in allow_patterns for x in (tmp_path / "hub").glob(pattern)):
            (tmp_path / file.name).write_bytes(file.read_bytes())
        return tmp_path

    monkeypatch.setattr("shardtune.models.hugging_face.model.snapshot_download", download)
    assert open_model("hf:someone/model", {}).digest() == open_model(model, {}).digest()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": -1}, "1 to 512 layers"),
        ({"num_hidden_layers": 0}, "no layers"),
        ({"num_hidden_layers": 10**6}, "1 to 512 layers"),
        ({"vision_config": {"depths": [2, 10**9]}}, r"vision_config\.depths"),
        ({"num_labels": 10**9}, "1,000,000 labels"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps = NaN"),
        ({"hidden_size": -8}, "cannot build"),
        ({"architectures": ["BertForMaskedLM"]}, "does not go with"),
        (
            {"model_type": "bert", "architectures": None, "max_position_embeddings": 10**10},
            "buffers",
        ),
    ],
)
def test_a_configuration_past_the_limits_is_refused(changes, cause, tmp_path):
    transformers.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=cause):
        open_model(f"hf:{tmp_path}", {})


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_a_tensor_that_the_files_lack_is_an_error(name, tmp_path):
    model = saved(tmp_path)
    state = {key: x for key, x in model.state_dict().items() if key != name}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    for load in (lambda: loaded(model, tmp_path), open_model(f"hf:{tmp_path}", {}).digest):
        with pytest.raises(ModelError, match=f"lacks '{name}'"):
            load()


def test_a_new_head_is_named_and_drawn_as_transformers_draws_it(tmp_path, caplog):
    model, kind = saved(tmp_path), transformers.LlamaForSequenceClassification
    torch.manual_seed(0)
    wanted = dict(kind.from_pretrained(tmp_path).state_dict())
    module = on_meta(model, kind)
    torch.manual_seed(0)
    torch.testing.assert_close(loaded(module, tmp_path), wanted)
    assert "'score.weight' are not in" in caplog.text
    edit_config(tmp_path, architectures=[kind.__name__])
    drawn = open_model(f"hf:{tmp_path}", {}).sources()["score.weight"].load((2, 8))
    np.testing.assert_array_equal(drawn, wanted["score.weight"])


def test_a_plain_module_may_have_a_new_head_but_no_other_depth(tmp_path):
    def net(layers, classes):
        body = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        return nn.ModuleDict({"body": body, "head": nn.Linear(2, classes)})

    file, stored, fresh = tmp_path / "net.safetensors", net(2, 5), net(2, 3)
    safetensors.torch.save_file(stored.state_dict(), file)
    fresh.body = stored.body
    torch.testing.assert_close(loaded(fresh, file), dict(fresh.state_dict()))
    for layers, cause in ((1, "more layers"), (3, r"lacks 'body\.2\.weight'")):
        with pytest.raises(Error, match=cause):
            loaded(net(layers, 5), file)


def with_lora(model, **options):
    targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **targets, **options))


@pytest.mark.filterwarnings("ignore")
def test_a_peft_model_on_the_meta_device_loads_its_base(tmp_path):
    model = saved(tmp_path, "MixtralForCausalLM", num_local_experts=2)
    with torch.device("meta"):
        module = with_lora(on_meta(model))
    parts, wanted = loaded(module, tmp_path), with_lora(model).state_dict()
    assert parts.keys() == wanted.keys()
    for name, tensor in wanted.items():
        if "lora_A" in name:  # uniform within 1 / sqrt(fan_in)
            assert 0.2 < parts[name].abs().max() <= 8**-0.5
        elif "lora_embedding_B" in name:
            assert 0.4 < parts[name].std() < 2
        else:
            torch.testing.assert_close(parts[name], tensor)
    module.peft_config["default"].init_lora_weights = "pissa"
    with pytest.raises(ModelError, match=r"lora_A.*load that model first"):
        loaded(module, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_search_on_the_meta_device_serves_parallelize(tmp_path):
    model, ids = saved(tmp_path / "base"), torch.randint(17, (2, 5))
    batch, lora = {"input_ids": ids, "labels": ids}, peft.LoraConfig(target_modules=["q_proj"])
    with torch.device("meta"):
        module = peft.get_peft_model(on_meta(model), lora)
    options = {"train": True, "predict_only": True, "trials": 1, "dynamic": []}
    run = shardtune.search(module, 1, inputs=batch, out=tmp_path / "run", **options)
    with pytest.raises(shardtune.RunError, match="made up"):
        run.train([batch])
    shardtune.parallelize(module, run, weights=tmp_path / "base")
    torch.testing.assert_close(module(**batch).loss, model(**batch).loss)  # LoRA's B starts at 0.


def test_hf_reads_the_models_files_and_not_a_checkpoint_beside_them(tmp_path):
    weight = saved(tmp_path).lm_head.weight.detach()
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    source = open_model(f"hf:{tmp_path}", {}).sources()["lm_head.weight"]
    np.testing.assert_array_equal(source.load(tuple(weight.shape)), weight)
