"""The report's charts, as SVG. They hold no text from the model."""

from __future__ import annotations

import io
from collections.abc import Mapping
from itertools import groupby

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from opgraph.serialize import Json
from shardtune.report.timeline import spans

_BLUE, _ORANGE, _GREY, _GREEN = "#3b75af", "#e8883a", "#9aa3ad", "#1d8a5b"


def _axes(x: str, y: str, width: float = 5.4, height: float = 3.0, left: float = 0.75) -> Axes:
    """Margins are fixed, since fitting them to the text would draw everything twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(left / width, 0.55 / height, 0.98, 1 - 0.3 / height)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return axes


def _svg(axes: Axes) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    assert isinstance(axes.figure, Figure)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardtune"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def baselines(times: Mapping[str, float], unit: str) -> str:
    axes = _axes(unit, "", left=1.2)
    bars = axes.barh(list(times), list(times.values()), 0.6, color=[_GREEN, _GREY, _GREY])
    axes.bar_label(bars, fmt="%.4g", padding=3)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    return _svg(axes)


def progress(board: pd.DataFrame, column: str, unit: str) -> str:
    axes, rows = _axes("trial", unit), board.sort_values("trial")
    axes.plot(rows["trial"], rows[column], "o", color=_GREY, ms=4, label="trial")
    axes.step(rows["trial"], rows[column].cummin(), where="post", color=_GREEN, label="best so far")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_ylim(0, rows[column].max() * 1.08)
    return _svg(axes)


def pareto_front(board: pd.DataFrame, time: str, memory: str) -> pd.DataFrame:
    """The trials than which no other is both faster and smaller, by rising memory."""
    rows = board.sort_values([memory, time])
    return rows[rows[time] < rows[time].cummin().shift(fill_value=float("inf"))]


def trade_off(board: pd.DataFrame, time: str, memory: str, unit: str) -> str:
    axes = _axes(f"{'predicted ' * memory.startswith('predicted')}peak MiB per device", unit)
    front = pareto_front(board, time, memory)
    axes.plot(board[memory].astype(float) / 2**20, board[time], "o", c=_GREY, ms=4, label="trial")
    sizes = front[memory].astype(float) / 2**20
    axes.step(sizes, front[time], "o-", where="post", color=_GREEN, label="Pareto front")
    axes.set_ylim(0, board[time].max() * 1.08)
    return _svg(axes)


def accuracy(board: pd.DataFrame) -> str:
    axes = _axes("predicted ms per step", "measured ms per step")
    top = board[["predicted_ms", "step_ms"]].max(axis=None) * 1.08
    axes.plot(board["predicted_ms"], board["step_ms"], "o", color=_BLUE, ms=4, label="trial")
    axes.plot([0, top], [0, top], "--", color=_GREY, label="exact prediction")
    axes.set(xlim=(0, top), ylim=(0, top))
    return _svg(axes)


def timeline(profile: Json) -> str:
    devices = len(profile["ms"])
    axes = _axes("ms", "rank", 11, min(1.1 + 0.3 * devices, 6))
    bars: dict[tuple[int, bool], list[tuple[float, float]]] = {}
    for key, run in groupby(spans(profile), lambda span: (span.rank, span.communicates)):
        joined = list(run)
        bars.setdefault(key, []).append((joined[0].start_ms, sum(span.ms for span in joined)))
    for (rank, communicates), ranges in bars.items():
        label = "communication, with waiting" if communicates else "compute"
        color = _ORANGE if communicates else _BLUE
        axes.broken_barh(ranges, (rank - 0.4, 0.8), fc=color, label=None if rank else label)
    axes.set(yticks=range(0, devices, 1 + devices // 17), ylim=(devices - 0.5, -0.5))
    axes.margins(x=0)
    return _svg(axes)
