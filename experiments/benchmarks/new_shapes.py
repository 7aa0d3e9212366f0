"""Measures what a new length of batch costs under `parallelize`, as a share of a step.

    python experiments/benchmarks/new_shapes.py [--ranks 2] [--recipe cp=2]

A small Llama trains on batches whose lengths come in random order and never repeat. Each batch
takes two steps in a row: the first at a new shape, and the second at a known one. Both are timed by
the CPU time of all ranks together, so other load on the machine matters little. The first lengths
are not counted.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shardtune

ROWS, VOCABULARY, LENGTHS = 4, 2000, range(32, 96)
UNCOUNTED, COUNTED = 5, 30


def llama() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2)
    return transformers.LlamaForCausalLM(config).train()


def batch(length: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(VOCABULARY, (ROWS, length), generator=generator)
    mask = torch.arange(length) < length - torch.arange(ROWS)[:, None]
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def train(rank: int, ranks: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'store'}", world_size=ranks, rank=rank)
    model = shardtune.parallelize(llama(), folder / "run", trial=0)

    def seconds(inputs: dict[str, torch.Tensor]) -> float:
        model.zero_grad()
        start = time.process_time()
        model.train_step(**inputs)
        return time.process_time() - start

    batches = map(batch, random.Random(0).sample(LENGTHS, UNCOUNTED + COUNTED))
    spent = torch.tensor([[seconds(each), seconds(each)] for each in batches])
    dist.all_reduce(spent)
    if rank == 0:
        new, known = spent[UNCOUNTED:].T
        shares = ((new - known) / known).tolist()
        print(f"a step at a known shape: {1e3 * known.mean():.1f} ms of CPU time")
        print(f"a new shape adds {(new - known).sum() / known.sum():.1%} in all")
        print(f"median {statistics.median(shares):.1%}, most {max(shares):.1%}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--recipe", default="zero=3")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"train": True, "backend": "torch", "predict_only": True, "trials": 1}
        sample, recipes = batch(64), [options.recipe]
        shardtune.search(
            llama(), options.ranks, inputs=sample, recipes=recipes, out=folder / "run", **settings
        )
        arguments = options.ranks, folder
        torch.multiprocessing.start_processes(train, arguments, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
