"""Imports a run's model again, and compares the result with the run's stored step.

A stored graph cannot be migrated to what today's importer would make, since that takes the model.
So a run keeps its graphs, and they are used only once they are found to compute the same.
"""

from __future__ import annotations

import logging
from collections import defaultdict, namedtuple
from dataclasses import replace
from typing import Any, cast

import numpy as np

from opgraph.errors import Error, RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.torch.arguments import Arguments
from opgraph.ir.dims import Sizes, concrete, symbol
from opgraph.ir.graph import Graph
from opgraph.ir.guards import flag_name, flag_values
from opgraph.ir.roles import Role
from opgraph.ir.sources import Detached
from opgraph.names import some_of
from opgraph.serialize import graph_from_json
from opgraph.structure.layers import LAYER_NUMBER
from opgraph.training.selection import with_unfrozen
from opgraph.training.step import LABELS, Training
from passes.graph.balance_loss import balance_loss, has_balance_loss
from passes.variants import StepVariants
from shardtune.models.graph_differences import (
    interface_difference,
    numerical_difference,
    structural_difference,
)
from shardtune.models.model import Model
from shardtune.models.model_kinds import (
    OnnxModel,
)
from shardtune.models.workload import Workload, for_inference, shortened, with_class_axis
from shardtune.options.settings import Settings
from shardtune.storage.runs.identity import graph_hash, importer_versions
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.trials import WHOLE_MODEL
from shardtune.version import VERSION
from strategy.plan import Plan, Variant

logger = logging.getLogger(__name__)


def continuing(folder: RunFolder, model: Model, workload: Workload, settings: Settings) -> Workload:
    """The workload with which to add trials to a run. Its identity has been found to be the same.

    That says nothing of a graph that another version imported, so such a graph is compared here.
    """
    if not is_read_anew(folder, model):
        return workload
    whole = folder.history.note(WHOLE_MODEL)
    plan = folder.plan(0)
    fresh = import_again(folder, model, plan.graph)
    # A prediction reads no weights. Its plans are compared by results if they are ever executed.
    compare(folder, model, fresh, plan, by_results=not folder.identity["predict_only"])
    if whole:  # Shortened plans extend only to the graph that they came from.
        imported = graph_from_json(whole)
        repeats, short = shortened(imported, workload.training, settings)
        variants = short or StepVariants(imported, workload.training, settings.dtype)
        changes: dict[str, Any] = {"variants": variants, "repeats": repeats, "shortened": short}
        return replace(workload, imported=imported, step=variants.graph(Variant()), **changes)
    if isinstance(model, OnnxModel) and set(fresh.step.gradients) != set(workload.step.gradients):
        return replace(fresh, inputs=workload.inputs, inputs_digest=workload.inputs_digest)
    return workload


def is_read_anew(folder: RunFolder, model: Model) -> bool:
    """Whether another importer than that of the run's first search reads the model now."""
    if model.state_dict is not None:
        return folder.identity.get("importer") != importer_versions()
    return isinstance(model, OnnxModel) and folder.description["versions"]["shardtune"] != VERSION


def left_to_model(graph: Graph) -> list[str]:
    """The model's weights whose values a run folder does not store."""
    return [
        name
        for name, weight in graph.weights.items()
        if isinstance(weight.source, Detached) and not graph.is_optimizer_state(name)
    ]


def another_model(folder: RunFolder, model: Model, difference: str) -> RunError:
    return RunError(
        f"'{model.reference or model.name}' is not the model that '{folder.location}' was made "
        f"for: {difference}. Give the original with --model, or search again with another --out."
    )


def _sample(step: Graph) -> Arrays:
    """Made-up inputs, with the flags that chose the step's branches."""
    arrays = make_up(step)
    for name, array in arrays.items():
        flag = flag_name(name)
        for guard in step.guards if flag in flag_values({name: array}) else ():
            offset = symbol(flag) - guard.size
            if guard.relation == "==" and isinstance(offset, int):
                arrays[name] = np.full_like(array, offset)
    return arrays


