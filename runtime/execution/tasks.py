"""Work on a device's tensors that is no part of a step, such as comparing or saving them.

The driver sends a function, and says where each of its operands is. Tensors then stay on the
devices, and only the function's small result comes back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opgraph.evaluation.evaluate import Arrays
from opgraph.ir.region import Region
from opgraph.ir.sources import Allocate, Source, read_into

WEIGHTS = "weights"


class Read(NamedTuple):
    """A region of a source, in the type `dtype`."""

    source: Source
    shape: tuple[int, ...]
    region: Region
    dtype: np.dtype

    def array(self, allocate: Allocate = np.empty) -> np.ndarray:
        out = allocate(self.region.shape, self.dtype)
        return read_into(out, self.source, self.shape, self.region)


class Own(NamedTuple):
    """A shard that the device holds or, with `region`, that part of the shard."""

    name: str
    region: Region | None = None
    kind: str = WEIGHTS
    """Or `outputs` or `gradients`, of the step that was recorded."""


Operand = np.ndarray | Read | Own


class Task(NamedTuple):
    function: Callable[[Arrays], Any]
    """It must not keep or change its operands."""
    operands: Mapping[str, Operand]

    def perform(self, shard: Callable[[Own], np.ndarray]) -> Any:
        return self.function(_Operands(self.operands, shard))


class _Operands(Mapping[str, np.ndarray]):
    """Each operand is read when it is asked for, so a task may name more than fit in memory."""

    def __init__(self, operands: Mapping[str, Operand], shard: Callable[[Own], np.ndarray]) -> None:
        self._operands, self._shard = operands, shard

    def __getitem__(self, name: str) -> np.ndarray:
        match self._operands[name]:
            case Own() as own:
                return self._shard(own)
            case Read() as read:
                return read.array()
            case array:
                return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._operands)

    def __len__(self) -> int:
        return len(self._operands)
