"""Resample: changes the size of one axis by interpolation, as in resizing an image.

Each element of the result is a weighted sum of a few neighbouring elements, its *taps*. The map is
linear, so the gradient is the same operator, `transposed`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opgraph.ir.box import Rows
from opgraph.ir.dims import Dim
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.record import Data, Operator, Sample, Sliding, Work, nbytes
from opgraph.ops.rule import Rule, all_but
from opgraph.ops.shapes import require, with_dim, wrap_axis

_RADII = {"nearest": 1, "linear": 1, "cubic": 2}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
_COORDINATES = (
    *("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric"),
    *("pytorch_half_pixel", "tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
_FIXED_POINT = 1 << 24
"""Halos are worked out in whole numbers, from a slope and an intercept in units of this."""


class Interpolation(NamedTuple):
    """How `size` elements become `count`. The other fields are those of ONNX's Resize."""

    size: Any
    count: Any
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    scale: float = 0.0
    """The factor that the model states. 0 means `count / size`."""
    rounding: str = "round_prefer_floor"
    cubic: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def factor(self) -> float:
        return self.scale or self.count / self.size

    @property
    def radius(self) -> float:
        """Smoothing before downsampling widens the filter."""
        return _RADII[self.mode] / (min(self.factor, 1) if self.antialias else 1)

    def source(self, at: np.ndarray) -> np.ndarray:
        """Where these elements of the result lie in the input, in the precision of `at`."""
        size, count, factor, kind = self.size, self.count, self.factor, self.coordinates
        if kind in ("align_corners", "tf_crop_and_resize"):
            low, high = self.region
            if count == 1:
                middle = (low + high) / 2 * (size - 1)
                return np.full_like(at, 0 if kind == "align_corners" else middle)
            return low * (size - 1) + at * (high - low) * (size - 1) / (count - 1)
        if kind == "asymmetric" or (kind == "pytorch_half_pixel" and count == 1):
            return at / factor
        if kind == "tf_half_pixel_for_nn":
            return (at + 0.5) / factor
        shift = (size - count / factor) / 2 if kind == "half_pixel_symmetric" else 0
        return shift + (at + 0.5) / factor - 0.5

    def _filter(self, distance: np.ndarray) -> np.ndarray:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a, d = self.cubic, distance
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.where(d <= 1, near, np.where(d < 2, far, 0))

    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element of the result, a row of positions in the input, and one of weights."""
        if self.mode == "nearest":  # in float32, since onnxruntime's rounding decides the ties
            places = self.source(np.arange(self.count, dtype="float32"))[:, None]
            positions, weights = _ROUNDINGS[self.rounding](places), np.ones(places.shape)
        else:
            places, reach = self.source(np.arange(self.count, dtype=float))[:, None], self.radius
            positions = np.floor(places) + np.arange(1 - math.ceil(reach), math.ceil(reach) + 1)
            weights = self._filter(np.abs(positions - places) * (_RADII[self.mode] / reach))
            if self.exclude_outside:
                weights *= (positions >= 0) & (positions < self.size)
            weights /= np.where((total := weights.sum(1, keepdims=True)) == 0, 1, total)
        if self.coordinates == "tf_crop_and_resize":
            weights *= (places >= 0) & (places <= self.size - 1)
        return positions.clip(0, self.size - 1).astype("int64"), weights

    def line(self) -> tuple[float, float] | None:
        """The slope and intercept of `source`, if it rises and the sizes are known."""
        if not (isinstance(self.size, int) and isinstance(self.count, int)):
            return None
        if min(self.size, self.count) < 2:
            return None
        first, second = self.source(np.arange(2.0)).tolist()
        return (second - first, first) if second > first else None


def _interpolation(attrs: Any) -> Interpolation:
    return Interpolation(*(attrs[field] for field in Interpolation._fields))


def _transposed(positions: np.ndarray, weights: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """For each of `size` elements of the input, those of the result that have it as a tap."""
    readers, columns = np.nonzero(weights)
    order = np.argsort(positions[readers, columns], kind="stable")
    readers, columns = readers[order], columns[order]
    rows = positions[readers, columns]
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    new_positions = np.zeros((size, slots.max(initial=0) + 1), "int64")
    new_weights = np.zeros(new_positions.shape)
    new_positions[rows, slots], new_weights[rows, slots] = readers, weights[readers, columns]
    return new_positions, new_weights


@lru_cache(256)
def _all_taps(how: Interpolation, transposed: bool) -> tuple[np.ndarray, ...]:
    return _transposed(*how.taps(), how.size) if transposed else how.taps()


def local_taps(
    held: int, transposed: bool, offset: int, first: int, rows: int, **attrs: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The taps of `rows` elements from `first` on, in `held` elements from `offset` on."""
    positions, weights = _all_taps(_interpolation(attrs), transposed)
    own = slice(first, first + rows)
    return (positions[own] - offset).clip(0, held - 1), weights[own]


