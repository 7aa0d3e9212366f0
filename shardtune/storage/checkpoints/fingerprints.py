"""Recognises a tensor's values however the tensor is cut, without gathering it.

A fingerprint is a sum modulo 2**64. Each element adds its bits times one odd factor for each of its
coordinates, so the fingerprints of a tensor's parts add up to that of the whole. It guards against
mistakes, such as loading an adapter onto another base model, and not against forgery. Checkpoints
store fingerprints, so the formula must never change.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opgraph.ir.dtypes import is_float
from opgraph.ir.region import Positions, Region
from opgraph.ir.sources import Shape, Source, blocks_of

_MODULUS = 1 << 64


def of_part(values: np.ndarray, region: Region) -> int:
    """The fingerprint of the `values` that lie in a region of a tensor."""
    blocks = region.blocks()
    return combined(_of_block(values[block.within(region).index], block) for block in blocks)


def of_source(source: Source, shape: Shape) -> int:
    return combined(map(_of_block, blocks_of(source, shape), Region.whole(shape).blocks()))


def combined(parts: Iterable[int]) -> int:
    return sum(parts) % _MODULUS


def _of_block(values: np.ndarray, region: Region) -> int:
    if is_float(values.dtype) and values.itemsize < 4:  # widening changes no value
        values = values.astype(np.float32)
    total = np.asarray(values).view(f"u{values.itemsize}").astype(np.uint64)
    if values.itemsize == 8:  # a product would push the high bits out
        total ^= total >> np.uint64(32)
    for axis in reversed(range(len(region.axes))):
        total = total @ _factors(axis, region.axes[axis])
    return int(total)


def _factors(axis: int, positions: Positions) -> np.ndarray:
    """An odd number that looks random for each position, from the mixing step of SplitMix64."""
    if isinstance(positions, range):
        x = np.arange(positions.start, positions.stop, dtype=np.uint64)
    else:
        x = np.array(positions, np.uint64)
    x += np.uint64((axis + 1) * 0x9E3779B97F4A7C15 % _MODULUS)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))) | np.uint64(1)
