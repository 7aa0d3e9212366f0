"""The charts of the pages, as SVG. They hold no text from the model. matplotlib escapes labels."""

from __future__ import annotations

import io
from collections.abc import Sequence
from itertools import groupby

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from opgraph.deadline import check_deadline
from opgraph.ir.graph import Section
from opgraph.ops import OPERATORS
from opgraph.serialize import Json
from shardtune.common.quantities import format_number
from shardtune.common.terminal import printable
from shardtune.report.html.timeline import Span, spans
from shardtune.storage.runs.over_memory import USE_WORDS
from strategy.cost.memory import Use

_BLUE, _ORANGE, _GREY, _GREEN = "#3b75af", "#e8883a", "#9aa3ad", "#1d8a5b"
_RED = "#c0392b"
_ACTIVITIES = {
    "matrix products": _BLUE,
    "other compute": "#a9c6e4",
    "communication, with waiting": _ORANGE,
}
_SECTIONS = {
    Section.FORWARD: ("forward", _BLUE, "#6b9ccb"),
    Section.BACKWARD: ("backward", _GREEN, "#55b188"),
    Section.SETUP: ("once a step", _GREY, _GREY),
    Section.FINISH: ("once a step", _GREY, _GREY),
    Section.UPDATE: ("once a step", _GREY, _GREY),
}
"""A label, and colours for a stage's chunks in turn."""
_USES = {
    Use.BUFFERS: _GREY,
    Use.OPTIMIZER: "#27507a",
    Use.WEIGHTS: _BLUE,
    Use.GRADIENTS: "#a9c6e4",
    Use.ACTIVATIONS: _ORANGE,
    Use.TEMPORARIES: "#f5cfa8",
}
"""From the bottom up: what changes least comes first."""
_LEAST_LABELLED = 0.012
"""The share of a step that a bar must last to have room for the number of its micro-batch."""
_MOST_BARS = 2000
"""With more, the timeline is a bitmap, which keeps the page small."""


def _axes(x: str, y: str, width: float = 5.4, height: float = 3.0, left: float = 0.9) -> Axes:
    """Margins are fixed, since fitting them to the text would draw everything twice."""
    figure = Figure((width, height))
    figure.subplots_adjust(left / width, 0.55 / height, 1 - 0.25 / width, 1 - 0.3 / height)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    axes.ticklabel_format(style="plain", useOffset=False)
    return axes


def _svg(axes: Axes, columns: int = 7) -> str:
    check_deadline()
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            frameon=False, ncols=columns, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0
        )
    assert isinstance(axes.figure, Figure)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardtune"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _whiskers(rows: pd.DataFrame, column: str) -> np.ndarray:
    """How far the interval of a measured time reaches down and up. Two steps that differ much give
    a vast one, which is cut at twice the time."""
    reach = [rows[column] - rows["step_low_ms"], rows["step_high_ms"] - rows[column]]
    return np.minimum(np.nan_to_num(np.array(reach, float)), rows[column].to_numpy(float))


def baselines(rows: pd.DataFrame, column: str, unit: str) -> str:
    """`rows` are indexed by their labels, and the best plan is the first."""
    axes = _axes(unit, "", left=1.35)
    colors = [_GREEN] + [_GREY] * (len(rows) - 1)
    whiskers = _whiskers(rows, column)
    bars = axes.barh(rows.index, rows[column], 0.6, color=colors, xerr=whiskers, ecolor="#56616d")
    marks = [(" (disturbed)" if each else "") for each in rows["disturbed"]]
    labels = [f"{format_number(ms)}{mark}" for ms, mark in zip(rows[column], marks, strict=True)]
    axes.bar_label(bars, labels, padding=3)
    axes.margins(x=0.4 if any(marks) else 0.18)
    axes.invert_yaxis()
    return _svg(axes)


def _trials(axes: Axes, rows: pd.DataFrame, x: pd.Series, y: pd.Series, color: str) -> None:
    marked = rows["disturbed"]
    axes.plot(x[~marked], y[~marked], "o", color=color, ms=4, label="trial")
    if marked.any():
        axes.plot(x[marked], y[marked], "x", color=_ORANGE, ms=5, label="disturbed")


