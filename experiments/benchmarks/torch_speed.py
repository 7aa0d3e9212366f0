"""Times `parallelize` beside DDP, FSDP2 and a hand-written tensor-parallel plan, all eager.

    python experiments/benchmarks/torch_speed.py search [NAME...]   finds the plans
    python experiments/benchmarks/torch_speed.py two [NAME...]      2 Gloo ranks, beside the peers
    python experiments/benchmarks/torch_speed.py one [NAME...]      1 rank, beside the plain module

A step is forward, backward and fused AdamW, on one thread per rank. The contenders take turns in
the same processes, and medians are compared. Memory is the most that tensors take in a step, with
weights and optimizer state. Before timing, every contender must give the same losses.
"""

import argparse
import copy
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.profiler import profile

import shardtune

OUT = Path(__file__).parents[1] / "out" / "torch-speed"
Batch = dict[str, torch.Tensor]
Step = Callable[[], float]


class Mlp(nn.Module):
    """The built-in `mlp`, at the sizes of the benchmark's `mlp-wide`."""

    def __init__(self, width: int = 2048, hidden: int = 8192) -> None:
        super().__init__()
        up, down = (width, hidden, False), (hidden, width, False)
        blocks = (nn.Sequential(nn.Linear(*up), nn.ReLU(), nn.Linear(*down)) for _ in range(2))
        self.layers = nn.Sequential(*blocks)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def llama() -> nn.Module:
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": 8000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def mixtral() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 8000}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 2}
    config = transformers.MixtralConfig(
        **sizes, **heads, **experts, num_hidden_layers=2, use_cache=False
    )
    model = transformers.MixtralForCausalLM(config)
    model.set_experts_implementation("grouped_mm")
    return model


def gpt2() -> nn.Module:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": 8000, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=2, use_cache=False, **tokens, **rates)
    return transformers.GPT2LMHeadModel(config)


def resnet() -> nn.Module:
    sizes = {"hidden_sizes": [64, 128, 256], "depths": [1, 1, 1], "num_labels": 10}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config)


def text(rows: int, length: int) -> Batch:
    ids = torch.randint(8000, (rows, length))
    return {"input_ids": ids, "labels": ids}


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    has_peers: bool = True
    """False if it is only timed on one rank."""


WORKLOADS = {
    "llama-small": Workload(llama, lambda: text(2, 64)),
    "llama-large": Workload(llama, lambda: text(8, 256)),
    "mlp-wide": Workload(Mlp, lambda: {name: torch.randn(32, 2048) for name in ("x", "labels")}),
    "mixtral": Workload(mixtral, lambda: text(8, 128)),
    "gpt2": Workload(gpt2, lambda: text(4, 128), has_peers=False),
    "resnet": Workload(
        resnet,
        lambda: {"pixel_values": torch.randn(16, 3, 96, 96), "labels": torch.randint(10, (16,))},
        has_peers=False,
    ),
}


def build(name: str) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    return WORKLOADS[name].model().train(), WORKLOADS[name].batch()


def search(name: str, devices: int, measured: bool, trials: int) -> Path:
    model, batch = build(name)
    shutil.rmtree(out := OUT / f"{name}-{devices}", ignore_errors=True)
    how = {"backend": "torch"} if measured else {"predict_only": True}
    options = {"train": True, "optimizer": "adamw", "trials": trials, "out": out, **how}
    with shardtune.search(model, devices, inputs=batch, **options) as run:
        print(f"{name} on {devices}: {run.best}, with {', '.join(run.best.passes)}", flush=True)
    return out


def optimizer_of(module: nn.Module) -> torch.optim.Optimizer:
    """A fused kernel cannot take DTensors and plain tensors together."""
    groups = [
        {"params": members}
        for kind in (False, True)
        if (members := [p for p in module.parameters() if isinstance(p, DTensor) == kind])
    ]
    return torch.optim.AdamW(groups, lr=1e-5, fused=True)


def stepping(module: nn.Module, gradients: Callable[[], torch.Tensor]) -> Step:
    optimizer = optimizer_of(module)

    def step() -> float:
        loss = gradients()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step.optimizer = optimizer  # type: ignore[attr-defined]
    return step


def by_autograd(module: nn.Module, batch: Batch) -> Step:
    def gradients() -> torch.Tensor:
        (loss := module(**batch)["loss"]).backward()
        return loss

    return stepping(module, gradients)


def ours(model: nn.Module, batch: Batch, run: Path) -> Step:
    sharded = shardtune.parallelize(model, run)
    return stepping(sharded, lambda: sharded.train_step(**batch))


def own_rows(batch: Batch) -> Batch:
    return {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}


