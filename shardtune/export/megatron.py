"""A recipe as the flags of Megatron-LM's training scripts."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from opgraph.frontends.builtin import BUILT_IN
from shardtune.export.document import heading
from shardtune.export.launch import Launch, RecipeTrial, shell_command
from strategy.recipe import Recipe
from strategy.space.cutting import even_shares

_FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_SIZES = {
    "layers": "--num-layers",
    "width": "--hidden-size",
    "heads": "--num-attention-heads",
    "head_size": "--kv-channels",
    "hidden": "--ffn-hidden-size",
    "sequence": "--max-position-embeddings",
    "vocab": "--vocab-size",
    "experts": "--num-experts",
    "top_k": "--moe-router-topk",
}
_LLAMA = (
    "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--rotary-base 500000 --group-query-attention"
)


def megatron_launch(trial: RecipeTrial, output: Path) -> Launch:
    trial.check_trains_all()
    recipe, passes, model = trial.recipe, trial.plan.rewrites.passes, list(_model(trial))
    flags = [
        *_parallelism(recipe, trial.layers),
        *_recomputation(recipe),
        *("--micro-batch-size", str(trial.rows), "--global-batch-size", str(trial.global_rows)),
        *_data_parallelism(recipe, "overlap" in passes),
        *(["--bf16"] if trial.is_mixed else []),
        *(["--use-flash-attn"] if "fuse-attention" in passes else []),
        *(["--grad-reduce-in-bf16"] if trial.reduces_in_16_bits else []),
        *(["--tp-comm-overlap"] if recipe.sp and trial.software.get("tensor_overlap") else []),
        *_optimizer(trial),
    ]
    environment = _environment(recipe)
    words = [*trial.torchrun(), "pretrain_gpt.py", *model, "--seq-length", str(trial.positions)]
    command = shell_command(environment, [*words, *flags])
    document = heading(trial.folder, "megatron", trial.number) | {
        "devices": trial.plan.devices,
        "recipe": str(recipe),
        "flags": flags,
        "command_line": shlex.join(flags),
        "environment": environment,
        "command": command,
    }
    yours = "the data" if model else "the model, the data"
    advice = f"Add your flags for {yours}, the tokenizer and the learning rate's schedule."
    return Launch(json.dumps(document, indent=1), command, advice)


def _environment(recipe: Recipe) -> dict[str, str]:
    """Tensor and context parallelism need one queue on the GPU, so that a collective starts before
    the product that it overlaps. Megatron's FSDP refuses to run with only one."""
    if recipe.zero in _FSDP_STRATEGIES:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def _model(trial: RecipeTrial) -> Iterator[str]:
    """Only of a built-in model is it certain that these flags describe it."""
    built_in, sizes = trial.folder.description["model"]["path"], trial.folder.identity["dims"]
    if built_in not in BUILT_IN or "heads" not in sizes:
        return
    for name, flag in _SIZES.items():
        if name in sizes:
            yield from (flag, str(sizes[name]))
    if "kv_heads" in sizes:
        yield from (*_LLAMA.split(), "--num-query-groups", str(sizes["kv_heads"]))
    if not sizes.get("tied"):
        yield "--untie-embeddings-and-output-weights"
    yield from ("--attention-dropout", "0", "--hidden-dropout", "0")


def _optimizer(trial: RecipeTrial) -> Iterator[str]:
    """Megatron's `adam` is AdamW, and so plain Adam where the decay is 0."""
    name = trial.training.optimizer
    yield from ("--optimizer", "adam" if name.startswith("adam") else "sgd")
    if not name.startswith("adam"):
        yield from ("--sgd-momentum", "0.9" if name == "momentum" else "0")
    yield from ("--weight-decay", str(trial.training.usual_weight_decay))
    if trial.given_lr:
        yield from ("--lr", str(trial.given_lr))


def _parallelism(recipe: Recipe, layers: int) -> Iterator[str]:
    yield from ("--tensor-model-parallel-size", str(recipe.tp))
    yield from ("--pipeline-model-parallel-size", str(recipe.pp))
    yield from ("--context-parallel-size", str(recipe.cp))
    if recipe.ep > 1:
        yield from ("--expert-model-parallel-size", str(recipe.ep))
        yield from ("--expert-tensor-parallel-size", str(recipe.tp))
        yield from ("--moe-token-dispatcher-type", "alltoall", "--moe-grouped-gemm")
    if recipe.sp:
        yield "--sequence-parallel"
    chunks = recipe.pp * recipe.virtual
    if layers % chunks:  # E is the embedding, t a layer and L the loss.
        layout = "|".join(f"t*{count}" for count in even_shares(layers, chunks))
        yield from ("--pipeline-model-parallel-layout", f"E{layout}L")
    elif recipe.virtual > 1:
        yield from ("--num-layers-per-virtual-pipeline-stage", str(layers // chunks))


def _recomputation(recipe: Recipe) -> Iterator[str]:
    if recipe.recompute == "attention":
        yield from ("--recompute-granularity", "selective")
    elif recipe.recompute == "layers":
        yield from ("--recompute-granularity", "full")
        yield from ("--recompute-method", "block" if recipe.recompute_layers else "uniform")
        yield from ("--recompute-num-layers", str(recipe.recompute_layers or 1))


def _data_parallelism(recipe: Recipe, overlaps: bool) -> Iterator[str]:
    if recipe.zero:
        yield "--use-distributed-optimizer"
    if strategy := _FSDP_STRATEGIES.get(recipe.zero):
        yield from ("--use-megatron-fsdp", "--data-parallel-sharding-strategy", strategy)
        yield from ("--ckpt-format", "fsdp_dtensor", "--no-gradient-accumulation-fusion")
    if overlaps:
        yield "--overlap-grad-reduce"
    if overlaps and recipe.zero:
        yield "--overlap-param-gather"
