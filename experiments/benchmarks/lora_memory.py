"""Measures the peak memory of LoRA on a bfloat16 Llama, under `parallelize` and under FSDP2.

    python experiments/benchmarks/lora_memory.py [CASE...] [--prefetch]

Both sides train on 2 Gloo ranks in bfloat16, with float32 adapters and AdamW, on the same rows at
once. Each side has the settings that take the least memory: FSDP2 counts with the best of its
wrappings, and our plan gathers one weight at a time, unless `--prefetch` is given. A peak is the
most bytes that all tensors of a process take during the second step. The losses must agree.

The aim is at most FSDP2's peak on each rank, and a prediction within 10% of our own peak.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardtune

RANKS, VOCABULARY, MIB = 2, 4000, 2**20


class Case(NamedTuple):
    length: int
    """The tokens in each rank's row."""
    recompute: bool


CASES = {"short": Case(32, recompute=False), "long": Case(128, recompute=True)}


def lora_llama() -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=4, use_cache=False)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(base, adapters).train()


def batch_of(case: Case, rows: slice = slice(None)) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(VOCABULARY, (RANKS, case.length), generator=generator)[rows]
    return {"input_ids": ids, "labels": ids}


def fsdp2(case: Case, each_linear: bool) -> nn.Module:
    """Every unit is freed after its forward pass. A unit is a layer, or else each linear module."""
    model = lora_llama()
    llama = model.get_base_model()
    if case.recompute:
        llama.gradient_checkpointing_enable({"use_reentrant": False})
    units = [m for m in llama.model.layers.modules() if type(m) is nn.Linear and each_linear]
    units += [*llama.model.layers, llama.model.embed_tokens, llama.lm_head, model]
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    mesh = init_device_mesh("cpu", (RANKS,))
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    return model


def _storages(objects: list) -> set[StorageWeakRef]:
    """Of the tensors that own memory. A subclass that wraps another tensor has none."""
    plain = (x for x in objects if type(x) in (torch.Tensor, nn.Parameter) and not x.is_meta)
    return {StorageWeakRef(x.untyped_storage()) for x in plain}


class PeakMeter(TorchDispatchMode):
    """Adds up the live storages after each operator. It reads their sizes anew each time, since
    FSDP2 frees a weight by resizing its storage."""

    def __init__(self, ignored: set[StorageWeakRef]) -> None:
        super().__init__()
        self._live, self.peak = _storages(gc.get_objects()) - ignored, 0
        self.at_rest = self._total()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The subclass then calls operators on its plain tensors.
        result = func(*args, **(kwargs or {}))
        self._live |= _storages(tree_leaves((args, result)))
        self.peak = max(self.peak, self._total())
        return result

    def _total(self) -> int:
        self._live = {each for each in self._live if not each.expired()}
        storages = (torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in self._live)
        return sum(storage.nbytes() for storage in storages if storage is not None)


class Measured(NamedTuple):
    loss: float
    at_rest: int
    peak: int


def measure(build: Callable[[], nn.Module], case: Case) -> list[Measured]:
    """For each rank."""
    gc.collect()
    left_by_others = _storages(gc.get_objects())
    model, batch = build(), batch_of(case, slice(dist.get_rank(), dist.get_rank() + 1))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def step() -> float:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    gc.collect()
    with PeakMeter(left_by_others) as meter:
        loss = step()
    of_ranks = [None] * RANKS
    dist.all_gather_object(of_ranks, Measured(loss, meter.at_rest, meter.peak))
    return of_ranks


def compare(rank: int, folder: Path, predicted: dict[str, int]) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    for name, prediction in predicted.items():
        builders = {
            "ours": lambda run=folder / name: shardtune.parallelize(lora_llama(), run, outputs=[]),
            "FSDP2 by layer": partial(fsdp2, CASES[name], each_linear=False),
            "FSDP2 by linear": partial(fsdp2, CASES[name], each_linear=True),
        }
        found = {who: measure(build, CASES[name]) for who, build in builders.items()}
        losses = torch.tensor([[x.loss for x in each] for each in found.values()]).mean(1)
        torch.testing.assert_close(losses, losses[:1].expand_as(losses), rtol=2e-3, atol=0)
        if rank == 0:
            report(name, found, prediction)
    dist.destroy_process_group()


def report(name: str, found: dict[str, list[Measured]], prediction: int) -> None:
    for who, of_ranks in found.items():
        peaks = " and ".join(f"{each.peak / MIB:.2f}" for each in of_ranks)
        print(f"{name}, {who}: {of_ranks[0].at_rest / MIB:.2f} MiB at rest, peaks of {peaks} MiB")
    ours, *peers = ([each.peak for each in of_ranks] for of_ranks in found.values())
    ratio = max(own / min(others) for own, *others in zip(ours, *peers, strict=True))
    print(
        f"{name}: {ratio:.2f} of FSDP2's best peak; {prediction / MIB:.2f} MiB predicted, which is "
        f"{prediction / max(ours):.2f} of ours",
        flush=True,
    )


def predict(case: Case, out: Path, prefetch: bool) -> int:
    recipe = f"dp={RANKS},zero=3,recompute={'layers' if case.recompute else 'none'}"
    options = {"train": True, "optimizer": "adamw", "dtype": "bfloat16", "backend": "torch"}
    options |= {"recipes": [recipe], "predict_only": True, "trials": 1, "out": out}
    if not prefetch:
        options["without_passes"] = ["overlap", "fuse-collectives"]
    with shardtune.search(lora_llama(), RANKS, inputs=batch_of(case), **options) as run:
        return int(run.results["predicted_peak_bytes"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--prefetch", action="store_true", help="keep a recipe's usual passes")
    given = parser.parse_args()
    names = given.cases or list(CASES)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        predicted = {n: predict(CASES[n], Path(scratch, n), given.prefetch) for n in names}
        arguments = Path(scratch), predicted
        torch.multiprocessing.start_processes(compare, arguments, RANKS, start_method="fork")


if __name__ == "__main__":
    main()
