"""The sliding windows of convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgraph.ir.dims import Shape
from opgraph.ops.shapes import require

Ints = tuple[int, ...]


def window_form(
    rank: int,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> dict[str, Ints]:
    """`pads` has every axis's start, then every axis's end."""
    spatial = rank - 2
    require(spatial >= 1, "it needs a batch, a channel and at least one spatial axis.")
    form = {
        "strides": tuple(strides or (1,) * spatial),
        "dilations": tuple(dilations or (1,) * spatial),
        "pads": tuple(pads or (0,) * 2 * spatial),
    }
    fits = [len(each) for each in form.values()] == [spatial, spatial, 2 * spatial]
    require(fits, f"strides, dilations or pads do not fit {spatial} spatial axes.")
    require(min(form["strides"] + form["dilations"]) >= 1, "strides and dilations start at 1.")
    return form


class Window(NamedTuple):
    kernel: Ints
    strides: Ints
    dilations: Ints
    pads: Ints

    def positions(self, spatial: Shape) -> Shape:
        """How many places the window takes along each axis."""
        counts = tuple(
            (size + sum(self.pads[a :: len(spatial)]) - (k - 1) * self.dilations[a] - 1)
            // self.strides[a]
            + 1
            for a, (size, k) in enumerate(zip(spatial, self.kernel, strict=True))
        )
        fits = all(count > 0 for count in counts if isinstance(count, int))
        require(fits, "the window is larger than the padded input.")
        return counts

    def frame(self, like: np.ndarray, fill: Any) -> tuple[np.ndarray, np.ndarray]:
        """A filled array of the padded shape, and the view of it that is not padding."""
        rank = len(self.kernel)
        axes = list(zip(like.shape[-rank:], self.pads[:rank], self.pads[rank:], strict=True))
        padded = np.full((*like.shape[:-rank], *map(sum, axes)), fill, like.dtype)
        return padded, _spatial(padded, [slice(low, low + size) for size, low, _ in axes])

    def pad(self, x: np.ndarray, fill: Any) -> np.ndarray:
        if not any(self.pads):
            return x
        padded, inner = self.frame(x, fill)
        inner[...] = x
        return padded

    def taps(self, padded: np.ndarray, positions: Ints) -> Iterator[np.ndarray]:
        """For each element of the kernel, a view of the input that it covers at every position."""
        for tap in np.ndindex(self.kernel):
            yield _spatial(padded, list(map(self._cut, range(len(tap)), tap, positions)))

    def taps_along(self, padded: np.ndarray, axis: int, count: int) -> Iterator[np.ndarray]:
        """The same for one spatial axis, with the others left whole."""
        later = [slice(None)] * (len(self.kernel) - axis - 1)
        for tap in range(self.kernel[axis]):
            yield _spatial(padded, [self._cut(axis, tap, count), *later])

    def _cut(self, axis: int, tap: int, count: int) -> slice:
        start, stride = tap * self.dilations[axis], self.strides[axis]
        return slice(start, start + (count - 1) * stride + 1, stride)


def _spatial(array: np.ndarray, cuts: list[slice]) -> np.ndarray:
    return array[(slice(None),) * (array.ndim - len(cuts)) + tuple(cuts)]
