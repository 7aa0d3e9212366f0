"""The state of one training on the devices: stepping, evaluating, saving, and getting it back."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np

from opgraph.errors import RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.graph import Weight
from opgraph.ir.job import Job
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import DeviceGroup, DeviceLost, assemble
from runtime.system.spool import Spool
from shardtune.common.interrupts import Interrupts
from shardtune.common.quantities import format_bytes
from shardtune.training.checkpointing import Checkpoints
from shardtune.training.controls import GRADIENT_NORM, RATE
from shardtune.training.devices import Devices, outputs_of
from shardtune.training.forward_only import forward_only
from strategy.cost.memory import footprints
from strategy.plan import Plan

Result = TypeVar("Result")

_RESTARTS = 5
"""In a row, with no progress in between. A step that runs out of memory does so every time."""

logger = logging.getLogger(__name__)


def digest_of(batch: Arrays) -> str:
    hashes = hashlib.sha256()
    for name in sorted(batch.keys() - {RATE}):
        hashes.update(batch[name].tobytes())
    return hashes.hexdigest()[:16]


def _warn_if_too_large(job: Job, group: DeviceGroup) -> None:
    """The search did not count the gradients that clipping keeps."""
    peak = max(each.peak for each in footprints(job, group.pool.link_bytes))
    if peak > group.pool.room:
        logger.warning(
            "with --clip-norm this plan needs %s per device, and they have room for %s. If they "
            "run out of memory, search again with a lower --memory-limit.",
            format_bytes(peak),
            format_bytes(group.pool.room),
        )


class Trainer:
    """With checkpoints it keeps the batches since the last one. When a device is lost, it starts
    the devices again, loads that checkpoint and takes those steps again."""

    def __init__(self, devices: Devices, plan: Plan, checkpoints: Checkpoints | None) -> None:
        """The plan's graph has the model's weights attached."""
        self._devices, self._plan = devices, plan
        self.graph, self.checkpoints = plan.graph, checkpoints
        saved = checkpoints.read(self.graph) if checkpoints else None
        self.losses = saved.losses if saved else []
        self.first_batch = saved.first_batch if saved else ""
        self.saved_steps = len(self.losses)
        self.is_loaded = False
        """Whether the devices hold the state that `losses` led to."""
        self.interrupts = Interrupts()
        self._unsaved, self._names = Spool(), [value.name for value in self.graph.inputs]

    @cached_property
    def job(self) -> Job:
        return compile_plan(self._plan).job

    @cached_property
    def _evaluation(self) -> Job:
        return compile_plan(forward_only(self._plan, is_training=False)).job

    def step(self, batch: Arrays) -> Arrays:
        if self.checkpoints:
            for name in self._names:
                self._unsaved[len(self.losses), name] = batch[name]
        self.first_batch = self.first_batch or digest_of(batch)
        with self.interrupts.deferred():
            outputs = self._surviving(lambda group: self._run(group, self.job, batch))
            self.losses.append(float(outputs[LOSS]))
        return outputs

    def evaluate(self, batch: Arrays) -> float:
        fed = {RATE: np.zeros((), "float32"), **batch}
        outputs = self._surviving(lambda group: self._run(group, self._evaluation, fed))
        return float(outputs[LOSS])

    def save(self) -> None:
        """Write a checkpoint, unless there is one of this step."""

        def write(group: DeviceGroup) -> None:
            assert self.checkpoints
            self.checkpoints.write(
                self._with_step(group), self.graph, self.losses, self.first_batch
            )

        if self.checkpoints and self.saved_steps < len(self.losses):
            with self.interrupts.deferred():
                self._surviving(write, changes=False)
                self.saved_steps, self._unsaved = len(self.losses), Spool()

    def export(self, save: Callable[[Mapping[str, Weight]], None], names: Iterable[str]) -> None:
        """Call `save` with these weights, which it can read from the devices a block at a time."""
        graph = self.graph
        holders = {name: graph.masters.get(name, name) for name in names}

        def weights(group: DeviceGroup) -> dict[str, Weight]:
            return {
                name: Weight(graph.weights[holder].value, group.source(holder))
                for name, holder in holders.items()
            }

        self._surviving(lambda group: save(weights(self._with_step(group))), changes=False)

    def state(self) -> Arrays:
        """All that a step changes, whole. This is for small models."""

        def read(group: DeviceGroup) -> Arrays:
            shards = self._with_step(group).state(list(self.graph.updates))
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
                if not self.checkpoints or (restarts := restarts + 1) > _RESTARTS:
                    raise
                logger.warning(
                    "%s; starting the devices again from step %d.", fault, self.saved_steps
                )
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
        if self.losses and not self.checkpoints:
            raise RunError("the devices failed, and with them went the weights that were trained.")
        saved = self.checkpoints.read(self.graph) if self.checkpoints else None
        taken = len(saved.losses) if saved else 0
        if not self.saved_steps <= taken <= len(self.losses):
            assert self.checkpoints
            raise RunError(f"something else has changed '{self.checkpoints.folder}'.")
        group = self._devices.started()
        if GRADIENT_NORM in self.graph.outputs:
            _warn_if_too_large(self.job, group)
        group.load(self.job, self.graph.with_sources(saved.sources if saved else {}).weights)
        for number in range(taken, len(self.losses)):
            self._run(group, self.job, {name: self._unsaved[number, name] for name in self._names})
        self.is_loaded = True
