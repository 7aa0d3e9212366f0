"""A complete fine-tune of a Hugging Face language model on a text file, under torchrun.

    python finetune.py search --devices 2 --run runs/two
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 finetune.py train --run runs/two

The same `train` command continues from its checkpoint, also with the run of another device count.
At the end, `--out` has the model as a Hugging Face folder. `with_ray_train.py` runs the same loop.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardtune

IGNORED = -100
WARM_UP_STEPS = 5


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    options.add_argument("--model", default="distilbert/distilgpt2")
    options.add_argument(
        "--text", type=Path, default=Path(__file__).parents[2] / "docs/reference/concepts.md"
    )
    options.add_argument("--run", type=Path, default="runs/finetune")
    options.add_argument("--devices", type=int, default=2)
    options.add_argument("--batch", type=int, default=6)
    options.add_argument("--sequence", type=int, default=32)
    options.add_argument("--steps", type=int, default=40)
    options.add_argument("--lr", type=float, default=5e-5)
    options.add_argument("--checkpoint", type=Path, default="checkpoint")
    options.add_argument("--checkpoint-every", type=int, default=20)
    options.add_argument("--out", type=Path, help="where to write the trained model")
    options.add_argument("--predict-only", action="store_true", help="search without measuring")
    return options


def batches(options: argparse.Namespace) -> Callable[[int], dict[str, torch.Tensor]]:
    """A step's batch depends on its number alone, so all ranks agree, also after a restart."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line for line in options.text.read_text().splitlines() if len(line.split()) > 2]

    def batch(step: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step)
        chosen = [
            lines[i] for i in torch.randint(len(lines), (options.batch,), generator=generator)
        ]
        shape = {"padding": True, "truncation": True, "max_length": options.sequence}
        tokens = tokenizer(chosen, **shape, return_tensors="pt")
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, IGNORED),
        }

    return batch


def search(options: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model).train()  # with dropout on
    how = {"predict_only": True, "trials": 4} if options.predict_only else {"backend": "torch"}
    with shardtune.search(
        model,
        devices=options.devices,
        inputs=batches(options)(0),
        train=True,
        optimizer="adamw",
        out=options.run,
        **how,
    ) as run:
        print(run.best)


def train(options: argparse.Namespace, report: Callable[[dict], None]) -> None:
    """Runs on every rank, once the process group exists."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    shardtune.parallelize(model, options.run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=WARM_UP_STEPS)
    first, batch = 0, batches(options)
    if (options.checkpoint / "checkpoint.json").exists():
        saved = model.load(options.checkpoint, optimizer)
        scheduler.load_state_dict(saved["scheduler"])
        first = saved["step"]
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in range(first + 1, options.steps + 1):
        own_rows = {name: x.tensor_split(ranks)[rank] for name, x in batch(step).items()}
        loss = model(**own_rows).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        report({"step": step, "loss": loss.item(), "norm": norm.item()})
        if step % options.checkpoint_every == 0:
            extra = {"step": step, "scheduler": scheduler.state_dict()}
            model.save(options.checkpoint, optimizer, extra)
    if options.out:
        model.save_pretrained(options.out)


def main() -> None:
    arguments = parser()
    arguments.add_argument("command", choices=["search", "train"])
    options = arguments.parse_args()
    if options.command == "search":
        search(options)
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train(options, lambda figures: dist.get_rank() or print(json.dumps(figures), flush=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
