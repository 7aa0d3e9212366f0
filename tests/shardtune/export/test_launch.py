"""The exports of a recipe. tests/slow/test_launch.py gives them to the frameworks themselves."""

import json
import shlex
import subprocess

import pytest

import shardtune
from strategy.frameworks import OBJECTIONS, Step
from strategy.recipe import Recipe
from tests.support.cli import invoke, refusal

SIZES = {"batch": 8, "sequence": 8, "width": 32, "hidden": 48, "vocab": 64, "layers": 2}
RECIPES = ["dp=4,zero=3", "dp=2,tp=2,sp=on,zero=1,micro_batch=2"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "c.toml").write_text(
        'device = "h100"\nhosts = 2\ndevices_per_host = 2\n'
        "[software]\ntensor_overlap = true\nnarrow_gradients = true\n"
    )
    options = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "predict_only": True}
    options |= {"cluster": folder / "c.toml", "recipes": RECIPES, "trials": 2}
    return shardtune.search("llama", dims=SIZES, out=folder / "run", **options).path


def command(run, target, trial, output):
    printed = invoke("export", run, "--to", target, "--trial", trial, "--output", output).stdout
    return printed.splitlines()[-1]


def test_megatron_gets_its_variable_and_what_was_priced(run, tmp_path):
    sharded, tensor = (command(run, "megatron", trial, tmp_path / "m") for trial in (0, 1))
    assert sharded.startswith(
        "CUDA_DEVICE_MAX_CONNECTIONS=8 torchrun --nproc-per-node 2 --nnodes 2"
    )
    assert tensor.startswith("CUDA_DEVICE_MAX_CONNECTIONS=1 ")
    assert "--grad-reduce-in-bf16 --tp-comm-overlap --optimizer adam --weight-decay 0.01" in tensor
    assert "--num-query-groups 2" in tensor and "--tp-comm-overlap" not in sharded


def test_a_file_name_stays_one_word_of_the_command(run, tmp_path):
    output = tmp_path / "a b; $(touch x)'.json"
    line = f"NODE_RANK=1 MASTER_ADDR=h; printf '%s\\n' {command(run, 'accelerate', 0, output)}"
    words = subprocess.check_output(["sh", "-c", line], cwd=tmp_path, text=True).splitlines()
    assert words[2:8] == [
        *("--config_file", str(output), "--machine_rank", "1", "--main_process_ip", "h")
    ]
    assert "--per_device_train_batch_size 2 --gradient_accumulation_steps 1" in shlex.join(words)
    config = json.loads(output.read_text())
    assert (config["distributed_type"], config["num_processes"]) == ("FSDP", 4)


def test_torchtitan_gets_a_module(run, tmp_path):
    assert "-m torchtitan.train" in command(run, "torchtitan", 1, tmp_path / "mine.py")
    text = (tmp_path / "mine.py").read_text()
    compile(text, "mine.py", "exec")
    assert "tensor_parallel_degree=2," in text and "num_tokens_per_train_step=64," in text
    options = "--to", "torchtitan", "--output", tmp_path / "a.toml"
    assert "must name a Python module" in refusal("export", run, *options)


def test_plain_fsdp_has_placements_in_dtensor(run, tmp_path):
    invoke("export", run, "--to", "dtensor", "--trial", 0, "--output", tmp_path / "d")
    weights = json.loads((tmp_path / "d").read_text())["weights"]
    assert {each["placements"][0]["kind"] for each in weights} == {"shard"}


@pytest.mark.parametrize(
    ("target", "recipe", "optimizer", "cause"),
    [
        ("megatron", "tp=4", "adam", "tp=4 to divide a layer's inner size of 50"),
        ("megatron", "dp=2,zero=1", "sgd", "only for adam and adamw"),
        ("accelerate", "pp=2", "adam", "no pipelines"),
        ("accelerate", "dp=2,tp=2,zero=1", "adam", "only beside FSDP"),
        ("torchtitan", "dp=2", "sgd", "not sgd"),
        ("torchtitan", "recompute=layers,recompute_layers=1", "adam", "all layers"),
    ],
)
def test_what_a_framework_cannot_follow(target, recipe, optimizer, cause):
    assert cause in OBJECTIONS[target](Recipe.parse(recipe), Step(optimizer, 4, 64, {32, 50}))


def test_a_search_for_megatron_knows_the_inner_sizes(tmp_path):
    options = "--devices", 2, "--train", "--predict-only", "--for", "megatron", "--out", tmp_path
    said = refusal("search", "llama", *options, "--dim", "hidden=49", "--recipe", "tp=2")
    assert "inner size of 49" in said
