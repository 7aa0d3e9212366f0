"""Times `parallelize` beside DDP and FSDP2, in the ordinary training loop on 2 Gloo ranks.

    python experiments/benchmarks/torch_speed.py [NAME...]

A step is `model(**batch).loss.backward()`, `clip_grad_norm_`, fused AdamW and `zero_grad`, on one
thread for each rank. Every step has another length, between three quarters of the longest and all
of it. Only `lora-padded` has padding. The plan is the one that `parallelize` finds by itself, and
is kept until `--plan` asks for a new one.

The contenders take turns on the same batches in the same processes, and must give the same losses.
The ratio is the median over the batches of our time over that of the faster peer. Memory is the
most that tensors take on a rank in a step of the longest batch, with weights and optimizer state.
"""

import argparse
import copy
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile

import shardtune

OUT = Path(__file__).parents[1] / "out" / "torch-speed"
RANKS = 2
WARM_UP = 3
"""Steps. `torch.compile` compiles for the first length, and for all lengths at the second."""
Batch = dict[str, torch.Tensor]


def llama(width: int = 768, hidden: int = 2048, vocabulary: int = 8000) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def lora() -> nn.Module:
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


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


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    rows: int
    """Of all ranks together."""
    longest: int
    rounds: int
    compiled: bool = False
    padded: bool = False
    """A rank's rows are from half the step's length to all of it, and padded at the end."""


WORKLOADS = {
    "llama-small": Workload(llama, 2, 64, 21),
    "llama-large": Workload(llama, 8, 256, 11),
    "llama-large-compiled": Workload(llama, 8, 256, 11, compiled=True),
    "vocabulary-128k": Workload(partial(llama, 512, 1408, 128_000), 8, 256, 3),
    "lora": Workload(lora, 8, 256, 11),
    "lora-padded": Workload(lora, 8, 256, 11, padded=True),
    "mixtral": Workload(mixtral, 8, 128, 15),
}


def own_batches(workload: Workload, vocabulary: int, count: int) -> list[Batch]:
    """This rank's rows. The first batch is the longest."""
    generator, longest = torch.Generator().manual_seed(0), workload.longest
    shorter = 1 + torch.randperm(longest // 4, generator=generator)
    batches = []
    for cut in [0, *itertools.islice(itertools.cycle(shorter.tolist()), count - 1)]:
        ids = torch.randint(vocabulary, (workload.rows, longest - cut), generator=generator)
        own = ids.chunk(RANKS)[dist.get_rank()].clone()
        batches.append({"input_ids": own, "labels": own.clone()})
        if workload.padded:
            lengths = torch.linspace(0.5, 1, len(own))[:, None] * own.shape[1]
            mask = torch.arange(own.shape[1]) < lengths
            batches[-1] |= {"attention_mask": mask.long(), "labels": own.masked_fill(~mask, -100)}
    return batches


def ddp(model: nn.Module, compiled: bool) -> nn.Module:
    options = {"gradient_as_bucket_view": True, "static_graph": True, "forward_sync_buffers": False}
    wrapped = nn.parallel.DistributedDataParallel(model, **options)
    if compiled:
        wrapped.compile()
    return wrapped


def fsdp2(model: Any, compiled: bool) -> nn.Module:
    """Compiled layer by layer and with its loss, as in torchtitan."""
    mesh, layers = init_device_mesh("cpu", (RANKS,)), model.get_decoder().layers
    if compiled:
        model.loss_function = torch.compile(model.loss_function)
        for module in (*layers, model.get_decoder().norm):
            module.compile()
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


class Loop:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.trained = model, [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def step(self, batch: Batch) -> float:
        (loss := self.model(**batch).loss).backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def timed(self, batch: Batch) -> tuple[float, float]:
        """A step's seconds on the slower rank, and the mean of the ranks' losses."""
        dist.barrier()
        start = time.perf_counter()
        loss = torch.tensor(self.step(batch) / RANKS)
        dist.all_reduce(loss)
        return time.perf_counter() - start, loss.item()

    def peak_bytes(self, batch: Batch) -> int:
        state = [x for own in self.optimizer.state.values() for x in own.values()]
        is_ddp = isinstance(self.model, nn.parallel.DistributedDataParallel)
        buckets = self.trained if is_ddp else []
        with profile(profile_memory=True) as recorded:
            self.step(batch)
        events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        allocated = max(itertools.accumulate(event.nbytes() for event in events))
        most = torch.tensor(own_bytes([*self.model.parameters(), *state, *buckets]) + allocated)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)


def own_bytes(tensors: Iterable[Any]) -> int:
    return sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in tensors)


def parallelized(name: str, model: nn.Module, first: Batch) -> nn.Module:
    options = {"out": OUT / name.removesuffix("-compiled"), "compile": WORKLOADS[name].compiled}
    return shardtune.parallelize(model, inputs=first, **options)


def compare(name: str, options: argparse.Namespace) -> str:
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model: Any = workload.model().train()
    rounds = options.rounds or workload.rounds
    batches = own_batches(workload, model.config.vocab_size, WARM_UP + rounds)
    loops = {"ours": Loop(parallelized(name, copy.deepcopy(model), batches[0]))}
    if options.plan:
        return f"{name}: planned"
    loops["DDP"] = Loop(ddp(copy.deepcopy(model), workload.compiled))
    loops["FSDP2"] = Loop(fsdp2(model, workload.compiled))
    seconds: dict[str, list[float]] = {who: [] for who in loops}
    for batch in batches[0 if workload.compiled else WARM_UP - 1 :]:
        times, losses = zip(*(loop.timed(batch) for loop in loops.values()), strict=True)
        torch.testing.assert_close(losses, losses[:1] * len(loops), rtol=1e-5, atol=0)
        for who, each in zip(loops, times, strict=True):
            seconds[who].append(each)
    seconds = {who: each[-rounds:] for who, each in seconds.items()}
    medians = {who: statistics.median(each) for who, each in seconds.items()}
    peer = min(("DDP", "FSDP2"), key=medians.__getitem__)
    ratios = [ours / theirs for ours, theirs in zip(seconds["ours"], seconds[peer], strict=True)]
    peaks = {who: loop.peak_bytes(batches[0]) / 2**20 for who, loop in loops.items()}
    figures = (f"{who} {medians[who] * 1e3:.0f} ms and {peaks[who]:.0f} MiB" for who in loops)
    return (
        f"{name}: {', '.join(figures)}\n  {statistics.median(ratios):.2f} of the time of {peer} "
        f"(from {min(ratios):.2f} to {max(ratios):.2f}), in "
        f"{peaks['ours'] / min(peaks['DDP'], peaks['FSDP2']):.2f} of the smaller peer's memory"
    )


def on_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    for name in options.workloads:
        torch.compiler.reset()
        result = compare(name, options)
        if rank == 0:
            print(result, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, help="timed steps of each contender")
    parser.add_argument("--plan", action="store_true", help="find new plans, and time nothing")
    options = parser.parse_args()
    for name in options.workloads if options.plan else ():
        shutil.rmtree(OUT / name, ignore_errors=True)
    # torchrun gives each rank one thread in this way.
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "KINETO_LOG_LEVEL": "6"}
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(on_rank, (f"{scratch}/store", options), RANKS)


if __name__ == "__main__":
    main()
