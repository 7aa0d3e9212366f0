"""Gives exported recipes to Accelerate and, if it is installed, to torchtitan."""

import importlib
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import shardtune
from tests.support.cli import invoke

pytestmark = pytest.mark.slow

TRAINING = {"train": True, "optimizer": "adamw", "predict_only": True}
SCRIPT = """
import json, torch, transformers as t

(args,) = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses()
args.max_steps, args.save_strategy, args.max_grad_norm = 2, "no", 0
args.lr_scheduler_type, args.adam_epsilon = "constant", 1e-3
torch.manual_seed(0)
config = t.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
model, plain = t.LlamaForCausalLM(config), t.LlamaForCausalLM(config)
plain.load_state_dict(model.state_dict())
rows = torch.randint(32, (8, 8))
trainer = t.Trainer(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
trainer.train()
optimizer = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-3)
before = plain.lm_head.weight.clone()
for _ in range(2):
    plain(rows, labels=rows).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if args.process_index == 0:
    error, change = ((model.lm_head.weight - w).abs().max() for w in (plain.lm_head.weight, before))
    json.dump([args.world_size, error.item(), change.item()], open("result.json", "w"))
"""


def exported(run, target, trial, output):
    printed = invoke("export", run.path, "--to", target, "--trial", trial, "--output", output)
    return shlex.split(printed.stdout.splitlines()[-1])


def test_accelerate_trains_on_two_ranks_as_one_process_does(tmp_path):
    """Without GPUs, Accelerate runs only data parallelism."""
    options = {"recipes": ["dp=2,micro_batch=2,recompute=layers"], "trials": 1, "lr": 0.01}
    run = shardtune.search("llama", 2, out=tmp_path / "run", **TRAINING, **options)
    words = exported(run, "accelerate", 0, tmp_path / "config.yaml")
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = [
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            str(free.getsockname()[1]),
        ]
    line = [
        Path(sys.executable).with_name(words[0]),
        words[1],
        *place,
        *words[2:],
        "--use_cpu",
        "true",
    ]
    subprocess.run(line, cwd=tmp_path, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    ranks, error, change = json.loads((tmp_path / "result.json").read_text())
    assert ranks == 2 and error < 1e-5 and change > 1e-3


def test_accelerate_reads_every_kind_of_config(tmp_path):
    from accelerate import ParallelismConfig
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    recipes = ["dp=4,zero=2,micro_batch=1", "dp=4,zero=3,recompute=layers", "dp=2,tp=2,zero=3"]
    options = {"cluster": "h100:1x4", "recipes": recipes, "trials": 3, "dtype": "bfloat16"}
    run = shardtune.search("llama", out=tmp_path / "run", **TRAINING, **options)

    def parsed(trial):
        words = exported(run, "accelerate", trial, tmp_path / "config.json")
        return _validate_launch_command(launch_command_parser().parse_args(words[2:]))[0]

    zero, fsdp, both = map(parsed, range(3))
    assert zero.use_deepspeed and (zero.zero_stage, zero.gradient_accumulation_steps) == (2, 2)
    assert fsdp.use_fsdp and fsdp.fsdp_activation_checkpointing and fsdp.mixed_precision == "bf16"
    sizes = {f"{k}_size": vars(both)[f"parallelism_config_{k}_size"] for k in ("dp_shard", "tp")}
    assert ParallelismConfig(**sizes).total_size == both.num_processes == 4


def test_torchtitan_loads_and_checks_its_settings(tmp_path, monkeypatch):
    loader = pytest.importorskip("torchtitan.config").ConfigLoader()
    recipes = ["dp=8,zero=3,micro_batch=1,recompute=layers", "tp=2,pp=2,virtual=2,zero=1,sp=on"]
    recipes.append("cp=2,zero=3,micro_batch=1")
    options = {"cluster": "h100:1x8", "recipes": recipes, "trials": 3, "dtype": "bfloat16"}
    run = shardtune.search("llama3-8b", out=tmp_path / "run", **TRAINING, **options)
    monkeypatch.syspath_prepend(tmp_path)
    for trial, degrees in enumerate([(8, 1, 1, 1), (2, 2, 2, 1), (4, 1, 1, 2)]):
        words = exported(run, "torchtitan", trial, tmp_path / f"plan{trial}.py")
        importlib.invalidate_caches()
        config = loader.load(words[words.index("--module") :])
        kinds = "data_parallel_shard", "tensor_parallel", "pipeline_parallel", "context_parallel"
        assert tuple(getattr(config.parallelism, f"{kind}_degree") for kind in kinds) == degrees
        assert config.training.num_tokens_per_train_step == 128 * 8192
