"""Turns the settings of a search into its planner."""

from __future__ import annotations

from collections.abc import Callable

from passes.compile import optional_passes
from shardtune.models.workload import Workload
from shardtune.options.settings import Settings
from shardtune.planner.planner import Bounds, Planner
from strategy.cost.hardware import Hardware
from strategy.cost.model import CostModel
from strategy.layouts.layout import Layout
from strategy.recipe import Recipe


def make_planner(
    workload: Workload,
    settings: Settings,
    hardware: Hardware,
    link_bytes: int,
    accepts: Callable[[Layout], bool] | None,
) -> Planner:
    """If `accepts` is given, plans use only the layouts that it accepts."""
    passes: dict[str, bool | None] = {
        name: True
        if name in settings.with_passes
        else False
        if name in settings.without_passes
        else None
        for name in optional_passes()
    }
    if not settings.training:
        passes["shard-optimizer"] = False
    if not any(node.op.expansion for node in workload.step.nodes):
        passes["expand"] = False
    if not any(node.op.name == "Softmax" for node in workload.step.nodes):
        passes["fuse-attention"] = False
    has_convolutions = any(node.op.name == "Conv" for node in workload.step.nodes)
    infers_in_numpy = settings.backend == "numpy" and not (settings.training or hardware.gpu)
    if passes["channels-last"] is None and not (has_convolutions and infers_in_numpy):
        passes["channels-last"] = False
    if passes["overlap"] is None and not hardware.gains_from_overlap:
        passes["overlap"] = False
    limit = settings.memory_limit or (hardware.memory if settings.predict_only else None)
    bounds = Bounds(
        settings.devices,
        passes,
        settings.pins,
        limit,
        settings.device_profile,
        accepts,
        # A framework's placements cannot express these, so they are not searched for one.
        settings.micro_batches or (1 if settings.is_for_placements else None),
        settings.recompute or ("none" if settings.is_for_placements else None),
        settings.stages or (1 if settings.is_for_placements else None),
        settings.schedule,
        backend=settings.backend,
        recipes=tuple(map(Recipe.parse, settings.recipes)),
        recipes_only=settings.target == "megatron",
    )
    cost = CostModel(hardware, settings.device_profile, settings.devices)
    return Planner(workload.deep or workload.variants, bounds, cost, link_bytes)
