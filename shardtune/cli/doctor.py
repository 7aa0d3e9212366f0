"""`shardtune doctor`."""

from __future__ import annotations

from typing import Any

import click

from shardtune.cli.flags import flags
from shardtune.common.extras import needing_torch
from shardtune.options.doctor import DoctorOptions
from shardtune.options.listing import given_values, read_options


@click.command()
@flags(DoctorOptions)
def doctor(**given: Any) -> None:
    """Test this machine's devices against plain PyTorch. Paste the output into a bug report."""
    options = read_options(DoctorOptions, given_values(DoctorOptions, given))
    with needing_torch("shardtune doctor"):
        from shardtune.pytorch.doctor.launch import examine

    failures = 0
    for finding in examine(options):
        click.echo(finding.line)
        failures += not finding.passed
    if failures:
        raise click.ClickException("this machine did not pass. See the lines that say FAILED.")
    click.echo("\nAll checks passed.")
