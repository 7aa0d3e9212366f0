"""A run: its results, and its plans to execute."""

from __future__ import annotations

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import length_hint
from typing import Self

import numpy as np
import pandas as pd

from opgraph.errors import InputError, ModelError, OptionError, RunError
from shardtune.common.files import PathLike, user_path
from shardtune.common.memory import explaining_memory_errors
from shardtune.common.quantities import format_number
from shardtune.models.model_kinds import ModelSpec
from shardtune.options.values import switch
from shardtune.report.progress import training_display
from shardtune.storage.checkpoints.writer import Writer, reserved
from shardtune.storage.location import Location, check_outlives_job, locate
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.runs.results import operators_frame, passes_of, steps_frame
from shardtune.training.clipping import trial_with_room
from shardtune.training.outputs import check_output
from shardtune.training.recorded_model import RecordedModel
from shardtune.training.saving import model_saver, with_copies
from shardtune.training.session import Batch, Session, Sessions
from shardtune.training.training import LoopOptions, Progress, TrainingStep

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
        time = f"{format_number(self.step_ms or self.predicted_ms)} ms"
        time = time if self.step_ms else f"predicted {time}"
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
        """The folder or URI, as it was given but without credentials."""
        self.path = self._folder.path
        """The folder or, for a URI, a temporary copy."""
        self._model_spec = model
        # Sessions do not refer to the run, so dropping the run frees its devices at once.
        self._recorded = RecordedModel(self._folder, model)
        self._model = self._recorded.open
        self._sessions = Sessions(partial(Session, self._folder, self._model, address))
        self._progress = Progress()

    def __repr__(self) -> str:
        return f"<Run '{self.location}' with {len(self.results)} trials>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the devices. The run can still be read, and executing starts them again.

        A `train` that is under way keeps its devices until it ends.
        """
        self._sessions.close()

    @property
    def checkpoint(self) -> str | None:
        """The folder or URI in which `train` has last kept the trained weights, if it has."""
        return str(self._progress.checkpoint) if self._progress.checkpoint else None

    @property
    def results(self) -> pd.DataFrame:
        """A row per trial."""
        return self._folder.results.copy()

    @cached_property
    def operators(self) -> pd.DataFrame:
        """A row per trial and operator."""
        folder = self._folder
        trials = folder.results["trial"]
        frames = [operators_frame(t, folder.plan(t), folder.operators(t)) for t in trials]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    @property
    def steps(self) -> pd.DataFrame:
        """A row per timed step."""
        history = self._folder.history
        return steps_frame({t: history.steps(t) for t in self._folder.results["trial"]})

    @property
    def best(self) -> PlanSummary:
        """The winner of the plans that ran and matched or, if none ran, the best predicted one."""
        trial = self._folder.trial(None)
        row, plan = self._folder.results.iloc[trial], self._folder.plan(trial)
        pairs = zip(plan.graph.nodes, plan.shardings, strict=True)
        return PlanSummary(
            trial,
            float(row["step_ms"]) if row["status"] == "ok" else None,
            float(row["predicted_ms"]),
            plan.mesh,
            passes_of(row),
            {node.name: sharding.strategy for node, sharding in pairs},
        )

    @explaining_memory_errors()
    def execute(self, inputs: Batch, trial: int | None = None) -> dict[str, np.ndarray]:
        """The model's outputs, computed on the devices with the best plan or that of `trial`.

        For a training run it gives `losses`: that of a first step from the model's own weights.
        `evaluate` uses the trained ones.
        """
        number = self._runnable(trial)
        with self._sessions.borrow() as session:
            if self._folder.training:
                return {"losses": np.array([session.first_loss(number, inputs)])}
            return session.step(number, inputs)

    @explaining_memory_errors()
    def train(
        self,
        batches: Iterable[Batch],
        trial: int | None = None,
        save_model: PathLike | None = None,
        *,
        lr: float | Callable[[int], float] | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        callback: Callable[[TrainingStep], object] | None = None,
        progress: bool = False,
    ) -> np.ndarray:
        """Take a step on each batch, and give the loss before each.

        The first call starts from the model's own weights, and a later one goes on from the last.
        The result is kept in `checkpoint` or else in the run, and `self.checkpoint` says where. If
        `checkpoint` exists, training goes on from it, and passes over the batches on which an
        interrupted call or an earlier process has trained it.

        `lr` may be a function of the step's number, from 0. `save_model` is an ONNX file or, for a
        PyTorch model, its state dict as safetensors. docs/reference/training.md has the details.

        The callback and a generator of batches may use this run too. `evaluate` then sees the
        current weights. Other calls get a second group of devices, and training is unaffected.
        """
        self._check_is_training()
        progress = switch("progress", progress)
        is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if isinstance(batches, Mapping) or not is_iterable:
            raise InputError("`train` takes an iterable of batches. For one, pass [batch].")
        loop_options = LoopOptions(
            lr, weight_decay, clip_norm, checkpoint_every, callback, checkpoint is not None
        )
        if checkpoint is not None or save_model is None:
            check_outlives_job(self.location if checkpoint is None else checkpoint, "--checkpoint")
        number = self._runnable(trial)
        if loop_options.clip_norm:
            number = trial_with_room(self._folder, number, may_change=trial is None)
            self._recorded.check(number)
        _check_no_shared_memory(self._folder, number)
        save = None
        if save_model is not None:
            check_output("--save-model", user_path(save_model), self._folder, self._model_spec)
            save = model_saver(self._model(), self._folder.identity, user_path(save_model))
        step = self._folder.plan(number).graph
        export = (lambda trained: save(with_copies(trained, step.roles))) if save else None
        # A call from within the batches or the callback is a training of its own.
        so_far, self._progress = self._progress, Progress()
        is_first = so_far.checkpoint is None or so_far.checkpoint != so_far.own_folder
        try:
            with (
                self._reserved(checkpoint, so_far) as writer,
                self._sessions.borrow() as session,
                training_display(length_hint(batches) or None, progress) as show,
            ):
                losses = session.train(number, batches, loop_options, writer, so_far, show, export)
        finally:
            self._progress = so_far
        if checkpoint is None and is_first:
            logger.log(
                logging.INFO if save else logging.WARNING,
                "the trained weights are kept in '%s'. To start from them later, give that as the "
                "checkpoint.",
                so_far.checkpoint,
            )
        return losses

    @contextmanager
    def _reserved(self, checkpoint: PathLike | None, so_far: Progress) -> Iterator[Writer]:
        """Each training has a folder of its own in the run, so that none replaces another's."""
        if checkpoint is not None:
            with reserved(locate(checkpoint)) as writer:
                yield writer
            return
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        folder = so_far.own_folder = so_far.own_folder or self._folder.stored / "trained" / name
        with ExitStack() as stack:
            stack.callback(_remove_if_unused, folder)
            try:
                writer = stack.enter_context(reserved(folder))
            except RunError as error:
                raise RunError(f"{error} Name another place with --checkpoint.") from error
            yield writer

    @explaining_memory_errors()
    def evaluate(self, batch: Batch, *, checkpoint: PathLike | None = None) -> float:
        """The loss on a batch in eval mode, without a step, during or after `train`.

        It uses the weights of `checkpoint` if that is given, and the model's own before training.
        """
        self._check_is_training()
        session = self._sessions.training
        if checkpoint is None and session:
            return session.evaluate(batch)
        folder = self._progress.checkpoint if checkpoint is None else locate(checkpoint)
        number = self._runnable(None)
        with self._sessions.borrow() as session:
            return session.evaluate_stored(number, batch, folder)

    def _check_is_training(self) -> None:
        if not self._folder.training:
            raise OptionError(
                f"'{self.location}' is an inference run. Search with --train to train."
            )

    def _runnable(self, trial: int | None) -> int:
        number, idle = self._folder.trial(trial), self._sessions.idle
        if not (idle and idle.trial == number):
            self._recorded.check(self._folder.runnable(number))
        return number


def _remove_if_unused(folder: Location) -> None:
    with suppress(OSError):
        if all(name.startswith(".") for name in folder.names()):
            folder.remove_folder()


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


def _check_no_shared_memory(folder: RunFolder, trial: int) -> None:
    """The devices hold each weight on its own, so the update of one would not reach the other."""
    for first, second in folder.description["model"].get("shared_memory", ()):
        if {first, second} & folder.plan(trial).graph.gradients.keys():
            raise ModelError(
                f"'{first}' and '{second}' are two tensors over the same memory, which `train` "
                "would update apart. Tie them by assigning the parameter itself, as in "
                "`head.weight = table.weight`, and search again. Or train with `parallelize`."
            )
