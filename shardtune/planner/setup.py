"""Turns the settings of a search into its planner."""

from __future__ import annotations

from collections.abc import Callable

from opgraph.errors import OptionError
from passes.compile import pass_switches
from passes.manager import Situation
from shardtune.models.workload import Workload
from shardtune.options.settings import Settings
from shardtune.planner.bounds import Bounds
from shardtune.planner.planner import Planner
from strategy.cost.hardware import USABLE_SHARE, Hardware
from strategy.cost.model import CostModel
from strategy.layouts.layout import Layout
from strategy.recipe import Recipe


def default_limit(settings: Settings, hardware: Hardware) -> int | None:
    """The memory limit of a predicted search for which the user gave none."""
    if not (settings.predict_only and hardware.memory):
        return None
    return int(USABLE_SHARE * hardware.memory)


def make_planner(
    workload: Workload,
    settings: Settings,
    hardware: Hardware,
    link_bytes: int = 0,
    accepts: Callable[[Layout], bool] | None = None,
) -> Planner:
    """If `accepts` is given, plans use only the layouts that it accepts."""
    is_training, is_for_export = bool(settings.training), settings.target is not None
    situation = Situation(workload.step, is_training, settings.backend, hardware, is_for_export)
    needed = (workload.shortened or workload.variants).with_nodes(settings.pins).passes
    clashes = sorted(set(needed) & set(settings.without_passes))
    if clashes:
        raise OptionError(f"a --pin names a node that {clashes[0]} makes. Leave that pass on.")
    passes = pass_switches(situation, (*settings.with_passes, *needed), settings.without_passes)
    bounds = Bounds(
        settings.devices,
        passes,
        settings.pins,
        settings.memory_limit or default_limit(settings, hardware),
        settings.device_profile,
        accepts,
        # A framework's placements cannot express these, so they are not searched for one.
        settings.micro_batches or (1 if settings.is_for_placements else None),
        settings.recompute or ("none" if settings.is_for_placements else None),
        settings.stages or (1 if settings.is_for_placements else None),
        settings.schedule,
        backend=settings.backend,
        recipes=tuple(map(Recipe.parse, settings.recipes)),
        framework=settings.target if settings.is_for_recipes else None,
        optimizer=settings.training.optimizer if settings.training else "",
        is_measured=not settings.predict_only,
    )
    cost = CostModel(hardware, settings.device_profile, settings.devices, workload.imbalance)
    whole = workload.variants if workload.shortened and not settings.predict_only else None
    variants = workload.shortened or workload.variants
    return Planner(variants, bounds, cost, link_bytes, workload.repeats, whole)
