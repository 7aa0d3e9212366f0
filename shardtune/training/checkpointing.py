"""Writes the state of training on shardtune's devices as a checkpoint, and reads it back.

A checkpoint holds what a step changes: the trained weights in full precision, running statistics,
dropout's counter, and the optimizer's state under `optimizer/`. The model has all else.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from opgraph.errors import DivergedError, Error, RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.dims import concrete, format_shape
from opgraph.ir.graph import Graph
from opgraph.ir.region import Region
from opgraph.ir.sources import Shape, Source
from opgraph.names import some_of
from opgraph.serialize import Json
from runtime.dispatch import OnDevice
from runtime.execution.tasks import Own, Task
from runtime.group import DeviceGroup
from shardtune.common.files import PathLike
from shardtune.storage.checkpoints import format
from shardtune.storage.checkpoints.location import Local, Location, locate
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.safetensors_file import encoded
from shardtune.storage.runs.reader import RunFolder
from shardtune.storage.uris import without_password

_MARKER = "marker"
"""An empty file, by which a device finds out whether it shares the folder with the driver."""
_SIZES_OF_DATA = ("batch", "sequence")

_Types = Mapping[str, tuple[np.dtype, Shape]]


class Saved(NamedTuple):
    """What a checkpoint holds."""

    sources: Mapping[str, Source]
    """By the names of the step's weights."""
    losses: list[float]
    """One for each step that had been taken."""
    first_batch: str
    """A hash."""


def _stored_names(step: Graph) -> dict[str, str]:
    """The name in a checkpoint of each weight that is saved."""
    masters = set(step.masters.values())
    return {
        name: f"optimizer/{name.removeprefix('optimizer/')}"
        if step.is_optimizer_state(name)
        else name
        for name in step.updates
        if name not in masters
    }


