"""Opens the model that a run was made for, and makes sure that the run's plans compute that model.

Three things are compared, in this order: the hashes of the Python files, before any of them runs;
the hash of the weights; and the stored step with the model's, which is imported again.
"""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from opgraph.errors import ModelError, RunError
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Seeded
from opgraph.names import some_of
from shardtune.models.code_files import code_file, hashes_of
from shardtune.models.model import Model
from shardtune.models.model_kinds import (
    ModelSpec,
    can_be_found,
    open_model,
)
from shardtune.models.workload import Workload
from shardtune.storage.runs.reader import RunFolder
from shardtune.training.reimporting import another_model, compare, import_again, is_read_anew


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
            if model.state_dict is not None or is_read_anew(self._folder, model):
                self._imported = self._imported or import_again(self._folder, model, step)
                compare(self._folder, model, self._imported, plan, by_results=True)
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
            # A module that is given has its adapters already.
            lora = folder.identity["lora"] if isinstance(spec, str) else None
            model = open_model(spec, sizes, folder.identity["predict_only"], lora)
        except ModelError as error:
            if given is not None:
                raise
            advice = "If the run's model has moved, give it with --model."
            raise ModelError(f"{error} {advice}") from error
        if model.digest() != folder.identity["model"]:
            raise another_model(folder, model, "it or its weights differ")
        return model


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
