"""The table of `shardtune plan`, as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd

from shardtune.common.quantities import format_bytes, format_ms, format_number
from shardtune.common.terminal import print_table, print_text

_NUMBERS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "predicted_ms": ("step ms", format_number),
    "tokens_per_s_per_device": ("tokens/s/GPU", format_number),
    "mfu": ("MFU", "{:.1%}".format),
    "predicted_peak_bytes": ("memory", format_bytes),
    "days": ("days", format_ms),
    "cost": ("cost", lambda cost: f"{cost:,.0f}" if cost >= 100 else f"{cost:.2f}"),
}


def plan_words(row: pd.Series) -> str:
    """With spaces at which a narrow column can break. `--recipe` takes them too."""
    words = row["recipe"].replace(",", ", ") or row["plan"]
    return f"yours: {words}" if row["given"] else words


def table_rows(frame: pd.DataFrame) -> list[dict[str, str]]:
    """A column that is empty in every row is left out."""
    columns = {name: each for name, each in _NUMBERS.items() if frame[name].notna().any()}
    return [
        {"cluster": row["cluster"], "GPUs": f"{row['devices']:,}" if row["devices"] else ""}
        | {"fits": "yes" if row["fits"] else "no"}
        | {
            header: "" if pd.isna(row[name]) else write(row[name])
            for name, (header, write) in columns.items()
        }
        | {"plan": plan_words(row)}
        for _, row in frame.iterrows()
    ]


def print_clusters(frame: pd.DataFrame) -> None:
    rows, numbers = table_rows(frame), ["GPUs", *(header for header, _ in _NUMBERS.values())]
    print_text(f"{frame.attrs['about']}.\n")
    cells = ([number, *row.values()] for number, row in enumerate(rows))
    print_table(["", *rows[0]], cells, numbers)
    print_text()
    for number, row in frame.iterrows():
        run = "" if pd.isna(row["run"]) else f"Its run is in {row['run']}"
        print_text(" ".join(filter(None, (f"Row {number}:", row["note"], run))))
    print_text("\n".join(["", *frame.attrs["caveats"], f"Page: {frame.attrs['page']}"]))
