"""The loop of `Run.train`: batches, the rate of each step, callbacks, and when to save."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraph.errors import Error, InputError, OptionError
from opgraph.evaluation.evaluate import Arrays
from opgraph.training.step import LOSS
from runtime.group import DeviceFault, DeviceLost
from shardtune.options.values import Count, FromZero, Positive, checked
from shardtune.storage.checkpoints.format import has_manifest, read_manifest
from shardtune.storage.checkpoints.writer import Writer
from shardtune.storage.location import Location
from shardtune.training.controls import GRADIENT_NORM, RATE
from shardtune.training.resuming import pass_over
from shardtune.training.trainer import Trainer

_SECONDS_BETWEEN_CHECKPOINTS = 600.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingStep:
    """What the callback of `Run.train` is told after each step."""

    step: int
    """Its number, from 0. It counts on from earlier calls of `train` and from a checkpoint."""
    loss: float
    """Before the step."""
    lr: float
    gradient_norm: float | None
    """Before clipping. None without `clip_norm`."""


@dataclass(frozen=True)
class LoopOptions:
    """The options of one call of `train`. None leaves an option as the search had it."""

    lr: float | Callable[[int], float] | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    checkpoint_every: int | None = None
    callback: Callable[[TrainingStep], object] | None = None
    resumes: bool = False
    """Whether batches that the checkpoint has seen are passed over."""

    def __post_init__(self) -> None:
        kinds: dict[str, Any] = {
            "lr": Any if callable(self.lr) else FromZero,
            "weight_decay": FromZero,
            "clip_norm": Positive,
            "checkpoint_every": Count,
        }
        for name, kind in kinds.items():
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, checked(f"--{name.replace('_', '-')}", kind, value))
        if self.callback is not None and not callable(self.callback):
            raise OptionError(f"`callback` must be a function, not {self.callback!r}.")

    @property
    def changes_the_update(self) -> bool:
        return any(each is not None for each in (self.lr, self.weight_decay, self.clip_norm))

    def rate(self, step: int, usual: float) -> float:
        if callable(self.lr):
            return checked(f"`lr({step})`", FromZero, self.lr(step))
        return usual if self.lr is None else float(self.lr)


@dataclass
class Progress:
    """How far the calls of `train` on one `Run` have come."""

    checkpoint: Location | None = None
    """The last checkpoint, from which the next call goes on."""
    batches: list[str | None] = field(default_factory=list)
    """The hashes of the batches of the calls that came to their end."""
    own_folder: Location | None = None
    """The folder in the run for calls that name no checkpoint."""
    written: set[str | None] = field(default_factory=set)
    """The `parts` of the checkpoints that these calls have left."""

    def origin(self, folder: Location) -> Location | None:
        """Where a call that saves to `folder` starts. It never goes back to an earlier call."""
        if has_manifest(folder) and read_manifest(folder).parts not in self.written:
            return folder
        return self.checkpoint


@dataclass
class TrainingLoop:
    """One call of `train`."""

    trainer: Trainer
    writer: Writer
    options: LoopOptions
    usual_rate: float
    show: Callable[[int, float], None]
    """It is given the number of a step within this call, and its loss."""
    _can_save: bool = True
    _rate: float | None = None

    def run(
        self, batches: Iterator[Arrays], progress: Progress, finish: Callable[[], None]
    ) -> np.ndarray:
        """Gives the loss before the step on each batch, also on those that are passed over.

        `finish` is called after the last step.
        """
        trainer, folder = self.trainer, self.writer.folder
        history, began_at = trainer.history, trainer.parts
        start = end = len(trainer.losses)
        if self.options.resumes and trainer.origin == folder:
            start, end, batches = pass_over(batches, history, progress.batches, folder)
        history.starts = sorted({*history.starts, start})
        with trainer.interrupts:
            try:
                end += self._take_steps(batches, start)
                if end == start:
                    raise InputError("there are no batches to train on.")
                finish()
                self._save()
            except BaseException as error:
                self._rescue(error)
                raise
            finally:
                if trainer.parts != began_at:
                    progress.checkpoint = trainer.origin
                    progress.written.add(trainer.parts)
        progress.checkpoint, progress.batches = trainer.origin, history.batches[:end]
        return np.array(trainer.losses[start:end], trainer.graph.outputs[LOSS].dtype)

    def _take_steps(self, batches: Iterable[Arrays], start: int) -> int:
        """Gives their number."""
        trainer, options = self.trainer, self.options
        last_save, before = time.monotonic(), len(trainer.losses)
        for arrays in batches:
            number = trainer.history.earlier_steps + len(trainer.losses)
            self._rate = options.rate(number, self.usual_rate)
            outputs = trainer.step({**arrays, RATE: np.array(self._rate, "float32")})
            if not np.isfinite(outputs[LOSS]):
                losses, self._can_save = list(trainer.losses), False
                trainer.forget_step()
                error = trainer.recent.error(losses, trainer.saved_steps)
                # The steps before a bad batch are sound. Those before a divergence may not be.
                self._can_save = isinstance(error, InputError)
                raise error
            norm = float(outputs[GRADIENT_NORM]) if options.clip_norm else None
            self.show(len(trainer.losses) - 1 - start, trainer.losses[-1])
            if options.callback:
                options.callback(TrainingStep(number, trainer.losses[-1], self._rate, norm))
            if every := options.checkpoint_every:
                is_due = (number + 1) % every == 0
            else:
                is_due = time.monotonic() - last_save > _SECONDS_BETWEEN_CHECKPOINTS
            if is_due:
                self._save()
                last_save = time.monotonic()
        return len(trainer.losses) - before

    def _save(self) -> None:
        self._can_save = False  # if this fails, so would another try
        self.trainer.save(self.writer, self._rate)
        self._can_save = True

    def _rescue(self, error: BaseException) -> None:
        """Training ends early. Save the steps so far if they are sound, and say what is kept."""
        trainer = self.trainer
        # After a step that failed on the devices, saving takes the steps before it again.
        can_repeat = isinstance(error, Exception) and not isinstance(error, DeviceLost)
        if self._can_save and (trainer.is_loaded or can_repeat):
            try:
                self._save()
            except (Error, DeviceFault) as fault:
                logger.warning("%s", fault)
        if trainer.saved_steps:
            logger.warning(
                "training stopped. '%s' holds %d steps. With that as --checkpoint, the same "
                "command continues from there.",
                trainer.origin,
                trainer.saved_steps,
            )
