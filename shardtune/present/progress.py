"""Shows a search's progress on stderr: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opgraph.serialize import Json
from shardtune.store.trials import Record


def _line(row: Json, trials: int) -> str:
    time = f", {row['step_ms']:.4g} ms" if "step_ms" in row else ""
    if row["status"] == "predicted":
        time = f" {row['predicted_ms']:.4g} ms"
    place = f"{row['trial'] + 1}/{trials}, {row['origin']}"
    return f"trial {row['trial']} ({place}): {row['status']}{time}"


@contextmanager
def progress_display(
    earlier: Sequence[Record], trials: int, shown: bool
) -> Iterator[Callable[[Json], None]]:
    """Yields what to call with the row of each trial that finishes."""
    console = Console(stderr=True)
    if not shown:
        yield lambda row: None
    elif not console.is_terminal:
        yield lambda row: print(_line(row, trials), file=sys.stderr, flush=True)
    else:
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
        )
        # Redrawing takes a core from the devices that are being timed, so it is done rarely.
        with Progress(*columns, console=console, refresh_per_second=1, transient=True) as bar:
            task = bar.add_task("starting the devices", total=trials, completed=len(earlier))
            yield lambda row: bar.update(task, advance=1, description=_line(row, trials))
