"""report.html, which needs no network and holds no script, and the Chrome trace."""

from __future__ import annotations

import json
from pathlib import Path

from shardtune.common.files import user_path, write_atomically
from shardtune.report.html.timeline import chrome_trace
from shardtune.report.trial import TrialView
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import ranked

REPORT, TRACE = "report.html", "trace.json"


def write_report(folder: RunFolder, destination: Path | None = None) -> Path:
    """Write into the run's folder, or `destination`. Only a plan that was run has a trace."""
    from shardtune.report.html.page import render  # matplotlib is slow to import

    destination = user_path(destination or folder.path)
    destination.mkdir(parents=True, exist_ok=True)
    best = None if ranked(folder.results).empty else TrialView(folder, folder.trial(None))
    timeline = folder.history.note(f"timeline:{best.number}") if best else None
    if best and timeline:
        trace = chrome_trace(timeline, best.outline["stages"] if best.outline else ())
        write_atomically(destination / TRACE, json.dumps(trace).encode())
    elif destination.samefile(folder.path):  # elsewhere, a file of that name may be the user's
        (destination / TRACE).unlink(missing_ok=True)
    page = render(folder, best, timeline)
    write_atomically(destination / REPORT, page.encode(errors="backslashreplace"))
    return destination / REPORT
