"""`shardtune search`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from shardtune.cli.backend import accelerator_option, backend_option
from shardtune.cli.plugins import plugin_option
from shardtune.cli.timeout import seconds_left, timeout_option
from shardtune.options import choices


def _assignments(option: str, form: str, given: Sequence[str]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in given]
    for text, (name, _, value) in zip(given, pairs, strict=True):
        if not name.strip() or not value.strip():
            raise click.BadParameter(f"'{text}' is not {form}.", param_hint=option)
    # A name that is given again takes the later place too, since the order of pins matters.
    assigned: dict[str, str] = {}
    for name, _, value in pairs:
        assigned.pop(name.strip(), None)
        assigned[name.strip()] = value
    return assigned


def _dims(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    pairs = _assignments("--dim", "NAME=SIZE", given).items()
    return {name: click.INT(size, option, context) for name, size in pairs}


def _trials(context: click.Context, option: click.Parameter, given: str) -> int | str:
    return "auto" if given.strip().lower() == "auto" else click.INT(given, option, context)


def _pins(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    return _assignments("--pin", "NODE_GLOB=STRATEGY", given)


@click.command()
@click.argument("model")
@click.option("--devices", type=int, help="How many devices share the model.")
@click.option("--out", metavar="RUN", help="The run folder.  [default: runs/<model>-<hash>]")
@click.option("--inputs", metavar="FILE.npz", help="Sample data, which also binds the sizes.")
@click.option(
    "--dim", "dims", metavar="NAME=SIZE", multiple=True, callback=_dims, help="Bind a size."
)
@click.option("--dynamic", metavar="NAME", multiple=True, help="Let the plan run at any such size.")
@click.option(
    "--trials",
    default="20",
    metavar="N|auto",
    callback=_trials,
    show_default=True,
    help="The run's total of distinct plans. 'auto' stops when no other is likely to win.",
)
@timeout_option
@click.option("--seed", default=0, show_default=True, help="Seeds the sampler.")
@click.option("--sampler", type=click.Choice(choices.SAMPLERS), default="tpe", show_default=True)
@click.option("--parallel", default=1, show_default=True, help="Trials that run side by side.")
@click.option("--train", is_flag=True, help="Search a whole training step.")
@click.option("--loss", type=click.Choice(choices.LOSSES), help="Not needed for a scalar output.")
@click.option("--loss-output", metavar="NAME", help="The output that the loss is of.")
@click.option("--optimizer", type=click.Choice(choices.OPTIMIZERS), help="[default: sgd]")
@click.option("--lr", type=float, help="The learning rate.  [default: 0.01]")
@click.option("--freeze", metavar="GLOB", multiple=True, help="Do not train these weights.")
@click.option("--unfreeze", metavar="GLOB", multiple=True, help="Train these tensors too.")
@click.option("--memory-limit", metavar="SIZE", help="Per device, such as 2GiB.")
@click.option("--micro-batches", type=int, help="Cut the batch.  [default: as memory needs]")
@click.option(
    "--recompute",
    type=click.Choice(choices.RECOMPUTE),
    help="What the backward pass makes again.  [default: as memory needs]",
)
@click.option("--stages", type=int, help="Of a pipeline.  [default: searched]")
@click.option(
    "--schedule", type=click.Choice(choices.SCHEDULES), help="Of a pipeline.  [default: searched]"
)
@click.option(
    "--recipe",
    "recipes",
    metavar="TEXT",
    multiple=True,
    help="Try this plan first, as in 'dp=8,tp=4,pp=2,zero=1,sp=on,micro_batch=2'.",
)
@click.option(
    "--pin",
    "pins",
    metavar="GLOB=STRATEGY",
    multiple=True,
    callback=_pins,
    help="Fix the strategy of these nodes, as in 'MatMul*=((2,1),(1,4))'.",
)
@click.option(
    "--for",
    "for_",
    type=click.Choice(choices.TARGETS),
    help="Only plans that this framework can express.",
)
@click.option(
    "--with-pass",
    "with_passes",
    metavar="NAME",
    multiple=True,
    help=f"Always run this pass: {', '.join(choices.PASSES)}, or a plugin's.",
)
@click.option(
    "--without-pass", "without_passes", metavar="NAME", multiple=True, help="Never run it."
)
@click.option(
    "--device-profile",
    type=click.Choice(choices.DEVICE_PROFILES),
    default="cpu",
    show_default=True,
    help="Whose dtypes and storage formats the devices have.",
)
@click.option("--address", help="Join this Ray cluster instead of starting a private one.")
@click.option(
    "--transport",
    type=click.Choice(choices.TRANSPORTS),
    default="auto",
    show_default=True,
    help="How numpy devices talk. 'auto' is shared memory within a host and TCP between hosts.",
)
@backend_option
@accelerator_option
@click.option(
    "--cluster",
    metavar="FILE.toml|GPU:HxN",
    help="Price plans with these hardware figures. h100:8x8 is 8 hosts of 8 H100s.",
)
@click.option("--predict-only", is_flag=True, help="Run nothing: start no Ray, load no weights.")
@click.option(
    "--dtype",
    type=click.Choice(choices.DTYPES),
    default="float32",
    help="bfloat16 is mixed precision, with float32 master weights.",
)
@plugin_option
def search(model: str, timeout: float | None, **options: Any) -> None:
    """Search for the fastest plan of MODEL. The same command again continues the run.

    MODEL is an ONNX file, FILE.py:FUNCTION, or a built-in model: mlp, gpt, llama, llama3-8b,
    llama3-70b, llama3-405b or gpt3-175b.
    """
    from shardtune import api
    from shardtune.report.summary import print_summary
    from shardtune.storage.runs.reader import RunFolder

    run = api.search(model, timeout=seconds_left(timeout), progress=True, **options)
    statuses = set(run.results["status"])
    if not statuses & {"ok", "predicted", "over_memory"}:
        reason = "no trial ran and matched" if statuses else "no trial finished in time"
        raise click.ClickException(f"{reason}. The run is in '{run.location}'.")
    print_summary(RunFolder(run.path, run.location), options["trials"])
