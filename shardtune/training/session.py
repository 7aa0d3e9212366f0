"""Running devices that hold one of a run's plans, with its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from opgraph.build.builder import STEP_COUNTER
from opgraph.errors import InputError, ShapeError
from opgraph.evaluation.evaluate import Arrays
from opgraph.frontends.torch.arguments import Arguments
from opgraph.ir.graph import Weight
from opgraph.ir.job import Job
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import DeviceGroup
from shardtune.models.model_kinds import Model
from shardtune.models.seeds import chosen_seed, next_seed, with_seed
from shardtune.models.workload import accept
from shardtune.storage.checkpoints.writer import Writer
from shardtune.storage.location import Location
from shardtune.storage.runs.reader import RunFolder
from shardtune.training.checkpointing import Checkpoints
from shardtune.training.controls import with_controls
from shardtune.training.devices import Devices, outputs_of
from shardtune.training.forward_only import forward_only
from shardtune.training.recent_steps import RecentSteps
from shardtune.training.reimporting import left_to_model
from shardtune.training.trainer import Trainer
from shardtune.training.training import LoopOptions, Progress, TrainingLoop
from strategy.plan import Plan

Batch = Mapping[str, ArrayLike]


def _job_of(folder: RunFolder, trial: int, is_training: bool) -> Job:
    """A job that gives a plan's outputs. Of a training plan it has only the forward pass."""
    plan = folder.plan(trial)
    return compile_plan(
        forward_only(plan, is_training=is_training) if folder.training else plan
    ).job


