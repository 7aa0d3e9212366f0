"""Shows the progress of a search or of training on stderr: a bar, or in a log plain lines."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opgraph.serialize import Json
from shardtune.store.trials import Record

_SECONDS_BETWEEN_LINES = 10.0


def _bar(console: Console) -> Progress:
    """Redrawing takes a core from the devices that are being timed, so it is done rarely."""
    counts = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    text = TextColumn("{task.description}")
    return Progress(*counts, text, console=console, refresh_per_second=1, transient=True)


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
        with _bar(console) as bar:
            task = bar.add_task("starting the devices", total=trials, completed=len(earlier))
            yield lambda row: bar.update(task, advance=1, description=_line(row, trials))


@contextmanager
def training_display(steps: int | None, shown: bool) -> Iterator[Callable[[int, float], None]]:
    """Yields what to call with the number, from 0, and the loss of each step that finishes."""
    console, due = Console(stderr=True), 0.0

    def write_line(step: int, loss: float) -> None:
        nonlocal due
        if time.monotonic() >= due or step + 1 == steps:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            total = f"/{steps}" if steps else ""
            print(f"step {step + 1}{total}: loss {loss:.6g}", file=sys.stderr, flush=True)

    if not shown:
        yield lambda step, loss: None
    elif not console.is_terminal:
        yield write_line
    else:
        with _bar(console) as bar:
            task = bar.add_task("starting the devices", total=steps)
            yield lambda step, loss: bar.update(
                task, completed=step + 1, description=f"loss {loss:.6g}"
            )
