"""Takes a plan to another framework: as placements, or as the settings of a recipe."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from opgraph.serialize import Json
from shardtune.export.accelerate import accelerate_launch
from shardtune.export.document import heading, plan_document
from shardtune.export.megatron import megatron_launch
from shardtune.export.targets import PLACEMENTS, Inexpressible
from shardtune.export.torchtitan import torchtitan_launch
from shardtune.storage.runs.reader import RunFolder
from strategy.layouts.layout import Layout

LAUNCHES = {
    "megatron": megatron_launch,
    "accelerate": accelerate_launch,
    "torchtitan": torchtitan_launch,
}
"""For the frameworks that follow a recipe. Each takes a `RecipeTrial` and the file to write."""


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
    placements = plan_document(folder.plan(number), target, folder.identity["devices"])
    return heading(folder, target, number) | placements
