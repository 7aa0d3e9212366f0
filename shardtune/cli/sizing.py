"""`shardtune plan`."""

from __future__ import annotations

from typing import Any

import click

from shardtune.cli.flags import flag, flags
from shardtune.cli.plugins import plugin_option
from shardtune.options.plan import DEFAULTS, SHARED, Question
from shardtune.options.search import SearchOptions

_REWORDED = {"recipes": "Give this recipe a row too, as in 'dp=8,tp=4,pp=2,zero=1,micro_batch=2'."}
_REWORDED |= {name: f"[default: {value}]" for name, value in DEFAULTS.items()}


@click.command()
@click.argument("model")
@flags(Question)
@flag(SearchOptions, "recipes", help=_REWORDED["recipes"])
@flag(SearchOptions, "dtype", help=_REWORDED["dtype"])
@flag(SearchOptions, "optimizer", help=_REWORDED["optimizer"])
@flags(SearchOptions, *(name for name in SHARED if name not in _REWORDED))
@plugin_option
def plan(model: str, **options: Any) -> None:
    """Predict how many GPUs MODEL needs, how long it trains on them, and what that costs.

    MODEL is as for search: hf:NAME_OR_FOLDER, an ONNX or .pt2 file, FILE.py:FUNCTION, or a built-in
    model such as llama3-8b. Nothing is run.
    """
    from shardtune.report.clusters import print_clusters
    from shardtune.sizing.table import plan

    print_clusters(plan(model, progress=True, **options))
