"""Compares a step that the devices have recorded with the reference, where the shards are.

Each task compares one block and sends back a few numbers. Devices that hold the same shard compare
hashes first. If those are equal, they share the work; otherwise every copy is compared.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from opgraph.build.rewrite import map_values
from opgraph.evaluation.compare import Band, bands_of, is_exact
from opgraph.evaluation.evaluate import Arrays, evaluate
from opgraph.ir.graph import Graph
from opgraph.ir.region import Region
from runtime.dispatch import OnDevice
from runtime.execution.tasks import WEIGHTS, Operand, Own, Read, Task
from runtime.group import DeviceGroup
from shardtune.common.files import bytes_in
from shardtune.trials.reference import Reference

_BLOCK_ELEMENTS = 1 << 19
"""An optimizer's update holds about a dozen arrays of this size."""


class Shard(NamedTuple):
    """A region of a tensor, and the ranks that hold it with the very same values."""

    region: Region
    ranks: tuple[int, ...]

    def dealt_out(self) -> Iterator[tuple[int, Region]]:
        """Its blocks, each with one of the ranks."""
        return zip(cycle(self.ranks), self.region.blocks(_BLOCK_ELEMENTS))


class Change(NamedTuple):
    """What a step did to a weight."""

    errors: list[Band]
    """Relative to the change that it should have made."""
    before: list[Band]
    """These give the magnitude of the old values."""


class Comparison:
    """Use it while the group is `recording`."""

    def __init__(self, group: DeviceGroup, reference: Reference) -> None:
        self._group, self._reference = group, reference
        self._shards = {
            kind: self._distinct_shards(kind, getattr(reference.step, kind))
            for kind in ("outputs", "gradients")
        }

    def errors(self, kind: str) -> dict[str, list[Band]]:
        """Of the `outputs` or of the `gradients`. Every rank's copy counts."""
        found: dict[str, list[Band]] = {name: [] for name in self._shards[kind]}
        for name, bands in self._against_reference(_errors, kind, self._shards[kind]):
            found[name] += bands
        return found

    def gradient_lengths(self) -> dict[str, tuple[float, float]]:
        """For each gradient, the length of its error and its length in the reference."""
        shards = {name: _each_region_once(x) for name, x in self._shards["gradients"].items()}
        lengths = dict.fromkeys(shards, (0.0, 0.0))
        for name, (error, length) in self._against_reference(_lengths, "gradients", shards):
            lengths[name] = hypot(lengths[name][0], error), hypot(lengths[name][1], length)
        return lengths

    def changes(self) -> dict[str, Change]:
        """Of all the weights that the step updates.

        New weights and optimizer state must follow from the devices' own gradients. Comparing
        with the reference's would not do: Adam turns a tiny gradient's noise into a full step.
        """
        reference = self._reference
        held = self._distinct_shards(WEIGHTS, reference.step.updates)
        tasks = [task for name in reference.graph.updates for task in self._state(name, held[name])]
        tasks += [task for name in reference.step.gradients for task in self._update(name, held)]
        found = {name: Change([], []) for name in held}
        for changes in self._group.dispatcher.perform(tasks):
            for name, change in changes.items():
                found[name].errors.extend(change.errors)
                found[name].before.extend(change.before)
        return found

    def _distinct_shards(self, kind: str, names: Iterable[str]) -> dict[str, list[Shard]]:
        replicas = {name: self._group.replicas(name, kind) for name in names}
        copies = [
            (rank, name)
            for name, shards in replicas.items()
            for ranks in shards.values()
            for rank in (ranks if len(ranks) > 1 else ())
        ]
        tasks = ((rank, Task(_hash, {"x": Own(name, None, kind)})) for rank, name in copies)
        hashes = dict(zip(copies, self._group.dispatcher.perform(tasks), strict=True))
        found: dict[str, list[Shard]] = {name: [] for name in replicas}
        for name, shards in replicas.items():
            for box, ranks in shards.items():
                alike: dict[bytes | None, list[int]] = {}
                for rank in ranks:
                    alike.setdefault(hashes.get((rank, name)), []).append(rank)
                found[name] += [Shard(Region.of(box), tuple(each)) for each in alike.values()]
        return found

    def _against_reference(
        self, function: Any, kind: str, shards: Mapping[str, list[Shard]]
    ) -> Iterator[tuple[str, Any]]:
        """The function's result for each block, with the name of the block's tensor."""
        names, tasks = [], []
        for name, each in shards.items():
            for shard in each:
                for rank, block in shard.dealt_out():
                    got = Own(name, block.within(shard.region), kind)
                    want = self._reference.result(kind, name, block)
                    names.append(name)
                    tasks.append((rank, Task(function, {"got": got, "want": want})))
        return zip(names, self._group.dispatcher.perform(tasks), strict=True)

    def _state(self, name: str, shards: list[Shard]) -> Iterator[tuple[int, Task]]:
        for shard in shards:
            for rank, block in shard.dealt_out():
                operands: dict[str, Operand] = {
                    "got": Own(name, block.within(shard.region)),
                    "want": self._reference.result("updates", name, block),
                    "old": self._reference.before(name, block),
                }
                yield rank, Task(partial(_state_change, name), operands)

    def _update(self, weight: str, held: Mapping[str, list[Shard]]) -> Iterator[tuple[int, Task]]:
        """A block is compared on a device that has its gradient too, if there is one."""
        update = self._reference.update_of(weight)
        gradients = _each_region_once(self._shards["gradients"][weight])
        parts: dict[tuple[Shard, Shard], dict[str, Region]] = {}
        for name in update.outputs:
            for shard, gradient in product(held[name], gradients):
                ranks = tuple(rank for rank in shard.ranks if rank in gradient.ranks)
                part = Shard(shard.region.overlap(gradient.region), ranks or shard.ranks)
                parts.setdefault((part, gradient), {})[name] = shard.region
        for (part, gradient), regions in parts.items():
            for rank, block in part.dealt_out():
                operands = {"gradient": self._gradient(weight, gradient, rank, block)}
                operands |= {f"old {n}": self._reference.before(n, block) for n in update.outputs}
                operands |= {f"got {n}": Own(n, block.within(x)) for n, x in regions.items()}
                yield rank, Task(partial(_update_changes, update, list(regions)), operands)

    def _gradient(self, weight: str, shard: Shard, rank: int, block: Region) -> Operand:
        region = block.within(shard.region)
        if rank in shard.ranks:
            return Own(weight, region, "gradients")
        source = OnDevice(self._group.dispatcher, shard.ranks[0], weight, "gradients")
        dtype = self._reference.step.gradients[weight].dtype
        return Read(source, shard.region.shape, region, dtype)


