"""The state of one training on the devices: stepping, evaluating, saving, and getting it back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from opgraph.errors import RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.graph import Weight
from opgraph.ir.job import Job
from opgraph.ir.sources import InMemory
from opgraph.serialize import Json
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import DeviceGroup, DeviceLost, assemble
from shardtune.common.interrupts import Interrupts
from shardtune.storage.checkpoints.contents import Contents, History
from shardtune.storage.checkpoints.format import has_manifest, read_manifest
from shardtune.storage.checkpoints.writer import Writer
from shardtune.storage.location import Location
from shardtune.training.checkpointing import Checkpoints, Saved
from shardtune.training.clipping import check_room
from shardtune.training.controls import GRADIENT_NORM, RATE
from shardtune.training.devices import Devices, outputs_of
from shardtune.training.forward_only import forward_only
from shardtune.training.recent_steps import RecentSteps
from shardtune.training.resuming import digest_of
from strategy.plan import Plan

Result = TypeVar("Result")

_RESTARTS = 5
"""In a row, with no progress in between. A step that runs out of memory does so every time."""

logger = logging.getLogger(__name__)


class Trainer:
    """When a device is lost, it starts the devices again, loads the last checkpoint or a later copy
    of the state, and takes the steps since then again."""

    def __init__(
        self,
        devices: Devices,
        plan: Plan,
        checkpoints: Checkpoints,
        origin: Location | None,
        settings: Json,
    ) -> None:
        """The plan's graph has the model's weights attached. Training begins at the checkpoint in
        `origin`, if that is given. `settings` are the optimizer's rate and decay."""
        self._devices, self._plan, self._checkpoints = devices, plan, checkpoints
        self.graph, self._settings = plan.graph, settings
        self.origin = origin
        """Where the last checkpoint is."""
        self.parts = read_manifest(origin).parts if origin else None
        """What tells that checkpoint from any other."""
        self._saved: Saved | None = self._read()
        self._beginning = self._saved
        self.history = self._saved.history
        self.losses = self.history.losses
        self.saved_steps = len(self.losses)
        self.is_loaded = False
        """Whether the devices hold the state that `losses` led to."""
        self.interrupts = Interrupts()
        self.recent = RecentSteps(self.graph, self.saved_steps, from_model=not origin)
        self._hashing = ThreadPoolExecutor(1)

    def is_at(self, folder: Location | None) -> bool:
        """Whether the folder holds the checkpoint that this trainer has last read or written."""
        if folder is None or folder != self.origin:
            return folder == self.origin
        return has_manifest(folder) and read_manifest(folder).parts == self.parts

    @property
    def has_lost_checkpoint(self) -> bool:
        """Whether the last checkpoint was moved or deleted, while the devices hold its state."""
        return self.is_loaded and self.origin is not None and not has_manifest(self.origin)

    def _read(self) -> Saved:
        if not self.origin:
            return Saved({}, {}, History(), Contents())
        if not self.is_at(self.origin):
            raise RunError(f"something else has changed '{self.origin}'.")
        return self._checkpoints.read(self.origin, self.graph)

    def _last_saved(self) -> Saved:
        self._saved = self._saved or self._read()
        return self._saved

    def _carried(self) -> Mapping[str, Weight]:
        """Each save removes the files from which they were last read."""
        return self._last_saved().carried if self._beginning.carried else {}

    @cached_property
    def job(self) -> Job:
        return compile_plan(self._plan).job

    @cached_property
    def _evaluation(self) -> Job:
        return compile_plan(forward_only(self._plan, is_training=False)).job

    def step(self, batch: Arrays) -> Arrays:
        digest = self._hashing.submit(digest_of, batch)  # while the batch goes to the devices
        self.recent.add(len(self.losses), batch, self.state)
        with self.interrupts.deferred():
            outputs = self._surviving(lambda group: self._run(group, self.job, batch))
            self.losses.append(float(outputs[LOSS]))
            self.history.batches.append(digest.result())
        return outputs

    def forget_step(self) -> None:
        """Undo the last step. Whatever needs the devices next takes the steps before it again."""
        del self.losses[-1], self.history.batches[-1]
        self.is_loaded = False

    def evaluate(self, batch: Arrays) -> float:
        fed = {RATE: np.zeros((), "float32"), **batch}
        outputs = self._surviving(lambda group: self._run(group, self._evaluation, fed))
        return float(outputs[LOSS])

    def save(self, writer: Writer, rate: float | None = None) -> None:
        """Write a checkpoint, unless there is one of this step. `rate` is the last step's."""
        if rate is not None:
            self._settings = self._settings | {"lr": rate}

        def write(group: DeviceGroup) -> str:
            saved = replace(self._beginning, carried=self._carried())
            state = self._with_step(group), self.graph, saved, self._settings
            return self._checkpoints.write(writer, *state)

        if self.saved_steps < len(self.losses) or self.has_lost_checkpoint:
            with self.interrupts.deferred():
                self.parts = self._surviving(write, changes=False)
                self.origin, self._saved = writer.folder, None
                self.saved_steps = len(self.losses)
                self.recent.note_checkpoint(self.saved_steps)

    def export(self, save: Callable[[Mapping[str, Weight]], None], names: Iterable[str]) -> None:
        """Call `save` with these weights, which it can read from the devices a block at a time,
        and with those that only an earlier training changed."""
        graph = self.graph
        holders = {name: graph.masters.get(name, name) for name in names}

        def weights(group: DeviceGroup) -> dict[str, Weight]:
            return dict(self._carried()) | {
                name: Weight(graph.weights[holder].value, group.source(name))
                for name, holder in holders.items()
            }

        self._surviving(lambda group: save(weights(self._with_step(group))), changes=False)

    def state(self) -> Arrays:
        """All that a step changes, whole. This is for small models."""

        def read(group: DeviceGroup) -> Arrays:
            shards = self._with_step(group).state(list(self.job.program.graph.updates))
            return {name: assemble(each) for name, each in shards.items()}

        return self._surviving(read, changes=False)

    def _with_step(self, group: DeviceGroup) -> DeviceGroup:
        group.switch(self.job)
        return group

    def _run(self, group: DeviceGroup, job: Job, batch: Arrays) -> Arrays:
        group.switch(job)
        return outputs_of(group, self.graph, batch)

    def _surviving(self, action: Callable[[DeviceGroup], Result], changes: bool = True) -> Result:
        """An action that `changes` nothing leaves the devices usable even if it fails."""
        with self.interrupts.deferred():
            return self._retrying(action, changes)

    def _retrying(self, action: Callable[[DeviceGroup], Result], changes: bool) -> Result:
        restarts = 0
        while True:
            try:
                if not self.is_loaded:
                    self._load()
                return action(self._devices.started())
            except DeviceLost as fault:
                self._give_up_devices()
                restarts += 1
                if restarts > _RESTARTS:
                    raise
                start = max(self.saved_steps, self.recent.start)
                logger.warning("%s; starting the devices again from step %d.", fault, start)
            except BaseException:
                if changes or not self.is_loaded:
                    self._give_up_devices()
                raise

    def _give_up_devices(self) -> None:
        """Some may be waiting for one that has failed."""
        self.is_loaded = False
        if self._devices.group:
            self._devices.group.mark_broken()

    def _load(self) -> None:
        sources, group = self._last_saved().sources, self._devices.started()
        if GRADIENT_NORM in self.graph.outputs:
            check_room(self.job, group.pool)
        start, copied = self.saved_steps, {}
        if self.recent.state is not None and self.recent.start > start:
            start = self.recent.start
            copied = {name: InMemory(array.view) for name, array in self.recent.state.items()}
        group.load(self.job, self.graph.with_sources({**sources, **copied}).weights)
        for number in range(start, len(self.losses)):
            self._run(group, self.job, self.recent.batch(number))
        self.is_loaded = True
