"""Where a weight's values come from. Nothing is read or generated before `load`."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np


class Source(Protocol):
    def load(self, shape: tuple[int, ...]) -> np.ndarray:
        """The values, in the dtype in which they are kept. Do not write to them."""


@dataclass(frozen=True)
class FileRange:
    """Row-major values from `offset` on. Mapped, so that taking a shard reads only the shard."""

    path: Path
    offset: int
    dtype: np.dtype

    def load(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, shape))


@dataclass(frozen=True, eq=False)
class InMemory:
    read: Callable[[], np.ndarray]

    def load(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.read().reshape(shape)


@dataclass(frozen=True)
class Seeded:
    """Uniform values with this mean and standard deviation, the same for the same seed."""

    seed: str
    deviation: float
    mean: float = 0.0

    def load(self, shape: tuple[int, ...]) -> np.ndarray:
        if not self.deviation:
            return np.broadcast_to(np.float32(self.mean), shape)
        values = np.random.default_rng(zlib.crc32(self.seed.encode())).random(shape, np.float32)
        width = self.deviation * 12**0.5
        values *= width
        values += self.mean - width / 2
        return values


@dataclass(frozen=True)
class Detached:
    """Values that stayed behind in the model file when the graph was stored or sent."""

    def load(self, shape: tuple[int, ...]) -> np.ndarray:
        raise RuntimeError("this weight is not attached to its model")
