"""A recipe as a config file of Accelerate, and as arguments of Hugging Face's Trainer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from opgraph.serialize import Json
from shardtune.export.launch import Launch, RecipeTrial, Variable, shell_command

_PORT = 29500


def accelerate_launch(trial: RecipeTrial, output: Path) -> Launch:
    """Accelerate reads the file as JSON or as YAML, by its suffix, and this text is both."""
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "num_processes": trial.plan.devices,
        "num_machines": trial.hosts,
        "mixed_precision": "bf16" if trial.is_mixed else "no",
        **_sharding(trial),
    }
    words = ["accelerate", "launch", "--config_file", str(output.absolute())]
    if trial.hosts > 1:
        words += ["--machine_rank", Variable("NODE_RANK")]
        words += ["--main_process_ip", Variable("MASTER_ADDR"), "--main_process_port", str(_PORT)]
    command = shell_command({}, [*words, "train.py", *_trainer_arguments(trial)])
    advice = "train.py stands for your script, which takes Trainer's arguments."
    if trial.recipe.zero in (1, 2):
        advice += " It needs DeepSpeed."
    if rank := trial.folder.identity["lora"]:
        advice += f" It must add LoRA adapters of rank {rank} to all linear layers."
    if trial.recipe.tp > 1:
        advice += f" It must load the model with a tensor-parallel plan of size {trial.recipe.tp}."
    return Launch(json.dumps(config, indent=1) + "\n", command, advice)


def _sharding(trial: RecipeTrial) -> Json:
    recipe = trial.recipe
    if not recipe.zero:
        return {"distributed_type": "MULTI_GPU" if trial.plan.devices > 1 else "NO"}
    if recipe.zero < 3:
        deepspeed = {
            "zero_stage": recipe.zero,
            "gradient_accumulation_steps": trial.micro_batches,
            "deepspeed_multinode_launcher": "standard",
        }
        return {"distributed_type": "DEEPSPEED", "deepspeed_config": deepspeed}
    fsdp = {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": True,
        "fsdp_activation_checkpointing": recipe.recompute == "layers",
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }
    config = {"distributed_type": "FSDP", "fsdp_config": fsdp}
    if recipe.tp * recipe.cp > 1:
        degrees = zip(("dp_shard", "cp", "tp"), recipe.degrees, strict=True)
        config["parallelism_config"] = {f"parallelism_config_{k}_size": n for k, n in degrees}
    return config


def _trainer_arguments(trial: RecipeTrial) -> Iterator[str]:
    yield from ("--per_device_train_batch_size", str(trial.rows))
    yield from ("--gradient_accumulation_steps", str(trial.micro_batches))
    yield from ("--optim", "sgd" if trial.training.optimizer == "sgd" else "adamw_torch_fused")
    yield from ("--weight_decay", str(trial.training.usual_weight_decay))
    if trial.given_lr:
        yield from ("--learning_rate", str(trial.given_lr))
    if trial.is_mixed:
        yield from ("--bf16", "true")
    if trial.recipe.recompute == "layers" and trial.recipe.zero < 3:
        yield from ("--gradient_checkpointing", "true")
