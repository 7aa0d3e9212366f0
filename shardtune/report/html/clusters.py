"""plan.html, the page of `shardtune plan`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from shardtune.common.files import write_atomically
from shardtune.report.clusters import plan_words, table_rows

PLAN_PAGE = "plan.html"


def _figures(frame: pd.DataFrame) -> dict[str, str]:
    from shardtune.report.html import charts  # matplotlib is slow to import

    rows, figures = frame[frame["fits"]], {}
    if rows["cost"].notna().any():
        priced = rows.dropna(subset="cost")
        figures["Days against cost"] = charts.by_cluster(priced, "cost", "days", ("cost", "days"))
    if len(rows):
        has_tokens = rows["tokens_per_s_per_device"].notna().all()
        per_device = rows["tokens_per_s_per_device"] * rows["devices"]
        rows = rows.assign(rate=per_device if has_tokens else 1e3 / rows["predicted_ms"])
        labels = "GPUs", f"{'tokens' if has_tokens else 'steps'} a second, on all GPUs"
        figures["Throughput against GPUs"] = charts.by_cluster(rows, "devices", "rate", labels)
    return figures


def write_plan_page(
    folder: Path, model: str, about: str, caveats: Sequence[str], frame: pd.DataFrame
) -> Path:
    """`frame` is the table, with a column `series` that groups the sizes of one cluster."""
    from shardtune.report.html.page import template

    page = template("clusters.html").render(
        model=model,
        about=about,
        caveats=caveats,
        rows=table_rows(frame),
        figures=_figures(frame),
        plans=[
            dict(row) | {"words": plan_words(row), "run": "" if pd.isna(row["run"]) else row["run"]}
            for _, row in frame.iterrows()
        ],
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / PLAN_PAGE, page.encode(errors="backslashreplace"))
    return folder / PLAN_PAGE
