"""The loop of `Run.train`: batches, the rate of each step, callbacks, and when to save."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from opgraph.errors import DivergedError, Error, InputError, OptionError
from opgraph.evaluation.evaluate import Arrays
from opgraph.training.step import LOSS
from shardtune.options.values import positive, whole
from shardtune.training.controls import GRADIENT_NORM, RATE
from shardtune.training.divergence import RecentSteps
from shardtune.training.trainer import Trainer, digest_of

Given = TypeVar("Given")

_SECONDS_BETWEEN_CHECKPOINTS = 600.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingStep:
    """What the callback of `Run.train` is told after each step."""

    step: int
    """Its number, from 0, which is also the place of its loss in the result of `train`."""
    loss: float
    """Before the step."""
    lr: float
    gradient_norm: float | None
    """Before clipping. None without `clip_norm`."""


def _from_zero(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptionError(f"{option} must be a number from 0, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Regimen:
    """The options of one call of `train`. None leaves an option as the search had it."""

    lr: float | Callable[[int], float] | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    checkpoint_every: int | None = None
    callback: Callable[[TrainingStep], object] | None = None

    def __post_init__(self) -> None:
        if self.lr is not None and not callable(self.lr):
            _from_zero("--lr", self.lr)
        for name, check in (
            ("weight_decay", _from_zero),
            ("clip_norm", positive),
            ("checkpoint_every", whole),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(f"--{name.replace('_', '-')}", value))
        if self.callback is not None and not callable(self.callback):
            raise OptionError(f"`callback` must be a function, not {self.callback!r}.")

    @property
    def changes_the_update(self) -> bool:
        return any(each is not None for each in (self.lr, self.weight_decay, self.clip_norm))

    def rate(self, step: int, usual: float) -> float:
        if callable(self.lr):
            return _from_zero(f"`lr({step})`", self.lr(step))
        return usual if self.lr is None else float(self.lr)


@dataclass
class TrainingLoop:
    trainer: Trainer
    regimen: Regimen
    usual_rate: float
    show: Callable[[TrainingStep], None]
    _can_save: bool = True

    def run(self, batches: Iterable[Given], accept: Callable[[Given], Arrays]) -> np.ndarray:
        """Gives the loss before each step, those that a checkpoint had taken included."""
        trainer = self.trainer
        with ExitStack() as stack:
            if trainer.checkpoints:
                stack.enter_context(trainer.checkpoints.reserved())
                stack.enter_context(trainer.interrupts)
            remaining = self._after_checkpoint(iter(batches), accept)
            try:
                self._take_steps(map(accept, remaining))
            except BaseException as error:
                self._rescue(error)
                raise
        if not trainer.losses:
            raise InputError("there are no batches to train on.")
        return np.array(trainer.losses, trainer.graph.outputs[LOSS].dtype)

    def _after_checkpoint(
        self, batches: Iterator[Given], accept: Callable[[Given], Arrays]
    ) -> Iterator[Given]:
        """Pass over the batches that the checkpoint has been trained on."""
        trainer, count = self.trainer, 0
        if not (trainer.checkpoints and (taken := trainer.saved_steps)):
            return batches
        folder = trainer.checkpoints.folder
        for count, batch in enumerate(islice(batches, taken), 1):
            if count == 1 and digest_of(accept(batch)) != trainer.first_batch:
                logger.warning(
                    "the first batch is not the one with which '%s' began. To continue, give the "
                    "same batches from the start: the first %d are passed over.",
                    folder,
                    taken,
                )
        if count < taken:
            raise InputError(
                f"'{folder}' has taken {taken} steps already, but only {count} are asked for. "
                "Steps and batches count from the start of training."
            )
        return batches

    def _take_steps(self, batches: Iterable[Arrays]) -> None:
        trainer, regimen = self.trainer, self.regimen
        recent = RecentSteps(trainer.graph, trainer.state, from_model=not trainer.losses)
        last_save = time.monotonic()
        for arrays in batches:
            number = len(trainer.losses)
            rate = regimen.rate(number, self.usual_rate)
            batch = {**arrays, RATE: np.array(rate, "float32")}
            recent.add(batch)
            outputs = trainer.step(batch)
            if not np.isfinite(outputs[LOSS]):
                self._can_save = False
                raise recent.error(trainer.losses, trainer.saved_steps)
            norm = float(outputs[GRADIENT_NORM]) if regimen.clip_norm else None
            step = TrainingStep(number, trainer.losses[-1], rate, norm)
            self.show(step)
            if regimen.callback:
                regimen.callback(step)
            if every := regimen.checkpoint_every:
                is_due = len(trainer.losses) % every == 0
            else:
                is_due = time.monotonic() - last_save > _SECONDS_BETWEEN_CHECKPOINTS
            if is_due:
                self._save()
                last_save = time.monotonic()
        self._save()

    def _save(self) -> None:
        self._can_save = False  # if this fails, so would another try
        self.trainer.save()
        self._can_save = True

    def _rescue(self, error: BaseException) -> None:
        """Training ends early. Save the steps so far if they are sound, and say what is kept."""
        trainer = self.trainer
        if not trainer.checkpoints:
            if trainer.losses and not isinstance(error, DivergedError | InputError):
                logger.warning(
                    "training stopped after %d steps, and none is saved. With --checkpoint they "
                    "would be.",
                    len(trainer.losses),
                )
            return
        # After a batch that the devices refused, saving takes the steps before it again.
        if self._can_save and (trainer.is_loaded or isinstance(error, InputError)):
            try:
                self._save()
            except Error as fault:
                logger.warning("%s", fault)
        if trainer.saved_steps and not isinstance(error, DivergedError):
            logger.warning(
                "training stopped. '%s' holds %d steps, and the same command continues from there.",
                trainer.checkpoints.folder,
                trainer.saved_steps,
            )
