"""Fine-tunes distilgpt2 on shardtune's own devices, and compares every loss with PyTorch's.

    python examples/finetune/on_devices.py [--model NAME_OR_FOLDER]

It has a warm-up, clipping, weight decay, and an evaluation after every third step. Dropout is
switched off on both sides, since they draw different masks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardtune

STEPS, ROWS, LENGTH = 10, 2, 16
CLIP_NORM, WEIGHT_DECAY = 1.0, 0.1
TEXT = Path(__file__).parents[2] / "docs/reference/training.md"


def rate(step: int) -> float:
    return 1e-4 * min(1, (step + 1) / 4)


def is_evaluated(step: int) -> bool:
    return step % 3 == 2


def without_dropout(name: str, folder: Path) -> None:
    """The model's own weights, beside a changed configuration."""
    source = (
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns="*.safetensors")
    )
    AutoConfig.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).save_pretrained(
        folder
    )
    (folder / "model.safetensors").symlink_to(Path(source, "model.safetensors").absolute())


def on_devices(folder: Path, batches: list[dict], held_out: dict) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {"loss": [], "gradient norm": [], "evaluation": []}

    def note(step: shardtune.TrainingStep) -> None:
        found["loss"].append(step.loss)
        found["gradient norm"].append(step.gradient_norm or 0)
        found["evaluation"] += [run.evaluate(held_out)] if is_evaluated(step.step) else []

    options = {"train": True, "optimizer": "adamw", "trials": 3, "progress": True}
    with shardtune.search(f"hf:{folder}", 2, inputs=held_out, out=folder / "run", **options) as run:
        print(run.results[["origin", "status", "max_error"]], run.best, sep="\n")
        run.train(batches, lr=rate, weight_decay=WEIGHT_DECAY, clip_norm=CLIP_NORM, callback=note)
    return found


def in_pytorch(folder: Path, batches: list[dict], held_out: dict) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {"loss": [], "gradient norm": [], "evaluation": []}
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate(step)
        (loss := model(**batch).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        found["loss"].append(loss.item())
        found["gradient norm"].append(norm.item())
        with torch.no_grad():
            found["evaluation"] += [model(**held_out).loss.item()] if is_evaluated(step) else []
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one of GPT-2's kind")
    name = parser.parse_args().model
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text()[:3000])["input_ids"]
    rows = torch.tensor(tokens[: (STEPS + 1) * ROWS * LENGTH]).reshape(-1, ROWS, LENGTH)
    held_out, *batches = ({"input_ids": each, "labels": each} for each in rows)
    with tempfile.TemporaryDirectory() as folder:
        without_dropout(name, Path(folder))
        ours, theirs = (f(Path(folder), batches, held_out) for f in (on_devices, in_pytorch))
    for what in ours:
        print(f"{what}: {np.round(ours[what], 4)}")
        print(f"  at most {np.abs(np.subtract(ours[what], theirs[what])).max():.1e} from PyTorch's")
    for what in ("loss", "evaluation"):
        np.testing.assert_allclose(ours[what], theirs[what], rtol=0, atol=1e-3)


if __name__ == "__main__":
    main()
