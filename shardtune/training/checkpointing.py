"""Writes the state of training on shardtune's devices as a checkpoint, and reads one back.

A checkpoint holds what a step changes: the trained weights in full precision, running statistics,
dropout's counter and the optimizer's state. The model has all else.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from opgraph.errors import DivergedError, Error, RunError
from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.box import whole_box
from opgraph.ir.dims import concrete, format_shape
from opgraph.ir.graph import Graph, Value, Weight
from opgraph.ir.region import Region
from opgraph.ir.sources import InMemory, Seeded, Shape, Source, blocks_of
from opgraph.names import some_of
from opgraph.serialize import Json
from runtime.dispatch import OnDevice
from runtime.execution.tasks import Own, Task
from runtime.group import DeviceGroup
from shardtune.storage.checkpoints import fingerprints
from shardtune.storage.checkpoints.contents import (
    OPTIMIZER,
    OPTIMIZERS,
    SLOTS,
    Contents,
    History,
    OptimizerState,
    check_base,
    check_names,
    state_name,
)
from shardtune.storage.checkpoints.format import Manifest, Piece
from shardtune.storage.checkpoints.plain_data import decode
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import Types, Writer, marker_of, write_pieces
from shardtune.storage.location import Location
from shardtune.storage.runs.reader import RunFolder

if TYPE_CHECKING:
    from opgraph.frontends.torch.tensors import OwnedTensor

_SIZES_OF_DATA = ("batch", "sequence")
_POWERS = ("optimizer/beta1_power", "optimizer/beta2_power")
_LAST_POWER = 200_000
"""By this step, both powers have long been too small to change a float32 sum with 1."""


@dataclass(frozen=True)
class Saved:
    """What a checkpoint gives to a step."""

    sources: Mapping[str, Source]
    """By the names of the step's weights."""
    carried: Mapping[str, Weight]
    """The model's tensors that an earlier training changed and this step does not. Every later
    checkpoint holds them too."""
    history: History
    contents: Contents
    """Of these, the user's own data goes into every later checkpoint."""


def _slots(step: Graph) -> dict[str, tuple[str, str]]:
    """For each tensor that the optimizer keeps for a weight, that weight and PyTorch's key."""
    return {
        f"{weight}/{slot}": (weight, key)
        for weight in step.gradients
        for slot, key in SLOTS.items()
        if step.is_optimizer_state(f"{weight}/{slot}")
    }


def _changed(step: Graph) -> list[str]:
    """The weights that a step changes, apart from the optimizer's."""
    return [name for name in step.updates if not step.is_optimizer_state(name)]


