"""The command line. Commands import what they need when they run, so that `--help` is quick."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Any

import click

from opgraph.errors import Error
from opgraph.redaction import without_secrets
from shardtune.cli.doctor import doctor
from shardtune.cli.inspecting import export, report, show
from shardtune.cli.planning import calibrate, solve, strategies
from shardtune.cli.running import run
from shardtune.cli.searching import search
from shardtune.cli.sizing import plan
from shardtune.common.cache import cache_folder
from shardtune.common.memory import explaining_memory_errors
from shardtune.common.terminal import printable
from shardtune.shadowing import check_not_shadowed
from shardtune.version import VERSION


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {printable(record.getMessage())}"


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        handler = _Stderr()
        handler.setFormatter(_Formatter())
        for package in ("opgraph", "passes", "runtime", "shardtune", "strategy"):
            logging.getLogger(package).handlers = [handler]
        try:
            check_not_shadowed()
            with explaining_memory_errors():
                return super().invoke(context)
        except Error as error:
            click.echo(f"error: {printable(str(error))}", err=True)
            context.exit(error.exit_status)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            click.echo(f"error: {printable(without_secrets(str(error)))}", err=True)
            context.exit(1)
        except click.UsageError as error:  # it may quote a URI that was given in the wrong place
            error.message = without_secrets(error.message)  # type: ignore[misc]
            raise
        except (click.exceptions.Exit, click.Abort):  # RuntimeErrors too, and --help raises one
            raise
        except RuntimeError as error:
            from runtime.group import DeviceFault

            if not isinstance(error, DeviceFault):
                raise
            click.echo(f"error: {printable(' '.join(str(error).split()))}", err=True)
            context.exit(1)


@click.group(
    cls=_Commands,
    commands=[plan, search, run, show, report, export, strategies, calibrate, solve, doctor],
)
@click.version_option(VERSION)
def cli() -> None:
    """Find the fastest way to shard a neural network, by running and checking plans."""


def main() -> None:
    # Graphs are many small objects that live long. At Python's own threshold, walking over them
    # again and again takes a quarter of the time to plan a large model.
    gc.set_threshold(20_000, 20, 20)
    # `ray job stop` then ends a search as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(OSError):  # for matplotlib's list of fonts
        os.environ.setdefault("MPLCONFIGDIR", str(cache_folder() / "matplotlib"))
    cli(prog_name="shardtune")
