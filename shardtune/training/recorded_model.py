"""Opens the model that a run was made for, and makes sure that the run's plans compute that model.

Three things are compared, in this order: the hashes of the Python files, before any of them runs;
the hash of the weights; and the stored step with the model's, which is imported again.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict, namedtuple
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from opgraph.errors import Error, ModelError, RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.torch.arguments import Arguments
from opgraph.ir.dims import concrete, symbol
from opgraph.ir.graph import Graph
from opgraph.ir.guards import flag_name, flag_values
from opgraph.ir.roles import Role
from opgraph.ir.sources import Detached, Seeded
from opgraph.names import some_of
from opgraph.serialize import graph_from_json
from opgraph.training.selection import with_unfrozen
from opgraph.training.step import LABELS, Training
from passes.variants import StepVariants
from shardtune.models.code_files import code_file, hashes_of
from shardtune.models.graph_differences import (
    interface_difference,
    numerical_difference,
    structural_difference,
)
from shardtune.models.model import Model, Sizes
from shardtune.models.model_kinds import (
    ModelSpec,
    OnnxModel,
    can_be_found,
    open_model,
)
from shardtune.models.workload import Workload, for_inference, shortened, with_class_axis
from shardtune.options.settings import Settings
from shardtune.storage.runs.identity import graph_hash, importer_versions
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.trials import WHOLE_MODEL
from shardtune.version import VERSION
from strategy.plan import Plan, Variant

logger = logging.getLogger(__name__)


class RecordedModel:
    """The model of a run: the one that is `given`, or else the one at the run's stored path."""

    def __init__(self, folder: RunFolder, given: ModelSpec | None) -> None:
        self._folder, self._given = folder, given
        self._checked: set[Graph] = set()
        self._imported: Workload | None = None

    def open(self) -> Model:
        return self._model

    def check(self, trial: int) -> None:
        """Refuse a plan that does not compute the model as it is now.

        A plan that holds all its weights needs no model, and runs if that cannot be found.
        """
        plan = self._folder.plan(trial)
        step = plan.graph
        if step in self._checked:
            return
        held = (name for name in step.weights if name in step.roles)
        made_up = [name for name in held if isinstance(step.weights[name].source, Seeded)]
        if made_up:
            raise RunError(
                f"{some_of(made_up)} were on the meta device when '{self._folder.location}' was "
                "searched, so their values are made up. Give this run and the real module to "
                "`shardtune.parallelize`, or search again with a module that has its values."
            )
        if self._given is not None or can_be_found(self._folder.description["model"]["path"]):
            model = self._model
            if model.state_dict is not None or _is_read_anew(self._folder, model):
                self._imported = self._imported or _import_again(self._folder, model, step)
                _compare(self._folder, model, self._imported, plan, by_results=True)
        self._checked.add(step)

    @cached_property
    def _model(self) -> Model:
        folder, given = self._folder, self._given
        stored = folder.description["model"]
        spec = stored["path"] if given is None else given
        if spec is None:
            kind = "module" if "arguments" in stored else "graph"
            raise RunError(
                f"this run was made from a {kind}. Pass it again: load(path, model={kind})."
            )
        if given is None and "files" in stored:
            _check_files(folder, str(spec), stored["files"])
        try:
            sizes = stored.get("sizes", folder.identity["dims"])
            model = open_model(spec, sizes, folder.identity["predict_only"])
        except ModelError as error:
            if given is not None:
                raise
            advice = "If the run's model has moved, give it with --model."
            raise ModelError(f"{error} {advice}") from error
        if model.digest() != folder.identity["model"]:
            raise _another_model(folder, model, "it or its weights differ")
        return model


def continuing(folder: RunFolder, model: Model, workload: Workload, settings: Settings) -> Workload:
    """The workload with which to add trials to a run. Its identity has been found to be the same.

    That says nothing of a graph that another version imported, so such a graph is compared here.
    """
    if not _is_read_anew(folder, model):
        return workload
    whole = folder.history.note(WHOLE_MODEL)
    plan = folder.plan(0)
    fresh = _import_again(folder, model, plan.graph)
    # A prediction reads no weights. Its plans are compared by results if they are ever executed.
    _compare(folder, model, fresh, plan, by_results=not folder.identity["predict_only"])
    if whole:  # Shortened plans extend only to the graph that they came from.
        imported = graph_from_json(whole)
        repeats, short = shortened(imported, workload.training, settings)
        variants = short or StepVariants(imported, workload.training, settings.dtype)
        changes: dict[str, Any] = {"variants": variants, "repeats": repeats, "shortened": short}
        return replace(workload, imported=imported, step=variants.graph(Variant()), **changes)
    if isinstance(model, OnnxModel) and set(fresh.step.gradients) != set(workload.step.gradients):
        return replace(fresh, inputs=workload.inputs, inputs_digest=workload.inputs_digest)
    return workload


def _is_read_anew(folder: RunFolder, model: Model) -> bool:
    """Whether another importer than that of the run's first search reads the model now."""
    if model.state_dict is not None:
        return folder.identity.get("importer") != importer_versions()
    return isinstance(model, OnnxModel) and folder.description["versions"]["shardtune"] != VERSION


def _another_model(folder: RunFolder, model: Model, difference: str) -> RunError:
    return RunError(
        f"'{model.reference or model.name}' is not the model that '{folder.location}' was made "
        f"for: {difference}. Give the original with --model, or search again with another --out."
    )


def _check_files(folder: RunFolder, spec: str, recorded: dict[str, str]) -> None:
    path = code_file(spec)
    if path is None or not path.is_file():
        return  # Opening the model says that it is missing.
    found = hashes_of(path, recorded)
    changed = [name for name in {**recorded, **found} if recorded.get(name) != found.get(name)]
    if changed:
        files = some_of([str(Path(path.parent, name)) for name in changed])
        raise RunError(
            f"{files} changed after '{folder.location}' was searched, so nothing was run. If the "
            f"model is still the same, give it with --model {spec}, which runs the file and "
            "compares the graphs. Otherwise search again with another --out."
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


def _import_again(folder: RunFolder, model: Model, step: Graph) -> Workload:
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


def _compare(
    folder: RunFolder, model: Model, fresh: Workload, plan: Plan, by_results: bool
) -> None:
    is_read_anew = _is_read_anew(folder, model)
    if not is_read_anew and graph_hash(fresh.imported) == folder.identity["graph"]:
        return
    stored = plan.graph
    difference = interface_difference(stored, fresh.step)
    if difference is None:
        difference = _structural_difference(plan, fresh)
        if difference and is_read_anew:
            difference = _changed_setting(folder, model)
            if difference is None and by_results:
                difference = _numerical_difference(folder, model, plan, fresh)
    if difference:
        raise _another_model(folder, model, difference)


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
    left = [
        name
        for name, weight in stored.weights.items()
        if isinstance(weight.source, Detached) and not stored.is_optimizer_state(name)
    ]
    if lacking := [name for name in left if name not in sources]:
        return f"the model lacks {some_of(lacking)}"
    return numerical_difference(
        stored.with_sources({name: sources[name] for name in left}),
        fresh.step,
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
        path = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
        for name, value in vars(owner).items():
            if type(value) in (int, float):
                found[f"{path}.{name}".removeprefix(".")].add(float(value))
    for path, values in found.items():
        text = " or ".join(sorted(repr(value).removesuffix(".0") for value in values))
        if listed.get(path, text) != text:
            return f"its '{path}' is {text}, not {listed[path]}"
    return None