class Checkpoints:
    """Translates between the steps of one run's plans and checkpoints."""

    def __init__(self, run: RunFolder, state_dict: Mapping[str, OwnedTensor] | None) -> None:
        """`state_dict` is that of the run's model, if that is a PyTorch model."""
        assert run.training
        sizes = run.description["model"].get("sizes", {})
        self._optimizer = run.training.optimizer
        self._tensors = {owned.name: owned for owned in (state_dict or {}).values()}
        self._model = {
            "digest": run.identity["model"],
            "sizes": {name: size for name, size in sizes.items() if name not in _SIZES_OF_DATA},
        }
        self._known: dict[str, int] = {}
        self._unchecked: set[str] = set()

    def read(self, folder: Location, step: Graph, with_optimizer: bool = True) -> Saved:
        """It checks that the checkpoint is of this model, and that all that it reads is whole."""
        stored = StoredTensors.of_checkpoint(folder)
        contents, changed = stored.contents, _changed(step)
        if contents.model not in (None, self._model):
            raise _refusal(folder, "is a checkpoint of another model")
        shapes = {name: owned.shape for name, owned in self._tensors.items()}
        shapes |= {name: concrete(w.value.shape, step.sizes) for name, w in step.weights.items()}
        # The model's digest already vouches for what a checkpoint of our devices leaves out.
        needed = list(step.gradients) if contents.model else [*step.gradients, *self._tensors]
        check_names(folder, {*stored.shapes, *contents.base}, needed, shapes)
        check_base(folder, contents.base, self._fingerprints(contents.base, step))
        names = {n: n for n in stored.shapes if n in shapes and not n.startswith(OPTIMIZER)}
        history, sources = contents.history or History(), {}
        if with_optimizer:
            state, steps = self._optimizer_state(folder, contents.optimizer, step)
            names |= state
            sources = self._powers(step, steps)
            history = contents.history or History(earlier_steps=steps)
        for name, key in names.items():
            if stored.shapes.get(key) != shapes[name]:
                found, wanted = map(format_shape, (stored.shapes.get(key, ()), shapes[name]))
                raise _refusal(folder, f"is of another model: '{key}' is {found}, not {wanted}")
        read = {name: stored.source(key) for name, key in names.items()}
        carried = {
            name: Weight(Value(name, source.dtype, shapes[name]), source)
            for name, source in read.items()
            if name not in changed and not names[name].startswith(OPTIMIZER)
        }
        sources |= {name: source for name, source in read.items() if name in step.weights}
        return Saved(sources, carried, history, contents)

    def _optimizer_state(
        self, folder: Location, stored: OptimizerState | None, step: Graph
    ) -> tuple[dict[str, str], int]:
        """The stored name of each tensor of the step's optimizer, and its number of steps."""
        if stored is None:
            if self._optimizer == "sgd":
                return {}, 0
            raise _refusal(
                folder, f"was saved without an optimizer, and {self._optimizer} has state"
            )
        if (theirs := _optimizer_name(stored)) != self._optimizer:
            raise _refusal(folder, f"has the state of {theirs}, not {self._optimizer}")
        slots = _slots(step)
        ours = {weight for weight, _ in slots.values()}
        with_state = {name for name, keys in stored.tensors.items() if keys} & step.weights.keys()
        if not with_state:  # no step was taken, or the optimizer keeps nothing
            return {}, 0
        if others := sorted(ours ^ with_state):
            raise _refusal(folder, f"trains other weights: only one side has {some_of(others)}")
        counts = {int(stored.numbers.get(name, {}).get("step", [0])[0]) for name in ours}
        if len(counts) > 1:
            raise _refusal(folder, "has weights that took different numbers of steps")
        return {name: state_name(*slot) for name, slot in slots.items()}, counts.pop()

    def _powers(self, step: Graph, steps: int) -> dict[str, Source]:
        """Adam's betas to the power of `steps`, multiplied up in float32 as the devices do it."""
        sources: dict[str, Source] = {}
        for name, beta in zip(_POWERS, OPTIMIZERS["adam"][1]["betas"], strict=True):
            if name in step.weights and steps:
                power = np.cumprod(np.full(min(steps, _LAST_POWER), beta, np.float32))[-1]
                sources[name] = Seeded("", 0.0, float(power))
        return sources

    def _fingerprints(self, names: Collection[str], step: Graph) -> dict[str, int]:
        """Of the model's own values. `step` has those attached."""
        for name in set(names) - self._known.keys():
            if owned := self._tensors.get(name):
                self._known[name] = fingerprints.of_source(owned.source, owned.shape)
            else:
                weight = step.weights[name]
                shape = concrete(weight.value.shape, step.sizes)
                self._known[name] = fingerprints.of_source(weight.source, shape)
        return {name: self._known[name] for name in names}

    def write(
        self, writer: Writer, group: DeviceGroup, step: Graph, saved: Saved, settings: Json
    ) -> str:
        """Save the state of the group, which holds `step`. Gives the name of the new parts.

        `saved` has what goes with it, and `settings` are the optimizer's rate and decay.
        """
        slots, history = _slots(step), saved.history
        names = {name: name for name in _changed(step)}
        names |= {state_name(*slot): name for name, slot in slots.items()}
        keys: dict[str, list[str]] = {weight: [] for weight in step.gradients}
        for weight, key in slots.values():
            keys[weight].append(key)
        steps = history.earlier_steps + len(history.losses)
        left_out = [name for name in self._tensors if name not in {*names, *saved.carried}]
        contents = Contents(
            OptimizerState.of_devices(self._optimizer, keys, steps, settings),
            self._fingerprints(left_out, step),
            saved.contents.extra,
            saved.contents.extra_state,
            history,
            self._model,
        )
        save = _Save(writer, group, names, saved.carried, contents)
        try:
            return save.commit(self._unchecked)
        except DivergedError:
            # A weight may have begun with infinities, as a mask does. Finding out means reading
            # the model, so it is done only now.
            masks = {name for name in _changed(step) if not _is_finite(step.weights[name])}
            if masks <= self._unchecked:
                raise
            self._unchecked = masks
            return save.commit(masks)


