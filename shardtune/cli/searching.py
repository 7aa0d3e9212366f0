"""`shardtune search`."""

from __future__ import annotations

from typing import Any

import click

from shardtune.cli.flags import flags
from shardtune.cli.plugins import plugin_option
from shardtune.cli.timeout import seconds_left, timeout_option
from shardtune.options.listing import given_values, read_options
from shardtune.options.search import MEASURED_TRIALS, SearchOptions


@click.command()
@click.argument("model")
@flags(
    SearchOptions,
    first=("devices", "out", "inputs", "trials", "train"),
    without=("timeout", "progress"),
)
@timeout_option
@plugin_option
def search(model: str, timeout: float | None, **options: Any) -> None:
    """Search for the fastest plan of MODEL. The same command again continues the run.

    MODEL is hf:NAME_OR_FOLDER for a Hugging Face model, an ONNX file, a .pt2 file of torch.export,
    FILE.py:FUNCTION, or a built-in model: mlp, gpt, llama, moe, llama3-8b, llama3-70b, llama3-405b
    or gpt3-175b.
    """
    from shardtune import api
    from shardtune.report.summary import print_summary
    from shardtune.storage.runs.reader import RunFolder

    run = api.search(model, timeout=seconds_left(timeout), progress=True, **options)
    statuses = set(run.results["status"])
    if not statuses & {"ok", "predicted", "over_memory"}:
        reason = "no trial ran and matched" if statuses else "no trial finished in time"
        raise click.ClickException(f"{reason}. The run is in '{run.location}'.")
    trials = read_options(SearchOptions, given_values(SearchOptions, options)).trials
    folder = RunFolder(run.path, run.location)
    print_summary(
        folder, trials or ("auto" if folder.identity["predict_only"] else MEASURED_TRIALS)
    )