def _kernel(x: np.ndarray, *, out: np.ndarray, axis: int, **attrs: Any) -> None:
    if not x.size:
        out.fill(0)
        return
    positions, weights = local_taps(x.shape[axis], **attrs)
    weights = weights.T.astype(x.dtype).reshape(*weights.T.shape, *[1] * (x.ndim - axis - 1))
    x.take(positions[:, 0], axis, out, mode="clip")
    if (weights[0] != 1).any():
        out *= weights[0]
    term = np.empty_like(out) if len(weights) > 1 else out
    for tap in range(1, len(weights)):
        x.take(positions[:, tap], axis, term, mode="clip")
        term *= weights[tap]
        out += term


def _form(x: Value, axis: int, count: Dim, transposed: bool = False, **given: Any) -> dict:
    axis = wrap_axis(axis, x.rank)
    place = {name: given.pop(name) for name in ("offset", "first", "rows") if name in given}
    how = Interpolation(given.pop("size", x.shape[axis]), count, **given)
    require(how.mode in _RADII, f"it has no mode '{how.mode}'.")
    require(how.coordinates in _COORDINATES, f"it has no coordinates '{how.coordinates}'.")
    require(how.rounding in _ROUNDINGS, f"it has no rounding '{how.rounding}'.")
    require(x.is_float or how.mode == "nearest", "only floats can be interpolated.")
    require(how.size != 0 or count == 0, f"axis {axis} is empty.")
    whole = {"offset": 0, "first": 0, "rows": how.size if transposed else count}
    return {"axis": axis, "transposed": transposed, **how._asdict(), **whole, **place}


def _rule(x: Value, axis: int, **attrs: Any) -> Rule:
    labels = all_but(x.rank, [] if _interpolation(attrs).line() else [axis])
    return Rule([labels], [labels], sliding=[axis], linear=[(0,)] if x.is_float else [])


def _reach(node: Node, axis: int, own: Sequence[Rows]) -> tuple[dict[int, Rows], dict]:
    how, made = _interpolation(node.attrs), own[-1]
    line = how.line()
    assert line
    (slope, intercept), margin = line, how.radius + 1
    if node.attrs["transposed"]:
        slope, intercept, margin = 1 / slope, -intercept / slope, margin / slope

    def place(row: Dim, beside: float) -> Dim:
        start = round((intercept + beside) * _FIXED_POINT)
        return (row * round(slope * _FIXED_POINT) + start) // _FIXED_POINT

    size = node.inputs[0].shape[axis]
    read = Rows.within(size, place(made.start, 1 - margin), place(made.stop - 1, margin) + 1)
    return {0: read}, {"offset": read.start, "first": made.start, "rows": made.extent}


def _gradient(g: Tensor, y: Tensor, x: Tensor, transposed: bool, rows: Dim, **attrs: Any) -> Tensor:
    return g.apply("Resample", transposed=not transposed, **attrs)


def _work(node: Node) -> Work:
    taps = 1 if node.attrs["mode"] == "nearest" else 2 * _RADII[node.attrs["mode"]]
    return Work(streamed=4 * taps * max(map(nbytes, node.inputs + node.outputs)))


def resampled(x: Tensor, steps: Mapping[int, Mapping[str, Any]]) -> Tensor:
    """`x` with each of these axes resampled by its attributes.

    Taps along the last axis are the slowest to read, so it has its turn while the tensor is small.
    """

    def shrinks(axis: int) -> bool:
        gain = steps[axis]["count"] - x.shape[axis]
        return isinstance(gain, int) and gain < 0

    for axis in sorted(steps, key=lambda axis: (0, axis) if shrinks(axis) else (1, -axis)):
        x = x.apply("Resample", axis=axis, **steps[axis])
    return x


RESAMPLE = Operator(
    "Resample",  # A shard holds the elements from `offset` on, and makes `rows` from `first` on.
    lambda x, axis, rows, **attrs: Type(x.dtype, with_dim(x.shape, axis, rows)),
    _rule,
    _kernel,
    normalize=_form,
    sliding=Sliding(lambda node: node.attrs["axis"], _reach),
    gradient=_gradient,
    work=_work,
    samples=[
        Sample((3, 11), axis=1, count=25, mode="cubic"),
        Sample((29, 3), axis=0, count=7, mode="linear", antialias=True),
        Sample((25, 2), axis=0, count=25, size=11, mode="linear", transposed=True),
        Sample(Data((2, 7), -9, 9, "int32"), axis=1, count=10, rounding="ceil"),
    ],
)