class Checkpoints:
    """The folder or URI in which one training keeps its latest checkpoint."""

    def __init__(self, where: PathLike, run: RunFolder) -> None:
        try:
            self.folder = locate(where)
        except OSError as error:
            name = without_password(str(where))
            raise RunError(f"cannot open the checkpoint '{name}': {error}.") from None
        assert run.training
        sizes = run.description["model"].get("sizes", {})
        self._optimizer = run.training.optimizer
        self._model = {
            "digest": run.identity["model"],
            "sizes": {name: size for name, size in sizes.items() if name not in _SIZES_OF_DATA},
        }

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Find out now that the folder can be written. On this machine, be its only writer."""
        with ExitStack() as stack:
            with format.writing(self.folder):
                self.folder.make_folder()
                if isinstance(self.folder, Local):
                    try:
                        stack.enter_context(FileLock(self.folder.path / ".lock", blocking=False))
                    except Timeout:
                        raise RunError(
                            f"another training is writing '{self.folder}'. Wait, or choose "
                            "another --checkpoint."
                        ) from None
            format.discard(self.folder, self._begin())
            yield

    def read(self, step: Graph) -> Saved | None:
        """None if there is no checkpoint yet. It checks that every file is whole."""
        if not format.has_manifest(self.folder):
            return None
        stored, names = StoredTensors.of_checkpoint(self.folder), _stored_names(step)
        data = stored.data.get("training")
        if not isinstance(data, dict):
            raise self._refusal("was saved by `parallelize`, whose optimizer is PyTorch's")
        if data.get("model") != self._model:
            raise self._refusal("is a checkpoint of another model")
        if data.get("optimizer") != self._optimizer:
            raise self._refusal(f"has the state of {data.get('optimizer')}, not {self._optimizer}")
        if others := sorted(stored.shapes.keys() ^ names.values()):
            raise self._refusal(f"trains other weights: only one side has {some_of(others)}")
        for name, key in names.items():
            if stored.shapes[key] != (shape := step.weights[name].value.shape):
                found, wanted = format_shape(stored.shapes[key]), format_shape(shape)
                raise self._refusal(f"is of another model: '{key}' is {found}, not {wanted}")
        losses = data.get("losses")
        if not isinstance(losses, list) or not all(type(loss) is float for loss in losses):
            raise self._refusal("is damaged")
        sources = {name: stored.source(key) for name, key in names.items()}
        return Saved(sources, losses, str(data.get("first_batch")))

    def write(self, group: DeviceGroup, step: Graph, losses: list[float], first_batch: str) -> None:
        """The group holds `step`. Whatever goes wrong, the previous checkpoint stays whole."""
        names = {key: step.masters.get(name, name) for name, key in _stored_names(step).items()}
        pieces = _dealt_out(group, names)
        data: Json = {"model": self._model, "optimizer": self._optimizer, "step": len(losses)}
        data |= {"first_batch": first_batch, "losses": losses}
        format.check_destination(self.folder)
        format.discard_unused(self.folder)
        try:
            parts = self._begin()
            types: dict[int, dict[str, tuple[np.dtype, Shape]]] = {}
            for key, each in pieces.items():
                dtype = step.weights[names[key]].value.dtype
                for rank, box in each:
                    types.setdefault(rank, {})[key] = dtype, concrete(box.shape, {})
            self._write_files(group, parts, names, types)
            format.commit(self.folder, format.Manifest(parts, pieces, {"training": data}))
        except BaseException:
            format.discard_unused(self.folder)
            raise

    def _begin(self) -> str:
        """Make a new folder for parts, and give its name."""
        parts = format.new_parts()
        with format.writing(self.folder):
            (self.folder / parts).make_folder()
            (self.folder / parts / _MARKER).write([])
        return parts

    def _write_files(
        self, group: DeviceGroup, parts: str, names: Mapping[str, str], types: Mapping[int, _Types]
    ) -> None:
        """The driver writes for a device that does not see the folder, a block at a time."""
        sees = group.dispatcher.who_sees(self.folder / parts / _MARKER)
        write = partial(_write_own, self.folder, parts)
        faults = group.dispatcher.perform(
            (rank, Task(partial(write, rank, own), {key: Own(names[key]) for key in own}))
            for rank, own in types.items()
            if sees[rank]
        )
        if fault := next(filter(None, faults), None):
            raise fault
        for rank, own in types.items():
            if not sees[rank]:
                shards = {key: OnDevice(group.dispatcher, rank, names[key]) for key in own}
                _write(self.folder, parts, rank, own, partial(_fetched, shards, own))

    def _refusal(self, cause: str) -> RunError:
        return RunError(f"'{self.folder}' {cause}. It is left as it is; give another --checkpoint.")


def _dealt_out(group: DeviceGroup, names: Mapping[str, str]) -> dict[str, list[format.Piece]]:
    """Each distinct shard once. Of the devices that hold it, the least busy one writes it."""
    load: Counter[int] = Counter()
    pieces: dict[str, list[format.Piece]] = {}
    for key, name in names.items():
        for box, ranks in group.replicas(name).items():
            rank = min(ranks, key=load.__getitem__)
            load[rank] += Region.of(box).size
            pieces.setdefault(key, []).append(format.Piece(rank, box))
    return pieces


def _fetched(shards: Mapping[str, Source], types: _Types, key: str) -> Iterator[np.ndarray]:
    shape = types[key][1]
    return (shards[key].read(shape, block) for block in Region.whole(shape).blocks())


def _write_own(
    folder: Location, parts: str, rank: int, types: _Types, shards: Arrays
) -> Error | None:
    """On a device. It returns its error, so that the driver waits for the other writers."""

    def blocks_of(key: str) -> Iterator[np.ndarray]:
        shard = shards[key]
        return (shard[block.index] for block in Region.whole(shard.shape).blocks())

    try:
        _write(folder, parts, rank, types, blocks_of)
    except Error as error:
        return error
    return None


def _write(
    folder: Location,
    parts: str,
    rank: int,
    types: _Types,
    blocks_of: Callable[[str], Iterable[np.ndarray]],
) -> None:
    def finite_blocks(key: str) -> Iterator[np.ndarray]:
        for block in blocks_of(key):
            if not np.isfinite(block).all():
                raise DivergedError(f"'{key}' is no longer finite, so it was not saved.")
            yield block

    format.write_file(folder, parts, rank, encoded(types, finite_blocks))
