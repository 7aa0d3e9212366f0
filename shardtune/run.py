"""A run: its results, and its plans to execute."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from opgraph.errors import (
    DivergedError,
    Error,
    InputError,
    ModelError,
    OptionError,
    RunError,
    ShapeError,
)
from opgraph.evaluate import Arrays
from opgraph.inputs import bind_sizes
from opgraph.ir.sources import Detached
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import DeviceGroup, assemble
from shardtune.common.files import PathLike, user_path
from shardtune.executing import devices
from shardtune.executing.outputs import check_output
from shardtune.executing.saving import model_saver
from shardtune.store.reader import RunFolder
from shardtune.store.results import operators_frame
from shardtune.workload.model_kinds import Model, ModelSpec, open_model
from shardtune.workload.workload import accept

Batch = Mapping[str, ArrayLike]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanSummary:
    trial: int
    step_ms: float | None
    """Measured; None if the plan was only predicted."""
    predicted_ms: float
    mesh: tuple[int, ...]
    passes: tuple[str, ...]
    strategies: Mapping[str, tuple[tuple[int, ...], ...]]
    """Of each node, by name: a split count for each dimension of each operand."""

    def __repr__(self) -> str:
        time = f"{self.step_ms:.4g} ms" if self.step_ms else f"predicted {self.predicted_ms:.4g} ms"
        return f"<plan of trial {self.trial} on mesh {self.mesh}: {time}>"


class Run:
    """A run folder, opened. It starts devices only to execute, and keeps them until closed."""

    def __init__(
        self,
        path: PathLike | RunFolder,
        *,
        model: ModelSpec | None = None,
        address: str | None = None,
    ) -> None:
        self._folder = path if isinstance(path, RunFolder) else RunFolder(path)
        self.location = self._folder.location
        """The folder or URI, as it was given."""
        self.path = self._folder.path
        """The folder or, for a URI, a temporary copy."""
        self._model_spec, self._address = model, address
        self._group: DeviceGroup | None = None
        self._loaded: int | None = None

    def __repr__(self) -> str:
        return f"<Run '{self.location}' with {len(self.results)} trials>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the devices. The run can still be read, and executing starts them again."""
        if self._group:
            self._group.close()
        self._group = self._loaded = None

    @property
    def results(self) -> pd.DataFrame:
        """A row per trial."""
        return self._folder.results.copy()

    @cached_property
    def operators(self) -> pd.DataFrame:
        """A row per trial and operator."""
        history = self._folder.history
        trials = self._folder.results["trial"]
        frames = [operators_frame(t, history.plan(t), history.operators(t)) for t in trials]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    @property
    def best(self) -> PlanSummary:
        """The fastest plan that ran and matched or, if none was run, the best predicted one."""
        trial = self._folder.trial(None)
        row, plan = self._folder.results.iloc[trial], self._folder.plan(trial)
        pairs = zip(plan.graph.nodes, plan.shardings, strict=True)
        return PlanSummary(
            trial,
            float(row["step_ms"]) if row["status"] == "ok" else None,
            float(row["predicted_ms"]),
            plan.mesh,
            tuple(filter(None, row["passes"].split(","))),
            {node.name: sharding.strategy for node, sharding in pairs},
        )

    def execute(self, inputs: Batch, trial: int | None = None) -> dict[str, np.ndarray]:
        """The model's outputs, computed on the devices with the best plan or that of `trial`.

        For a training run this takes one step from the model's own weights, and gives `losses`.
        """
        if self._folder.training:
            return {"losses": self.train([inputs], trial)}
        return self._step(self._runnable(trial), inputs)

    def train(
        self, batches: Iterable[Batch], trial: int | None = None, save_model: PathLike | None = None
    ) -> np.ndarray:
        """Take a step on each batch, from the model's own weights. Gives the loss before each.

        The trained weights are kept only in the ONNX file `save_model`.
        """
        if not self._folder.training:
            raise OptionError(
                f"'{self.location}' is an inference run. Search with --train to train."
            )
        if isinstance(batches, Mapping):
            raise InputError("`train` takes an iterable of batches. For one, pass [batch].")
        number = self._runnable(trial)
        save = None
        if save_model is not None:
            check_output("--save-model", user_path(save_model), self._folder, self._model_spec)
            save = model_saver(self._model, self._folder.identity, user_path(save_model))
        losses: list[np.ndarray] = []
        for batch in batches:
            losses.append(self._step(number, batch, restart=not losses)[LOSS])
            if not np.isfinite(losses[-1]):
                raise _not_finite(losses, self._accept(number, batch))
        if not losses:
            raise InputError("there are no batches to train on.")
        if save:
            assert self._group
            names = self._folder.plan(number).graph.probes
            save({name: assemble(self._group.state([name])[name]) for name in names})
        return np.array(losses)

    def _runnable(self, trial: int | None) -> int:
        number = self._folder.trial(trial)
        status, cause = self._folder.results.loc[number, ["status", "error"]]
        if status == "mismatch":
            raise RunError(f"the plan of trial {number} gives wrong results: {cause}.")
        if status in ("failed", "over_memory") and self._loaded != number:
            logger.warning("trial %d has the status %s: %s", number, status, cause)
        return number

    @cached_property
    def _model(self) -> Model:
        stored = self._folder.description["model"]
        spec = self._model_spec or stored["path"]
        if spec is None:
            raise RunError(
                "this run was made from a graph. Pass it again: load(path, model=graph)."
            )
        try:
            model = open_model(spec, stored.get("sizes", self._folder.identity["dims"]))
        except ModelError as error:
            if self._model_spec:
                raise
            raise ModelError(
                f"{error} If the run's model has moved, give it with --model."
            ) from error
        if model.digest() != self._folder.identity["model"]:
            raise RunError(
                f"'{model.reference or model.name}' is not the model that '{self.location}' was "
                "made for: it or its weights differ. Give the original with --model, or search "
                "again."
            )
        return model

    def _step(self, trial: int, inputs: Batch, restart: bool = False) -> dict[str, np.ndarray]:
        graph = self._folder.plan(trial).graph
        arrays = self._accept(trial, inputs)
        if restart:
            self._loaded = None
        try:
            group = self._load(trial)
            [(outputs, _)] = group.run(arrays, bind_sizes(graph.inputs, arrays))
        except BaseException:
            self.close()  # some devices may be waiting for one that has given up
            raise
        return {name: assemble(shards) for name, shards in outputs.items()}

    def _accept(self, trial: int, inputs: Batch) -> Arrays:
        graph = self._folder.plan(trial).graph
        if not isinstance(inputs, Mapping):
            raise InputError("inputs are a dict of arrays, by name.")
        try:
            return accept(graph, inputs, self._folder.training)
        except ShapeError as error:
            advice = "A plan runs at other sizes only if it was searched with --dynamic."
            raise ShapeError(f"{error} {advice}") from error

    def _load(self, trial: int) -> DeviceGroup:
        if self._group and self._loaded == trial:
            return self._group
        plan = self._folder.plan(trial)
        graph = plan.graph
        if any(isinstance(weight.source, Detached) for weight in graph.weights.values()):
            stored = self._model.sources()
            detached = (n for n, w in graph.weights.items() if isinstance(w.source, Detached))
            graph = graph.with_sources({name: stored[name] for name in detached})
        if not self._group:
            count = self._folder.identity["devices"]
            devices.check_device_count(count, self._address)
            self._group = devices.start_group(
                count, self._address, self._folder.identity["transport"]
            )
            weakref.finalize(self, self._group.close)
        self._group.load(compile_plan(plan).program, graph.weights)
        self._loaded = trial
        return self._group


