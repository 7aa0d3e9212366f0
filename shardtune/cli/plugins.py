"""The --plugin option. It is the only way in which a command runs a user's operators and passes."""

from __future__ import annotations

import runpy
from collections.abc import Sequence

import click

from opgraph.errors import Error, OptionError


def _run_files(context: click.Context, option: click.Parameter, paths: Sequence[str]) -> None:
    for path in paths:
        try:
            runpy.run_path(path)
        except Error:
            raise
        except Exception as error:
            raise OptionError(f"'{path}' raised {type(error).__name__}: {error}") from error


plugin_option = click.option(
    "--plugin",
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False),
    multiple=True,
    expose_value=False,
    callback=_run_files,
    help="Run this file first, for the operators and passes that it adds.",
)
