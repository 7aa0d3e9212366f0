"""3x3 convolution by Winograd's method, with a quarter of the multiplications.

Each 4x4 tile of the result comes from a 6x6 tile of the image. Tile and kernel are evaluated as
polynomials at 6x6 points, multiplied there, and interpolated. With the channels last, every one of
these steps is a matrix product on views.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opgraph.ir.dims import Shape
from opgraph.ops.windows import Ints, Window

_TILE, _SPAN = 4, 6
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""The interpolation points, with infinity as the sixth. In float32 they keep the error near 2e-6
of the result's largest value."""
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 48
"""With fewer channels or tiles, transforming the weights takes longer than the method saves."""
_FEWEST_TILES_IF_PREPARED = 16
"""With fewer, reading the transformed weights, which are four times as large, does so."""
_BATCH_BYTES = 1 << 20
"""The bytes of images handled at a time. The method is faster only if they stay in cache."""


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OF_IMAGE = np.linalg.inv(_evaluation(_SPAN)).T.copy()
_OF_KERNEL = np.kron(_evaluation(3), _evaluation(3))
_OF_PRODUCT = _evaluation(_TILE).T.copy()


def _tiles(out: Ints) -> list[int]:
    return [-(-size // _TILE) for size in out[2:]]


def pays(x: Ints, w: Ints, out: Ints, window: Window, prepared: bool = False) -> bool:
    """Given the shapes of float32 arrays. `prepared` says that the weights are transformed once."""
    fewest = _FEWEST_TILES_IF_PREPARED if prepared else _FEWEST_TILES
    return (
        window[:3] == ((3, 3), (1, 1), (1, 1))
        and x[1] == w[1]
        and min(w[:2]) >= _FEWEST_CHANNELS
        and out[0] * math.prod(_tiles(out)) >= fewest
        and 0 < 4 * math.prod(x[1:]) <= 2 * _BATCH_BYTES
    )


def transformed_shape(w: Shape) -> Shape:
    return _SPAN, _SPAN, w[1], w[0]


@np.errstate(invalid="ignore", over="ignore")
def transform(w: np.ndarray) -> np.ndarray:
    """For each of the 6x6 points, a row per input channel and a column per output channel."""
    taps = np.ascontiguousarray(w.reshape(len(w), -1).T).reshape(-1, 9, len(w))
    return (_OF_KERNEL.astype(w.dtype) @ taps).swapaxes(0, 1).reshape(_SPAN, _SPAN, -1, len(w))


@np.errstate(invalid="ignore", over="ignore")
def convolve(
    x: np.ndarray,
    transformed: np.ndarray,
    out: np.ndarray,
    window: Window,
    finish: Callable[[slice], None] = lambda images: None,
) -> bool:
    """Convolve, and tell whether the result is finite: an infinity turns its whole tile to NaN.

    `finish` is called on each batch of images while its result is in cache.
    """
    tiles = _tiles(out.shape)
    step = max(_BATCH_BYTES // max(x[0].nbytes, 1), -(-_FEWEST_TILES // math.prod(tiles)))
    for start in range(0, len(x), step):
        batch = slice(start, start + step)
        points = _at_points(x[batch], *tiles, *window.pads[:2])
        _interpolate(points @ transformed, out[batch])
        if not np.isfinite(out[batch].max() + out[batch].min()):
            return False
        finish(batch)
    return True


def _at_points(x: np.ndarray, down: int, across: int, top: int, left: int) -> np.ndarray:
    """For each of the 6x6 points, a row per tile and image, and a column per channel."""
    images, channels, height, width = x.shape
    matrix = _OF_IMAGE.astype(x.dtype)
    padded = np.zeros((down * _TILE + 2, across * _TILE + 2, images, channels), x.dtype)
    padded[top : top + height, left : left + width] = x.transpose(2, 3, 0, 1)
    rows = sliding_window_view(padded.reshape(len(padded), -1), _SPAN, 0)[::_TILE]
    half = (matrix @ rows.mT).reshape(down, _SPAN, -1, images * channels)
    columns = sliding_window_view(half, _SPAN, 2)[:, :, ::_TILE]
    points = np.empty((_SPAN, _SPAN, down, across, images * channels), x.dtype)
    np.matmul(matrix, columns.mT, out=points.transpose(2, 0, 3, 1, 4))
    return points.reshape(_SPAN, _SPAN, -1, channels)


def _interpolate(products: np.ndarray, out: np.ndarray) -> None:
    (images, channels, height, width), (down, across) = out.shape, _tiles(out.shape)
    matrix = _OF_PRODUCT.astype(out.dtype)
    half = (matrix @ products.reshape(_SPAN, -1)).reshape(_TILE, _SPAN, down, across, -1)
    tiles = matrix @ half.transpose(2, 0, 3, 1, 4)
    whole = tiles.reshape(down * _TILE, across * _TILE, images, channels)
    out[...] = whole[:height, :width].transpose(2, 3, 0, 1)