@dataclass(frozen=True)
class _Save:
    writer: Writer
    group: DeviceGroup
    names: Mapping[str, str]
    """For each name in the checkpoint, the weight on the devices that has its values."""
    carried: Mapping[str, Weight]
    contents: Contents

    @cached_property
    def _pieces(self) -> dict[str, list[Piece]]:
        """Each distinct shard once. Of the devices that hold it, the least busy one writes it."""
        load: Counter[int] = Counter()
        pieces: dict[str, list[Piece]] = {}
        for key, name in self.names.items():
            for box, ranks in self.group.replicas(name).items():
                rank = min(ranks, key=load.__getitem__)
                load[rank] += Region.of(box).size
                pieces.setdefault(key, []).append(Piece(rank, box))
        return pieces

    def commit(self, unchecked: Collection[str]) -> str:
        types: dict[int, dict[str, tuple[np.dtype, Shape]]] = {}
        for key, each in self._pieces.items():
            dtype = self.group.program.graph.weights[self.names[key]].value.dtype
            for rank, box in each:
                types.setdefault(rank, {})[key] = dtype, concrete(box.shape, {})
        with self.writer.saving() as parts:
            pieces, checksums = dict(self._pieces), self._write_shards(parts, types, unchecked)
            if self.carried:  # the driver writes these, as if it were one more rank
                rank, weights = self.group.pool.size, self.carried.items()
                own = {name: (w.value.dtype, concrete(w.value.shape, {})) for name, w in weights}
                blocks = partial(_blocks, {name: w.source for name, w in weights}, own)
                checksums[rank] = write_pieces(self.writer.folder, parts, rank, own, blocks, own)
                pieces |= {name: [Piece(rank, whole_box(own[name][1]))] for name in own}
            self.writer.commit(Manifest(parts, pieces, checksums, self.contents))
        return parts

    def _write_shards(
        self, parts: str, types: Mapping[int, Types], unchecked: Collection[str]
    ) -> dict[int, dict[str, int]]:
        """The driver writes for a device that does not see the folder, a block at a time."""
        folder, dispatcher, names = self.writer.folder, self.group.dispatcher, self.names
        sees = dispatcher.who_sees(marker_of(folder, parts))
        write = partial(_write_own, folder, parts, unchecked)
        direct = {rank: own for rank, own in types.items() if sees[rank]}
        results = dispatcher.perform(
            (rank, Task(partial(write, rank, own), {key: Own(names[key]) for key in own}))
            for rank, own in direct.items()
        )
        for result in results:
            if isinstance(result, Error):
                raise result
        checksums = dict(zip(direct, results, strict=True))
        for rank in types.keys() - direct.keys():
            shards = {key: OnDevice(dispatcher, rank, names[key]) for key in types[rank]}
            blocks = partial(_blocks, shards, types[rank])
            checksums[rank] = write_pieces(folder, parts, rank, types[rank], blocks, unchecked)
        return checksums


def _blocks(sources: Mapping[str, Source], types: Types, key: str) -> Iterator[np.ndarray]:
    return blocks_of(sources[key], types[key][1])


def _write_own(
    folder: Location, parts: str, unchecked: Collection[str], rank: int, types: Types, own: Arrays
) -> dict[str, int] | Error:
    """On a device. It returns its error, so that the driver waits for the other writers."""
    blocks = partial(_blocks, {key: InMemory(x.view) for key, x in own.items()}, types)
    try:
        return write_pieces(folder, parts, rank, types, blocks, unchecked)
    except Error as error:
        return error


def _is_finite(weight: Weight) -> bool:
    blocks = blocks_of(weight.source, concrete(weight.value.shape, {}))
    return all(np.isfinite(block).all() for block in blocks)


def _optimizer_name(stored: OptimizerState) -> str:
    """Our name for the optimizer or, if the devices have none like it, a description."""
    groups, differing = decode(stored.groups), {}
    for name, (kind, fixed) in OPTIMIZERS.items():
        if kind == stored.kind:
            usual = fixed | {"maximize": False, "decoupled_weight_decay": kind == "AdamW"}
            differing = {
                key: group[key]
                for group in groups
                for key, value in usual.items()
                if not np.array_equal(group.get(key, value), value)
            }
            if not differing:
                return name
    return f"{stored.kind}({', '.join(f'{key}={value}' for key, value in differing.items())})"


def _refusal(folder: Location, cause: str) -> RunError:
    return RunError(f"'{folder}' {cause}. It is left as it is; give another --checkpoint.")