def progress(board: pd.DataFrame, column: str, unit: str) -> str:
    axes, rows = _axes("trial", unit), board.sort_values("trial")
    whiskers = _whiskers(rows, column)
    axes.vlines(rows["trial"], rows[column] - whiskers[0], rows[column] + whiskers[1], _GREY, lw=1)
    _trials(axes, rows, rows["trial"], rows[column], _GREY)
    axes.step(rows["trial"], rows[column].cummin(), where="post", color=_GREEN, label="best so far")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_ylim(0, rows[column].max() * 1.08)
    return _svg(axes)


def pareto_front(board: pd.DataFrame, time: str, memory: str) -> pd.DataFrame:
    """The trials than which no other is both faster and smaller, by rising memory."""
    rows = board.sort_values([memory, time])
    return rows[rows[time] < rows[time].cummin().shift(fill_value=float("inf"))]


def _byte_unit(size: float) -> tuple[str, int]:
    power = min(int(np.log2(max(size, 1))) // 10, 3)
    return ("B", "KiB", "MiB", "GiB")[power], 1024**power


def trade_off(
    board: pd.DataFrame, heavy: pd.DataFrame, time: str, memory: str, unit: str, limit: int | None
) -> str:
    """`heavy` are the trials over the memory `limit`. Those far over it would dwarf the others."""
    name, scale = _byte_unit(board[memory].max())
    kind = "predicted peak" if memory.startswith("predicted") else "peak"
    axes, front = _axes(f"{kind} {name} per device", unit), pareto_front(board, time, memory)
    _trials(axes, board, board[memory].astype(float) / scale, board[time], _GREY)
    sizes = front[memory].astype(float) / scale
    axes.step(sizes, front[time], "o-", where="post", color=_GREEN, label="Pareto front")
    heavy = heavy.dropna(subset=[time, memory])
    heavy = heavy[heavy[memory] < 4 * (limit or 0)]
    if limit and len(heavy):
        sizes = heavy[memory].astype(float) / scale
        axes.plot(sizes, heavy[time], "o", mfc="none", color=_RED, ms=5, label="does not fit")
        axes.axvline(limit / scale, color=_RED, ls="--", lw=1)
    axes.set_ylim(0, max([*board[time], *heavy[time]]) * 1.08)
    return _svg(axes)


def accuracy(board: pd.DataFrame) -> str:
    axes = _axes("predicted ms per step", "measured ms per step")
    top = board[["predicted_ms", "step_ms"]].max(axis=None) * 1.08
    _trials(axes, board, board["predicted_ms"], board["step_ms"], _BLUE)
    axes.plot([0, top], [0, top], "--", color=_GREY, label="exact prediction")
    axes.set(xlim=(0, top), ylim=(0, top))
    return _svg(axes)


def _activity(span: Span) -> str:
    products, other, communication = _ACTIVITIES
    multiplies = any(op.product and name in span.op for name, op in OPERATORS.items())
    return communication if span.communicates else products if multiplies else other


def timeline(profile: Json) -> str:
    devices = len(profile["ms"])
    axes = _axes("ms", "rank", 11, min(1.1 + 0.3 * devices, 6))
    bars: dict[str, list[list[tuple[float, float]]]] = {name: [] for name in _ACTIVITIES}
    for (rank, name), run in groupby(spans(profile), lambda span: (span.rank, _activity(span))):
        joined = list(run)
        start, end = joined[0].start_ms, joined[-1].start_ms + joined[-1].ms
        top, bottom = rank - 0.4, rank + 0.4
        bars[name].append([(start, top), (end, top), (end, bottom), (start, bottom)])
    many = sum(map(len, bars.values())) > _MOST_BARS
    for name, corners in bars.items():
        if corners:
            color = _ACTIVITIES[name]
            axes.add_collection(PolyCollection(corners, fc=color, label=name, rasterized=many))
    axes.set(yticks=range(0, devices, 1 + devices // 17), ylim=(devices - 0.5, -0.5))
    axes.set_xlim(0, max(map(sum, profile["ms"])) or 1)
    return _svg(axes)


def schedule(stages: Sequence[Json]) -> dict[str, str]:
    """The whole step or, if it has too many actions to read, its start and its end."""
    step = max(action[-1] for stage in stages for action in stage["actions"]) or 1
    lengths = [a[-1] - a[-2] for a in stages[0]["actions"] if a[0] == Section.FORWARD]
    readable = float(np.median(lengths or [step])) / _LEAST_LABELLED / 1.3
    if not 0 < readable < step / 1.5:
        return {"": _schedule(stages, 0, step)}
    span = min(readable, step / 2)
    return {
        f"The first {span / step:.0%} of the step": _schedule(stages, 0, span),
        f"The last {span / step:.0%} of the step": _schedule(stages, step - span, step),
    }


def _schedule(stages: Sequence[Json], begin: float, finish: float) -> str:
    """Each stage's actions over time, numbered by micro-batch. The gaps are the bubbles."""
    axes = _axes("ms", "stage", 11, min(1.1 + 0.36 * len(stages), 7))
    shown = [[a for a in stage["actions"] if a[-1] > begin and a[-2] < finish] for stage in stages]
    step, many = finish - begin, sum(map(len, shown)) > _MOST_BARS
    bars: dict[str, list[tuple[list[tuple[float, float]], str]]] = {}
    for number, actions in enumerate(shown):
        top, bottom = number - 0.42, number + 0.42
        for section, micro_batch, chunk, start, end in actions:
            start, end = max(start, begin), min(end, finish)
            label, *colors = _SECTIONS[section]
            corners = [(start, top), (end, top), (end, bottom), (start, bottom)]
            bars.setdefault(label, []).append((corners, colors[chunk // len(stages) % 2]))
            if Section(section).is_repeated and end - start > _LEAST_LABELLED * step and not many:
                place = {"ha": "center", "va": "center_baseline", "color": "white", "size": 8}
                axes.text((start + end) / 2, number, str(micro_batch), place)
    for label, each in sorted(bars.items(), key=lambda pair: (pair[0] != "forward", pair[0])):
        shapes, colors = map(list, zip(*each, strict=True))
        collection = PolyCollection(shapes, label=label, fc=colors, ec="white", rasterized=many)
        collection.set_linewidth(0 if many else 0.5)
        axes.add_collection(collection)
    axes.set(yticks=range(0, len(stages), 1 + len(stages) // 17), ylim=(len(stages) - 0.5, -0.5))
    axes.set_xlim(begin, finish)
    return _svg(axes)


def memory(curve: Json, limit: int | None) -> str:
    """One device's bytes during a step, stacked by use. The limit shows if it is near."""
    sizes = dict(zip(Use, np.array(curve["bytes"], float), strict=True))
    peak = np.sum(curve["bytes"], axis=0).max() or 1
    unit, scale = _byte_unit(peak)
    axes = _axes("% of the step's operators that have run", f"predicted {unit}", 11, 3)
    uses = [use for use in _USES if sizes[use].any()] or [Use.BUFFERS]
    axes.stackplot(
        np.array(curve["progress"]) * 100,
        [sizes[use] / scale for use in uses],
        labels=[USE_WORDS[use] for use in uses],
        colors=[_USES[use] for use in uses],
        rasterized=len(curve["progress"]) > _MOST_BARS // 2,
    )
    if limit and limit < 2 * peak:
        axes.axhline(limit / scale, color=_RED, ls="--", lw=1, label="limit")
    axes.set_xlim(0, 100)
    return _svg(axes)


def by_cluster(rows: pd.DataFrame, x: str, y: str, labels: tuple[str, str]) -> str:
    """A line for each `series` of clusters, through its best plans. Given recipes are hollow."""
    axes = _axes(*labels, height=3.6)
    for number, (name, group) in enumerate(rows.groupby("series", sort=False)):
        best, given = group[~group["given"]].sort_values("devices"), group[group["given"]]
        # A leading underscore would hide the label, and a dollar sign would begin a formula.
        label = " " + printable(str(name)).replace("$", r"\$")
        axes.plot(best[x], best[y], "o-", color=f"C{number}", ms=5, label=label)
        axes.plot(given[x], given[y], "o", mfc="none", color=f"C{number}", ms=5)
        if x != "devices":
            for place, devices in zip(
                zip(best[x], best[y], strict=True), best["devices"], strict=True
            ):
                axes.annotate(str(devices), place, (6, 0), textcoords="offset points", va="center")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, place: format_number(value))
    axes.set(xlim=(0, rows[x].max() * 1.1), ylim=(0, rows[y].max() * 1.15))
    legend_rows = -(-rows["series"].nunique() // 3)
    axes.figure.subplots_adjust(top=max(0.5, 0.98 - 0.065 * legend_rows))
    return _svg(axes, columns=3)
