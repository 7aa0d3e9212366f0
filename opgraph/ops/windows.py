"""The sliding windows of convolution and pooling, over any number of spatial axes.

An image can be split along one of them, its *rows*. Each device then takes the rows that its
windows cover, and pads them only where they end at the image's edge.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgraph.ir.box import Rows
from opgraph.ir.dims import Dim, Shape, maximum, minimum
from opgraph.ir.graph import Graph, Guard, Node
from opgraph.ops.record import Sliding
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


def row_axis(*images: Shape) -> int | None:
    """The first spatial axis along which an image and its result both have several elements."""
    axes = range(2, len(images[0]))
    return next((a for a in axes if all(shape[a] not in (0, 1) for shape in images)), None)


def spatial_labels(*images: Shape) -> list[str | None]:
    rows = row_axis(*images)
    return ["rows" if axis == rows else None for axis in range(2, len(images[0]))]


class Window(NamedTuple):
    """The shape of a sliding window and how it moves, along each spatial axis."""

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

    def span(self, axis: int) -> int:
        """From the window's first element to its last, along one spatial axis."""
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def covered(self, axis: int, windows: Rows) -> Rows:
        """The rows that these windows cover. Those outside the image are padding."""
        stride = self.strides[axis]
        extent = (windows.extent - 1) * stride + self.span(axis)
        return Rows(windows.start * stride - self.pads[axis], extent)

    def covering(self, axis: int, rows: Rows, count: Dim) -> Rows:
        """Which of the `count` windows cover any of these rows. The first starts no later."""
        stride, low = self.strides[axis], self.pads[axis]
        first = (rows.start + low - max(self.span(axis) - stride, 0)) // stride
        return Rows.within(count, first, (rows.stop + low - 1) // stride + 1)

    def pads_with(self, axis: int, low: Dim, high: Dim) -> tuple[Dim, ...]:
        pads: list[Dim] = list(self.pads)
        pads[axis], pads[len(self.kernel) + axis] = low, high
        return tuple(pads)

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
        return slice(start, start + count * stride, stride)


def sliding(letters: str) -> Sliding:
    """`letters` has a letter for each input and for the output: x for one that is shaped like the
    image, y for one that has a row for each window, and w for a convolution's weight."""

    def shapes(node: Node) -> Mapping[str, Shape]:
        return dict(zip(letters, (v.shape for v in node.inputs + node.outputs), strict=True))

    def reach(node: Node, axis: int, own: Sequence[Rows]) -> tuple[dict[int, Rows], dict]:
        shape, attrs, a = shapes(node), node.attrs, axis - 2
        kernel: Any = shape["w"][2:] if "w" in shape else attrs["kernel"]
        window = Window(kernel, attrs["strides"], attrs["dilations"], attrs["pads"])
        if letters[-1] != "x":
            windows = own[letters.index("y")]
            covered = window.covered(a, windows)
            image = Rows.within(shape["x"][axis], covered.start, covered.stop)
            low = minimum(maximum(-covered.start, 0), covered.extent)
            high = covered.extent - low - image.extent
        else:  # A gradient of the image. Each of its rows adds up the windows that cover it.
            image = own[-1]
            windows = window.covering(a, image, shape["y"][axis])
            covered = window.covered(a, windows)
            if "x" in letters[:-1]:  # It looks at the image again, under the whole of each window.
                start, stop = minimum(covered.start, image.start), maximum(covered.stop, image.stop)
                image = Rows.within(shape["x"][axis], start, stop)
            low = maximum(image.start - covered.start, 0)
            high = maximum(covered.stop - image.stop, 0)
        rows = {"x": image, "y": windows}
        taken = {index: rows[letter] for index, letter in enumerate(letters) if letter in rows}
        return taken, {"pads": window.pads_with(a, low, high)}

    return Sliding(lambda node: row_axis(shapes(node)["x"], shapes(node)["y"]), reach)


def _spatial(array: np.ndarray, cuts: list[slice]) -> np.ndarray:
    return array[(slice(None),) * (array.ndim - len(cuts)) + tuple(cuts)]


def window_fits(graph: Graph, node: Node) -> Iterator[Guard]:
    for count in node.outputs[0].shape[2:]:
        yield Guard(count - 1, ">=", node.name, "its window must fit the padded input")
