"""`shardtune run`."""

from __future__ import annotations

from itertools import repeat
from pathlib import Path
from typing import Any

import click

from shardtune.cli.plugins import plugin_option

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--inputs", type=_FILE, metavar="FILE.npz", required=True, help="The data, by name.")
@click.option("--outputs", type=_FILE, metavar="FILE.npz", required=True, help="Where results go.")
@click.option("--trial", type=int, help="Whose plan to run.  [default: the best]")
@click.option("--model", metavar="PATH", help="The model, if it has moved.")
@click.option(
    "--steps", type=click.IntRange(min=1), help="Training steps on the batch.  [default: 1]"
)
@click.option(
    "--save-model",
    type=_FILE,
    metavar="FILE",
    help="Keep the trained weights, as .onnx or, for PyTorch, .safetensors.",
)
@click.option("--lr", type=float, help="The learning rate.  [default: the search's]")
@click.option("--weight-decay", type=float, help="[default: 0.01 for adamw, and otherwise 0]")
@click.option("--clip-norm", type=float, help="Scale the whole gradient down to this length.")
@click.option(
    "--checkpoint",
    metavar="FOLDER",
    help="Keep training in this folder or URI, and continue it.  [default: a new folder in RUN]",
)
@click.option(
    "--checkpoint-every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Steps between checkpoints.  [default: every 10 minutes]",
)
@click.option("--address", help="Join this Ray cluster instead of starting a private one.")
@plugin_option
def run(
    folder: str,
    inputs: Path,
    outputs: Path,
    trial: int | None,
    model: str | None,
    steps: int | None,
    save_model: Path | None,
    address: str | None,
    **training: Any,
) -> None:
    """Run a plan on the devices. Writes the model's outputs or, for training, `losses`."""
    from opgraph.ir.dims import format_shape
    from shardtune.common.files import read_arrays, write_arrays
    from shardtune.common.terminal import print_text
    from shardtune.run import Run
    from shardtune.storage.runs.reader import RunFolder
    from shardtune.training.outputs import check_output

    stored, batch = RunFolder(folder), read_arrays(inputs)
    others = {"--inputs": inputs, "--save-model": save_model}
    check_output("--outputs", outputs, stored, model, others)
    if save_model:
        check_output("--save-model", save_model, stored, model, {"--inputs": inputs})
    with Run(stored, model=model, address=address) as opened:
        if steps or save_model or any(value is not None for value in training.values()):
            batches = repeat(batch, steps or 1)
            losses = opened.train(batches, trial, save_model, progress=True, **training)
            results = {"losses": losses}
        else:
            results = opened.execute(batch, trial)
        kept = opened.checkpoint
    write_arrays(outputs, results)
    for name, array in results.items():
        print_text(f"{name}: {array.dtype}{format_shape(array.shape)}")
    if steps:
        print_text(
            f"loss: {results['losses'][0]:.6g} at first, {results['losses'][-1]:.6g} at last"
        )
    if kept:
        print_text(f"checkpoint: {kept}")