class _Fields(dict[str, Any]):
    """Stands for a mapping or a dataclass, whose class a run does not store."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _with_fields(call: Arguments) -> Arguments:
    """The stored call, with containers whose parts can be read as attributes too."""
    assert call.form
    containers: dict[str, tuple[type, tuple[Any, ...]]] = {}
    for path, (kind, keys) in call.form.containers.items():
        if kind is dict:
            kind = _Fields
        elif all(key.isidentifier() for key in keys):
            kind = cast(type, namedtuple("Fields", keys))
        containers[path] = kind, keys
    return replace(call, form=replace(call.form, containers=containers))


def import_again(folder: RunFolder, model: Model, step: Graph) -> Workload:
    """The model's step, for the call, the sizes and the settings of the stored `step`."""
    training, sizes = folder.training, folder.identity["dims"]
    dynamic = {name: size for name, size in step.sizes.items() if name in sizes}
    static = {name: size for name, size in sizes.items() if name not in dynamic}
    try:
        if isinstance(model, OnnxModel):
            model = model.called_with(_sample(step), training)[0]
        else:
            call = _with_fields(Arguments.from_json(folder.description["model"]["arguments"]))
            model = replace(model, arguments=call, training=training)  # type: ignore[type-var]
        if isinstance(model, OnnxModel) and training:
            imported, training = _training_the_same(model, step, training, static, dynamic)
        else:
            imported = model.graph(static, dynamic)
        if training is None:
            imported = for_inference(imported)
        elif training.loss and LABELS in step.values:
            training = with_class_axis(
                training, imported, concrete(step.values[LABELS].shape, step.sizes)
            )
        variants = StepVariants(imported, training, folder.identity["dtype"])
        plain = variants.graph(Variant())
        return Workload(imported, variants, plain, training, sizes, tuple(dynamic), None, None)
    except Error as error:
        raise RunError(
            f"the plans of '{folder.location}' cannot be compared with their model, which is "
            f"refused now: {error}"
        ) from error


def _training_the_same(
    model: OnnxModel, step: Graph, training: Training, static: Sizes, dynamic: Sizes
) -> tuple[Graph, Training]:
    """A run goes on training the tensors of a file that it was searched with. The rules that guess
    which tensors are parameters may have changed since."""
    roles = with_unfrozen(model.roles, training.unfreeze)
    today = {name for name, role in roles.items() if role.trained}
    newly_fixed = sorted(step.gradients.keys() - today)
    if newly_fixed:
        logger.warning(
            "this run trains %s, as it did when it was searched. A new search, with another "
            "--out, would not.",
            some_of(newly_fixed),
        )
    kept = {name: replace(role, trained=name in step.gradients) for name, role in roles.items()}
    model = model.with_roles({name: Role(trained=True) for name in step.gradients} | kept)
    imported = model.graph(static, dynamic)
    model.check_training(imported, step.gradients, training)
    return imported, replace(training, freeze=(), unfreeze=())


def compare(folder: RunFolder, model: Model, fresh: Workload, plan: Plan, by_results: bool) -> None:
    is_new_importer = is_read_anew(folder, model)
    if not is_new_importer and graph_hash(fresh.imported) == folder.identity["graph"]:
        return
    stored = plan.graph
    difference = interface_difference(stored, fresh.step)
    if difference is None:
        difference = _structural_difference(plan, fresh)
        if difference and is_new_importer:
            difference = _changed_setting(folder, model)
            if difference is None and by_results:
                difference = _numerical_difference(folder, model, plan, fresh)
    if difference:
        raise another_model(folder, model, difference)


def _structural_difference(plan: Plan, fresh: Workload) -> str | None:
    try:
        alike = fresh.variants.graph(plan.rewrites.variant)
    except Error as error:  # The model no longer allows the plan's micro-batches, for example.
        return str(error).rstrip(".")
    return structural_difference(plan.graph, alike)


def _numerical_difference(
    folder: RunFolder, model: Model, plan: Plan, fresh: Workload
) -> str | None:
    stored, sources = plan.graph, model.sources()
    left = left_to_model(stored)
    if lacking := [name for name in left if name not in sources]:
        return f"the model lacks {some_of(lacking)}"
    step = fresh.step
    if plan.rewrites.micro_batches > 1 and has_balance_loss(fresh.imported):
        by_row = balance_loss(fresh.imported, has_micro_batches=True)
        step = StepVariants(by_row, fresh.training, folder.identity["dtype"]).graph(Variant())
    return numerical_difference(
        stored.with_sources({name: sources[name] for name in left}),
        step,
        _sample(stored),
        micro_batches=plan.rewrites.micro_batches,
        dtype=folder.identity["dtype"],
        state=() if model.state_dict is None else sources,
    )


def _changed_setting(folder: RunFolder, model: Model) -> str | None:
    """Runs of format 2 list their module's numeric attributes, with `*` for a layer's number. These
    show what made-up data may not, such as another padding token."""
    listed = folder.description["model"].get("module", {}).get("settings", {})
    module = getattr(model, "module", None)
    found: dict[str, set[float]] = defaultdict(set)
    for path, owner in module.named_modules() if module is not None else ():
        path = LAYER_NUMBER.sub("*", path)
        for name, value in vars(owner).items():
            if type(value) in (int, float):
                found[f"{path}.{name}".removeprefix(".")].add(float(value))
    for path, values in found.items():
        text = " or ".join(sorted(repr(value).removesuffix(".0") for value in values))
        if listed.get(path, text) != text:
            return f"its '{path}' is {text}, not {listed[path]}"
    return None
