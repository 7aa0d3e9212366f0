"""Running devices that hold one of a run's plans, with its weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from opgraph.errors import InputError, ShapeError
from opgraph.evaluate import Arrays
from opgraph.frontends.torch.arguments import Arguments
from opgraph.inputs import bind_sizes
from opgraph.ir.graph import Graph
from opgraph.ir.sources import Detached
from opgraph.training.step import LOSS
from passes.compile import compile_plan
from runtime.group import Backend, DeviceGroup, assemble
from shardtune.executing import devices
from shardtune.executing.divergence import RecentSteps
from shardtune.store.reader import RunFolder
from shardtune.workload.model_kinds import Model
from shardtune.workload.workload import accept

Batch = Mapping[str, ArrayLike]


def _left_to_model(graph: Graph) -> list[str]:
    """The model's weights whose values a run folder does not store."""
    return [
        name
        for name, weight in graph.weights.items()
        if isinstance(weight.source, Detached) and not graph.is_optimizer_state(name)
    ]


class Session:
    """A group of devices and the plan that is loaded on them. It serves one caller at a time.

    The devices start with the first step, so bad input is refused without them. `model` opens the
    run's model, which is needed only for weights that the run folder does not store.
    """

    def __init__(self, folder: RunFolder, model: Callable[[], Model], address: str | None) -> None:
        self._folder, self._model, self._address = folder, model, address
        self.group: DeviceGroup | None = None
        self.trial: int | None = None
        """The trial whose plan and weights the devices hold."""

    def close(self) -> None:
        """Free the devices. The next step starts others, from the model's own weights."""
        if self.group:
            self.group.close()
        self.group = self.trial = None

    def step(self, trial: int, inputs: Batch) -> dict[str, np.ndarray]:
        """Take one step with the plan of `trial`, which is loaded unless the devices hold it."""
        return self._run(trial, self._accept(self._folder.plan(trial).graph, inputs))

    def _run(self, trial: int, arrays: Arrays) -> dict[str, np.ndarray]:
        graph = self._folder.plan(trial).graph
        try:
            [(outputs, _)] = self._load(trial).run(arrays, bind_sizes(graph.inputs, arrays))
        except BaseException:
            self.close()  # some devices may be waiting for one that has given up
            raise
        return {name: assemble(shards) for name, shards in outputs.items()}

    def train(self, trial: int, batches: Iterable[Batch]) -> np.ndarray:
        """Take a step on each batch, from the model's own weights. Gives the loss before each."""
        self.trial = None  # loading the plan again resets the weights
        losses: list[np.ndarray] = []
        graph = self._folder.plan(trial).graph
        recent = RecentSteps(graph, lambda: self._read(graph.updates))
        for batch in batches:
            arrays = self._accept(graph, batch)
            recent.add(arrays)
            losses.append(self._run(trial, arrays)[LOSS])
            if not np.isfinite(losses[-1]):
                raise recent.error(self._attached(graph), losses)
        if not losses:
            raise InputError("there are no batches to train on.")
        return np.array(losses)

    def trained_weights(self) -> dict[str, np.ndarray]:
        """The whole value of each of the model's weights that training changes, running
        statistics included, as the steps so far have left it."""
        assert self.group and self.trial is not None, "take a step first"
        graph = self._folder.plan(self.trial).graph
        changed = (name for name in _left_to_model(graph) if name in graph.updates)
        holders = {name: graph.masters.get(name, name) for name in (*graph.probes, *changed)}
        return dict(zip(holders, self._read(holders.values()).values(), strict=True))

    def _read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        assert self.group
        return {name: assemble(self.group.state([name])[name]) for name in names}

    def _accept(self, graph: Graph, inputs: Batch) -> Arrays:
        if not isinstance(inputs, Mapping):
            raise InputError("inputs are a dict of arrays, by name.")
        if arguments := self._folder.description["model"].get("arguments"):
            inputs = Arguments.from_json(arguments).arrays_of(inputs)
        try:
            return accept(graph, inputs, self._folder.training)
        except ShapeError as error:
            advice = "A plan runs at other sizes only if it was searched with --dynamic."
            raise ShapeError(f"{error} {advice}") from error

    def _attached(self, graph: Graph) -> Graph:
        """The graph with the weights that the run folder leaves to the model."""
        detached = _left_to_model(graph)
        stored = self._model().sources() if detached else {}
        return graph.with_sources({name: stored[name] for name in detached})

    def _load(self, trial: int) -> DeviceGroup:
        if self.group and self.trial == trial:
            return self.group
        plan = self._folder.plan(trial)
        graph = self._attached(plan.graph)
        if not self.group:
            identity = self._folder.identity
            backend = Backend(identity["backend"], identity["accelerator"])
            devices.check_device_count(identity["devices"], self._address, backend)
            self.group = devices.start_group(
                identity["devices"], self._address, identity["transport"], backend=backend
            )
            weakref.finalize(self, self.group.close)
        self.group.load(compile_plan(plan).job, graph.weights)
        self.trial = trial
        return self.group


class Sessions:
    """Lends each call on a run a session of its own, and keeps one running between calls.

    Training reads its batches from the user's generator, which may use the same run: execute a
    plan, train another, or close the run. Such a call finds the training's session lent out and
    gets other devices, so neither its work nor its failure can touch the weights being trained.
    """

    def __init__(self, create: Callable[[], Session]) -> None:
        self._create = create
        self.idle: Session | None = None
        self._times_closed = 0

    @contextmanager
    def borrow(self) -> Iterator[Session]:
        session, self.idle = self.idle or self._create(), None
        times_closed = self._times_closed
        try:
            yield session
        finally:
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
