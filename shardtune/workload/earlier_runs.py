"""Keeps a stored run to the weights that it was searched with.

shardtune 0.1 trained every float initializer with more than one element, masks and all. Its plans
are plans of that step. The trials of a run must be comparable, so such a run goes on training
those weights, and a warning says how a new search would differ.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from opgraph.ir.graph import Graph
from opgraph.ir.roles import Role
from opgraph.ir.sources import Detached
from opgraph.names import some_of
from opgraph.training.step import Training, training_step
from passes.variants import StepVariants
from shardtune.workload.model_kinds import Model, OnnxModel
from shardtune.workload.workload import Workload
from strategy.plan import Variant

logger = logging.getLogger(__name__)


def continuing(stored: Graph, model: Model, workload: Workload, dtype: str) -> Workload:
    """The workload with which to add trials to a run whose step is `stored`."""
    if not (workload.training and isinstance(model, OnnxModel)):
        return workload
    if not _warn_of_differences(stored.probes, workload.step.probes):
        return workload
    roles = {name: Role(trained=True) for name in stored.probes}
    dynamic = workload.imported.sizes
    static = {name: size for name, size in workload.sizes.items() if name not in dynamic}
    # Like the stored step, this one keeps no roles, by which `warn_if_outdated` knows it.
    imported = replace(model.with_roles(roles).graph(static, dynamic), roles={})
    training = replace(workload.training, freeze=(), unfreeze=())
    variants = StepVariants(imported, training, dtype)
    step = variants.graph(Variant())
    return replace(workload, imported=imported, variants=variants, step=step, training=training)


def warn_if_outdated(
    stored: Graph, open_model: Callable[[], Model], training: Training, sizes: Mapping[str, int]
) -> None:
    """Call this before training with a stored step. One that has roles follows today's rules."""
    from_a_file = any(isinstance(weight.source, Detached) for weight in stored.weights.values())
    if not stored.roles and from_a_file and isinstance(model := open_model(), OnnxModel):
        _warn_of_differences(stored.probes, training_step(model.graph(sizes, {}), training).probes)


def _warn_of_differences(stored: Collection[str], today: Collection[str]) -> bool:
    extra, missing = sorted({*stored} - {*today}), sorted({*today} - {*stored})
    changes = [f"leave {some_of(extra)} alone"] * bool(extra)
    changes += [f"also train {some_of(missing)}"] * bool(missing)
    if changes:
        logger.warning(
            "an earlier shardtune made this run, and it keeps training the weights that it did "
            "then. A new search, with another --out, would %s.",
            " and ".join(changes),
        )
    return bool(changes)
