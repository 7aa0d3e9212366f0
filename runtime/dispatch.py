"""Sends tasks to devices, with whatever operands those cannot read for themselves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.region import Region
from opgraph.ir.sources import File, InMemory, Shape, Source, resolved
from runtime.execution.protocol import DeviceProtocol
from runtime.execution.tasks import WEIGHTS, Operand, Own, Read, Task

_BATCH_BYTES = 32 << 20
"""Operands travel in batches of about this size, so that the driver and the object store hold
little at a time."""


def _stamp(file: File, _: Arrays) -> Hashable:
    return file.stamp()


class Dispatcher:
    def __init__(self, call: Callable[..., list[Any]], size: int) -> None:
        """`call` is a pool's, and `size` its number of devices."""
        self._call, self._size = call, size
        self._seen: dict[tuple[File, Hashable], list[bool]] = {}

    def who_sees(self, file: File) -> list[bool]:
        """For each rank, whether it sees the file that the driver sees."""
        if (key := (file, file.stamp())) not in self._seen:
            stamps = self.perform(
                (rank, Task(partial(_stamp, file), {})) for rank in range(self._size)
            )
            self._seen[key] = [stamp is not None and stamp == key[1] for stamp in stamps]
        return self._seen[key]

    def perform(self, tasks: Iterable[tuple[int, Task]]) -> list[Any]:
        """The result of each task, which comes with its rank. Ranks work side by side."""
        results = []
        for batch in self._batches(tasks):
            done = list(map(iter, self._call(DeviceProtocol.perform, self._by_rank(batch))))
            results += [next(done[rank]) for rank, _ in batch]
        return results

    def store(self, shards: Iterable[tuple[int, str, Read]]) -> None:
        """Give ranks their shards of weights."""
        for batch in self._batches((rank, Task(len, {name: x})) for rank, name, x in shards):
            merged = [
                ({name: x for task in tasks for name, x in task.operands.items()},)
                for (tasks,) in self._by_rank(batch)
            ]
            self._call(DeviceProtocol.store, merged)

    def _by_rank(self, batch: Sequence[tuple[int, Task]]) -> list[tuple[list[Task]]]:
        ranks: list[tuple[list[Task]]] = [([],) for _ in range(self._size)]
        for rank, task in batch:
            ranks[rank][0].append(task)
        return ranks

    def _batches(self, tasks: Iterable[tuple[int, Task]]) -> Iterator[list[tuple[int, Task]]]:
        who_sees: Callable[..., list[bool]] = lru_cache(None)(self.who_sees)
        loaded = lru_cache(1)(InMemory.load)  # which may convert the whole tensor each time

        def delivered(rank: int, operand: Operand) -> Operand:
            if not isinstance(operand, Read):
                return operand
            source = resolved(operand.source)
            if source.files is not None and all(who_sees(file)[rank] for file in source.files):
                return operand._replace(source=source)
            if isinstance(source, InMemory):
                source = InMemory(partial(np.asarray, loaded(source, operand.shape)))
            return operand._replace(source=source).array()

        batch, size = [], 0
        for rank, task in tasks:
            operands = {name: delivered(rank, each) for name, each in task.operands.items()}
            batch.append((rank, Task(task.function, operands)))
            size += sum(each.nbytes for each in operands.values() if isinstance(each, np.ndarray))
            if size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


@dataclass(frozen=True)
class OnDevice(Source):
    """The shard that one device holds. The driver fetches only the region that it reads."""

    dispatcher: Dispatcher
    rank: int
    name: str
    kind: str = WEIGHTS

    def read(self, shape: Shape, region: Region) -> np.ndarray:
        task = Task(itemgetter("part"), {"part": Own(self.name, region, self.kind)})
        return self.dispatcher.perform([(self.rank, task)])[0]