def _each_region_once(shards: list[Shard]) -> list[Shard]:
    return list({shard.region: shard for shard in shards}.values())


# The functions below run on the devices.


def _hash(operands: Arrays) -> bytes:
    return hashlib.sha256(bytes_in(operands["x"])).digest()


def _errors(operands: Arrays) -> list[Band]:
    return bands_of(operands["got"], operands["want"])


def _lengths(operands: Arrays) -> tuple[float, float]:
    got, want = (operands[name].ravel().astype(float) for name in ("got", "want"))
    return float(np.linalg.norm(got - want)), float(np.linalg.norm(want))


def _change(got: np.ndarray, want: np.ndarray, old: np.ndarray) -> Change:
    change = None if is_exact(want.dtype) else np.asarray(want - old)
    return Change(bands_of(got, want, change), bands_of(old, old))


def _state_change(name: str, operands: Arrays) -> dict[str, Change]:
    return {name: _change(operands["got"], operands["want"], operands["old"])}


def _update_changes(update: Graph, names: list[str], operands: Arrays) -> dict[str, Change]:
    """Apply `update` to one block, and compare those of its results that `names` lists."""
    gradient, whole = operands["gradient"], update.inputs[0]
    olds = {name: operands[f"old {name}"] for name in update.outputs}
    on_block = map_values(
        update, lambda v: replace(v, shape=gradient.shape) if v.shape == whole.shape else v
    )
    wanted = evaluate(on_block, {whole.name: gradient, **olds}).outputs
    return {name: _change(operands[f"got {name}"], wanted[name], olds[name]) for name in names}
