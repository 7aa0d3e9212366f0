"""Shows the progress of a search or of training on stderr: a bar, or in a log plain lines."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opgraph.serialize import Json
from shardtune.common.quantities import format_number

_SECONDS_BETWEEN_LINES = 10.0
_MOST_SILENT_SECONDS = 4.0


def _bar(console: Console) -> Progress:
    """Redrawing takes a core from the devices that are being timed, so it is done rarely."""
    counts = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    text = TextColumn("{task.description}")
    return Progress(*counts, text, console=console, refresh_per_second=1, transient=True)


def _say_still(what: str, since: float, prefix: str = "") -> None:
    seconds = time.monotonic() - since
    print(f"{prefix}still {what}, after {seconds:.0f} s", file=sys.stderr, flush=True)


@contextmanager
def _every(seconds: float, act: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            act()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _line(row: Json, trials: int | None) -> str:
    time = f", {format_number(row['step_ms'])} ms" if "step_ms" in row else ""
    if row["status"] == "predicted":
        time = f" {format_number(row['predicted_ms'])} ms"
    place = (f"{row['trial'] + 1}/{trials}, " if trials else "") + row["origin"]
    disturbed = " (disturbed)" * row.get("disturbed", False)
    return f"trial {row['trial']} ({place}): {row['status']}{time}{disturbed}"


class SearchDisplay:
    """Is told what a search is doing, and of each trial that finishes. This one shows nothing."""

    def doing(self, what: str) -> None:
        pass

    def finished(self, row: Json) -> None:
        pass


class _SearchLog(SearchDisplay):
    """A line for each trial, and now and then one about work that takes long."""

    def __init__(self, trials: int | None) -> None:
        self._trials, self._work = trials, ("starting", time.monotonic())

    def doing(self, what: str) -> None:
        self._work = what, time.monotonic()

    def finished(self, row: Json) -> None:
        print(_line(row, self._trials), file=sys.stderr, flush=True)

    def report_long_work(self) -> None:
        what, since = self._work
        if time.monotonic() - since >= _MOST_SILENT_SECONDS / 2:
            _say_still(what, since)


class _SearchBar(SearchDisplay):
    def __init__(self, bar: Progress, done: int, trials: int | None) -> None:
        self._bar, self._trials, self._last = bar, trials, ""
        self._task = bar.add_task("starting", total=trials, completed=done)

    def doing(self, what: str) -> None:
        self._bar.update(self._task, description=f"{self._last}{what}")

    def finished(self, row: Json) -> None:
        self._last = f"{_line(row, self._trials)}; "
        self._bar.update(self._task, advance=1)


@contextmanager
def search_display(done: int, trials: int | None, shown: bool) -> Iterator[SearchDisplay]:
    """`done` of the `trials` are there already. With `--trials auto`, their number is not known."""
    console = Console(stderr=True)
    if not shown:
        yield SearchDisplay()
    elif console.is_terminal:
        with _bar(console) as bar:
            yield _SearchBar(bar, done, trials)
    else:
        log = _SearchLog(trials)
        with _every(_MOST_SILENT_SECONDS, log.report_long_work):
            yield log


def announcing(what: str, shown: bool) -> AbstractContextManager[None]:
    """For work in the user's own program: if the block takes long, say now and then what it is."""
    say = partial(_say_still, what, time.monotonic(), "shardtune: ")
    return _every(_SECONDS_BETWEEN_LINES, say) if shown else nullcontext()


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
