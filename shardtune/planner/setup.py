"""Turns the settings of a search into its planner."""

from __future__ import annotations

from collections.abc import Callable

from passes.compile import pass_switches
from passes.manager import Situation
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
    situation = Situation(workload.step, bool(settings.training), settings.backend, hardware)
    passes = pass_switches(situation, settings.with_passes, settings.without_passes)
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
