"""Keeps a stored run to the model as it was read, and the weights that it was searched with.

shardtune 0.1 trained every float initializer with more than one element, masks and all. Its plans
are plans of that step. The trials of a run must be comparable, so such a run goes on training
those weights, and a warning says how a new search would differ. That version also accepted some
ONNX files that are refused now, and misread others. Their runs keep working, with a warning.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from opgraph.errors import InvalidOnnxError
from opgraph.ir.graph import Graph
from opgraph.ir.roles import Role
from opgraph.ir.sources import Detached
from opgraph.names import some_of
from opgraph.training.step import Training, training_step
from passes.variants import StepVariants
from shardtune.models.model_kinds import Model, OnnxModel
from shardtune.models.workload import Workload
from strategy.plan import Variant

logger = logging.getLogger(__name__)


def as_in_stored_run(model: Model, first_format: int) -> Model:
    """The model of a run that exists. A warning tells if the run's results cannot be trusted."""
    if not isinstance(model, OnnxModel):
        return model
    from opgraph.frontends.onnx.importer import check_meaning

    try:
        check_meaning(model.file)
    except InvalidOnnxError as error:
        logger.warning(
            "an earlier shardtune made this run from a model that is refused now, so its results "
            "may be wrong: %s",
            error,
        )
    if first_format == 1 and (part := _misread_part(model.file.path)):
        logger.warning(
            "an earlier shardtune made this run, and ignored %s, so the results of its trials may "
            "be wrong. Search again with another --out.",
            part,
        )
    return model.lenient()


def _misread_part(path: Path) -> str | None:
    """What shardtune 0.1 overlooked in a valid file. `OnnxFile` keeps no trace of either."""
    import onnx

    from opgraph.frontends.onnx.file import STANDARD_DOMAINS

    model = onnx.load(path, format="protobuf", load_external_data=False)
    if any(function.attribute_proto for function in model.functions):
        return "the default attributes of the model's local functions"
    versions = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    if len(set(versions)) > 1:
        return "that the model imports two standard opsets, of which the higher counts"
    return None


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
