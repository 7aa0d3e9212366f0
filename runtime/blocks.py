"""Cuts an array's index space into blocks of bounded size."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

Index = tuple[Any, ...]


def blocks(shape: Sequence[int], limit: int, cuttable: int | None = None) -> list[Index]:
    """Near-equal blocks in row-major order, each of at most `limit` elements if cutting the first
    `cuttable` axes can achieve that. Indexing with a block keeps an array's rank."""
    cuttable = len(shape) if cuttable is None else cuttable
    if prod(shape) <= limit or cuttable == 0:
        return [(...,)]
    axis = next((a for a in range(cuttable) if prod(shape[a + 1 :]) <= limit), cuttable - 1)
    count = -(-shape[axis] // max(1, limit // prod(shape[axis + 1 :])))
    step = -(-shape[axis] // count)
    return [
        (*(slice(at, at + 1) for at in outer), slice(start, start + step))
        for outer in np.ndindex(*shape[:axis])
        for start in range(0, shape[axis], step)
    ]