def _not_finite(losses: list[np.ndarray], batch: Arrays) -> Error:
    """Why the last loss is not finite. The rate is to blame only if it has had an effect."""
    what = f"the loss is not finite: it is {losses[-1]} at step {len(losses)}"
    for name, array in batch.items():
        if np.isnan(array).any():
            return InputError(f"{what}, where input '{name}' holds NaN. Nothing was saved.")
    if len(losses) == 1:
        return InputError(f"{what}, before any training. Look for huge values in the inputs.")
    return DivergedError(
        f"{what} after {losses[-2]:.6g}. Nothing was saved. Search again with a lower --lr."
    )


def load(path: PathLike, *, model: ModelSpec | None = None, address: str | None = None) -> Run:
    """Open a run folder. `model` is needed only to execute, and only if the model has moved."""
    return Run(path, model=model, address=address)


def load_results(paths: Iterable[PathLike]) -> pd.DataFrame:
    """The results of several runs in one frame, after the columns `run`, `model` and `devices`."""
    frames = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        folder = RunFolder(path)
        which = {
            "run": folder.location,
            "model": folder.description["model"]["name"],
            "devices": folder.identity["devices"],
        }
        frames.append(pd.DataFrame(which, index=folder.results.index).join(folder.results))
    if not frames:
        raise RunError("there are no runs to load.")
    return pd.concat(frames, ignore_index=True).astype({"run": "string", "model": "string"})