class Session:
    """A group of devices and the plan that is loaded on them. It serves one caller at a time.

    `model` opens the run's model, which is needed only for weights that the run folder does not
    store.
    """

    def __init__(self, folder: RunFolder, model: Callable[[], Model], address: str | None) -> None:
        self._folder, self._model = folder, model
        self._devices = Devices(folder.identity, address)
        self._trained_trial = 0
        self._trained_step: tuple[object, ...] = ()
        self._job_of = lru_cache(2)(partial(_job_of, folder))
        self.trial: int | None = None
        """The trial whose plan ran last."""
        self.trainer: Trainer | None = None
        """The training that is under way or that ran last, whose weights the devices keep."""

    @property
    def group(self) -> DeviceGroup | None:
        return self._devices.group

    def close(self) -> None:
        """Free the devices. The next step starts others."""
        self._devices.close()
        self.trial = self.trainer = None

    def step(self, trial: int, inputs: Batch) -> dict[str, np.ndarray]:
        """Take one step with an inference plan, which is loaded unless the devices hold it."""
        arrays, job = self._accept(trial, inputs), self._job_of(trial, False)
        draws = STEP_COUNTER in job.program.graph.weights and self._searched_seed is not None
        seed = next_seed() if draws else None  # as in PyTorch, each call draws anew
        is_loaded = self.group and self.group.job is job and seed is None
        weights = {} if is_loaded else self._attached(trial, seed).graph.weights
        with self._working(trial) as group:
            if not is_loaded:
                group.load(job, weights)
            return outputs_of(group, self._folder.plan(trial).graph, arrays)

    def first_loss(self, trial: int, inputs: Batch) -> np.ndarray:
        """The loss that the first step of training would give."""
        arrays, graph = self._accept(trial, inputs), self._attached(trial).graph
        loss = self._loss(trial, graph.weights, arrays, is_training=True)
        if not np.isfinite(loss):
            recent = RecentSteps(graph)
            recent.add(0, arrays)
            raise recent.error([float(loss)])
        return loss

    def evaluate_stored(self, trial: int, inputs: Batch, checkpoint: Location | None) -> float:
        """The loss in eval mode, with a checkpoint's weights or else with the model's own."""
        arrays, graph = self._accept(trial, inputs), self._attached(trial).graph
        if checkpoint:
            saved = self._checkpoints.read(checkpoint, graph, with_optimizer=False)
            graph = graph.with_sources(saved.sources)
        return float(self._loss(trial, graph.weights, arrays, is_training=False))

    def evaluate(self, inputs: Batch) -> float:
        """The loss in eval mode, with the weights as training has left them."""
        assert self.trainer
        return self.trainer.evaluate(self._accept(self._trained_trial, inputs))

    def train(
        self,
        trial: int,
        batches: Iterable[Batch],
        options: LoopOptions,
        writer: Writer,
        progress: Progress,
        show: Callable[[int, float], None],
        save: Callable[[Mapping[str, Weight]], None] | None,
    ) -> np.ndarray:
        """Take a step on each batch. Training goes on from the checkpoint in the writer's folder,
        or else from where the last call ended, or else from the model's own weights.

        `save` is called with each of the model's weights that training has changed.
        """
        assert self._folder.training
        trainer = self._trainer_for(trial, options, writer, progress)
        self.trial = self._trained_trial = trial

        def export() -> None:
            if save:
                graph = self._folder.plan(trial).graph
                changed = (name for name in left_to_model(graph) if name in graph.updates)
                trainer.export(save, (*graph.gradients, *changed))

        try:
            loop = TrainingLoop(trainer, writer, options, self._folder.training.lr, show)
            return loop.run(map(partial(self._accept, trial), batches), progress, export)
        except BaseException:
            if not trainer.is_loaded:
                self.close()
            raise

    def _trainer_for(
        self, trial: int, options: LoopOptions, writer: Writer, progress: Progress
    ) -> Trainer:
        """The last call's trainer serves again if it has the same step and the same state."""
        training, last = self._folder.training, self.trainer
        assert training
        origin = progress.origin(writer.folder)
        if last and origin == last.origin and last.has_lost_checkpoint:
            last.save(writer)
            origin = progress.checkpoint = last.origin
        step = trial, options.changes_the_update, options.weight_decay, options.clip_norm
        if last and last.is_loaded and last.is_at(origin):
            if step == self._trained_step:
                return last
            last.save(writer)  # it has steps to save only if its last save failed
            origin = last.origin
        plan, decay = self._attached(trial), options.weight_decay
        if options.changes_the_update:
            plan = with_controls(plan, training, decay, options.clip_norm)
        usual = training.usual_weight_decay
        settings = {"lr": training.lr, "weight_decay": usual if decay is None else decay}
        self.trainer = Trainer(self._devices, plan, self._checkpoints, origin, settings)
        self._trained_step = step
        return self.trainer

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        is_pytorch = "arguments" in self._folder.description["model"]
        return Checkpoints(self._folder, self._model().state_dict if is_pytorch else None)

    def _loss(
        self, trial: int, weights: Mapping[str, Weight], arrays: Arrays, is_training: bool
    ) -> np.ndarray:
        """With other weights than those that were trained, which stay on the devices."""
        job = self._job_of(trial, is_training)
        with self._working(trial) as group, ExitStack() as stack:
            if self.trainer and self.trainer.is_loaded:
                stack.enter_context(group.setting_aside())
            group.load(job, weights)
            return outputs_of(group, self._folder.plan(trial).graph, arrays)[LOSS]

    @contextmanager
    def _working(self, trial: int) -> Iterator[DeviceGroup]:
        try:
            yield self._devices.started()
        except BaseException:
            self.close()  # some devices may be waiting for one that has given up
            raise
        self.trial = trial

    def _accept(self, trial: int, inputs: Batch) -> Arrays:
        if arguments := self._folder.description["model"].get("arguments"):
            inputs = Arguments.from_json(arguments).arrays_of(inputs)
        if not isinstance(inputs, Mapping):
            raise InputError("inputs are a dict of arrays, by name.")
        try:
            return accept(self._folder.plan(trial).graph, inputs, self._folder.training)
        except ShapeError as error:
            advice = "A plan runs at other values only of its dynamic sizes; see --dynamic."
            raise ShapeError(f"{error} {advice}") from error

    def _attached(self, trial: int, seed: int | None = None) -> Plan:
        """The plan with the weights that the run folder leaves to the model, and with its seed."""
        plan = self._folder.plan(trial)
        detached = left_to_model(plan.graph)
        stored = self._model().sources() if detached else {}
        graph = plan.graph.with_sources({n: stored[n] for n in detached})
        if self._searched_seed is not None:
            seeds = (seed, chosen_seed(), self._searched_seed)
            graph = with_seed(graph, next(each for each in seeds if each is not None))
        return replace(plan, graph=graph)

    @property
    def _searched_seed(self) -> int | None:
        """None for a model that is not PyTorch's, and for the runs of releases that had no seed."""
        return self._folder.description.get("seed")


class Sessions:
    """Lends each call on a run a session of its own, and keeps one running between calls.

    Training reads its batches from the user's generator, which may use the same run: execute a
    plan, train another, or close the run. Such a call finds the training's session lent out and
    gets other devices, so neither its work nor its failure can touch the weights being trained.
    """

    def __init__(self, create: Callable[[], Session]) -> None:
        self._create = create
        self.idle: Session | None = None
        self._lent: list[Session] = []
        self._times_closed = 0

    @property
    def training(self) -> Session | None:
        """The session whose training is under way or, if none is, that has trained last."""
        return next((x for x in (*reversed(self._lent), self.idle) if x and x.trainer), None)

    @contextmanager
    def borrow(self) -> Iterator[Session]:
        session, self.idle = self.idle or self._create(), None
        times_closed = self._times_closed
        self._lent.append(session)
        try:
            yield session
        finally:
            self._lent.remove(session)
            if self._times_closed == times_closed:
                self._keep(session)
            else:
                session.close()

    def close(self) -> None:
        """Free the idle devices now, and those that are lent out when they come back."""
        self._times_closed += 1
        self._keep(None)

    def _keep(self, session: Session | None) -> None:
        replaced, self.idle = self.idle, session
        if replaced:
            replaced.close()
