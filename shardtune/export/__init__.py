"""Takes a plan to JAX, DTensor, MindSpore or Megatron."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from opgraph.serialize import Json
from shardtune.export.document import plan_document
from shardtune.export.megatron import megatron_document
from shardtune.export.targets import PLACEMENTS, Inexpressible
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts.layout import Layout

FORMAT = 1


def expressible(target: str) -> Callable[[Layout], bool]:
    """Tells whether the target can place a tensor exactly as a layout does."""

    @cache
    def accepts(layout: Layout) -> bool:
        try:
            PLACEMENTS[target](layout)
        except Inexpressible:
            return False
        return True

    return accepts


def export(folder: RunFolder, target: str, trial: int | None = None) -> Json:
    number = folder.trial(trial)
    head = {
        "format": FORMAT,
        "target": target,
        "model": folder.description["model"]["name"],
        "trial": number,
        "status": folder.results["status"][number],
    }
    if target == "megatron":
        return head | megatron_document(folder, number)
    return head | plan_document(folder.plan(number), target, folder.identity["devices"])