def ddp(model: nn.Module, batch: Batch) -> Step:
    options = {"gradient_as_bucket_view": True, "static_graph": True, "forward_sync_buffers": False}
    return by_autograd(nn.parallel.DistributedDataParallel(model, **options), own_rows(batch))


def fsdp2(model: nn.Module, batch: Batch) -> Step:
    mesh = init_device_mesh("cpu", (2,))
    for module in (*getattr(model, "model", model).layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return by_autograd(model, own_rows(batch))


def tensor_parallel(model: nn.Module, batch: Batch) -> Step:
    """Megatron's plan, with the vocabulary and the loss split too."""
    mesh = init_device_mesh("cpu", (2,))
    if isinstance(model, Mlp):
        plan = {"layers.*.0": ColwiseParallel(), "layers.*.2": RowwiseParallel()}
        return by_autograd(parallelize_module(model, mesh, plan), batch)
    columns = [f"self_attn.{x}_proj" for x in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{x}_proj": RowwiseParallel() for x in ("self_attn.o", "mlp.down")}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, mesh, plan)
    labels = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100).flatten()

    def gradients() -> torch.Tensor:
        logits = model(input_ids=batch["input_ids"]).logits
        with loss_parallel():
            (loss := nn.functional.cross_entropy(logits.flatten(0, 1), labels)).backward()
        return loss.to_local()

    return stepping(model, gradients)


def medians(steps: dict[str, Step], rounds: int, clock: Callable[[], float]) -> dict[str, float]:
    together = dist.is_initialized()
    losses = torch.tensor([[step(), step()] for step in steps.values()])
    if together:  # the mean over equal shares of the batch is the whole batch's loss
        dist.all_reduce(losses.div_(dist.get_world_size()))
    torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=1e-4, atol=0)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if together:
                dist.barrier()
            start = clock()
            step()
            if together:
                dist.barrier()
            seconds[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def peak_bytes(step: Step) -> int:
    state = step.optimizer.state  # type: ignore[attr-defined]
    held = sum(x.nbytes for weight, own in state.items() for x in (weight, *own.values()))
    with profile(profile_memory=True) as recorded:
        step()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return held + max(itertools.accumulate(event.nbytes() for event in events))


def one_rank(name: str, options: argparse.Namespace) -> None:
    run, (model, batch) = search(name, 1, False, options.trials), build(name)
    steps = {"ours": ours(copy.deepcopy(model), batch, run), "plain": by_autograd(model, batch)}
    seconds = medians(steps, options.rounds, options.clock)
    peaks = {who: peak_bytes(step) / 2**20 for who, step in steps.items()}
    print(
        f"{name}: {seconds['ours'] * 1e3:.0f} ms, {seconds['ours'] / seconds['plain']:.2f} of the "
        f"plain module's; {peaks['ours']:.0f} MiB, {peaks['ours'] / peaks['plain']:.2f} of its",
        flush=True,
    )


def two_ranks(rank: int, store: str, names: list[str], options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    for name in names:
        model, batch = build(name)
        steps = {"ours": ours(copy.deepcopy(model), batch, OUT / f"{name}-2")}
        peers = {"DDP": ddp, "FSDP2": fsdp2, "tensor parallel": tensor_parallel}
        if name == "mixtral":  # PyTorch's tensor-parallel styles do not cover experts.
            del peers["tensor parallel"]
        steps |= {who: peer(copy.deepcopy(model), batch) for who, peer in peers.items()}
        seconds = medians(steps, options.rounds, options.clock)
        times = ", ".join(f"{who} {each * 1e3:.0f} ms" for who, each in seconds.items())
        of_data_parallel = seconds["ours"] / min(seconds["DDP"], seconds["FSDP2"])
        of_best = seconds["ours"] / min(seconds[who] for who in peers)
        if rank == 0:
            ratios = f"{of_data_parallel:.2f} of DDP or FSDP2, {of_best:.2f} of the best peer"
            print(f"{name}: {times}; {ratios}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("command", choices=["search", "two", "one"])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--predict-only", action="store_true", help="search without measuring")
    clocks = {"action": "store_const", "const": time.process_time, "default": time.perf_counter}
    parser.add_argument("--cpu-time", dest="clock", help="for tuning on a busy machine", **clocks)
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    with_peers = [name for name in names if WORKLOADS[name].has_peers]
    torch.set_num_threads(1)
    if options.command == "two":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(two_ranks, (f"{scratch}/store", with_peers, options), 2)
    for name in with_peers if options.command == "search" else ():
        search(name, 2, not options.predict_only, options.trials)
    for name in names if options.command == "one" else ():
        one_rank(name, options)


if __name__ == "__main__":
    main()
