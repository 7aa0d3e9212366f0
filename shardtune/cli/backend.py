"""The options that say what devices compute with, which `search` and `calibrate` share."""

from __future__ import annotations

import click

from shardtune.options import choices

backend_option = click.option(
    "--backend",
    type=click.Choice(choices.BACKENDS),
    help="torch runs the graphs that `parallelize` runs.  [default: numpy]",
)
accelerator_option = click.option(
    "--accelerator",
    type=click.Choice(choices.ACCELERATORS),
    default="cpu",
    show_default=True,
    help="cuda gives each device a GPU, and implies --backend torch.",
)
