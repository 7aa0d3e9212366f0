"""Storage formats: where each element of a tensor lies in a device's buffer.

The *host* shape is the tensor's own, and the *device* shape is that of its row-major buffer. A
tiled axis is padded with zeros to a multiple of `TILE`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opgraph.errors import ModelError
from opgraph.ir.dims import Dim, Shape, concrete, divide, format_shape, product

TILE = 16


def whole_tiles(size: Dim) -> bool:
    """Whether a size is a multiple of `TILE` for every value of its symbols."""
    return divide(size, TILE) is not None


def _tile_count(size: Dim) -> Dim:
    return size // TILE if whole_tiles(size) else (size + TILE - 1) // TILE


def padded_to_4d(shape: Shape) -> Shape:
    """A shape as N, C, H, W. Axis 0 of a shorter one becomes C, not N."""
    if len(shape) > 4:
        raise ModelError(f"{format_shape(shape)} has too many axes for a 4-D format.")
    return tuple(shape) if len(shape) == 4 else (1, *shape, 1, 1, 1)[:4]


@dataclass(frozen=True)
class Format:
    """An order of named axes. In `device`, a word is one axis of the buffer. A small letter is
    the place within a tile, and its capital then counts tiles."""

    name: str
    host: str
    device: str

    def device_shape(self, shape: Shape) -> Shape:
        sizes = self._sizes(shape)
        return tuple(product(sizes[letter] for letter in word) for word in self.device.split())

    def store(self, x: np.ndarray, out: np.ndarray) -> None:
        """Write a tensor, and zeros for padding, into a contiguous buffer."""
        tiles, padded_shape, inner = self._tiles(out, x.shape)
        named: Any = self._named(x.shape)
        if padded_shape != named:
            padded = np.zeros(padded_shape, x.dtype)
            padded[inner] = x.reshape(named)
            x = padded
        tiles[...] = x.reshape(tiles.shape)

    def load(self, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor in a buffer. The result may share its memory."""
        tiles, padded_shape, inner = self._tiles(buffer, shape)
        return tiles.reshape(padded_shape)[inner].reshape(shape)

    def stacks(self, piece: Shape) -> bool:
        """Whether the buffers of pieces of this shape, end to end, are the buffer of the pieces
        joined on axis 0. That axis must be outermost in memory, with no padding after it."""
        letter = self.host[0 if len(piece) >= len(self.host) else 1]
        sizes, order = self._sizes(piece), self.device.replace(" ", "")
        outermost = all(sizes[each] == 1 for each in order[: order.index(letter)])
        return outermost and (letter.lower() not in order or whole_tiles(piece[0]))

    def _named(self, shape: Shape) -> Shape:
        """A size for each letter of `host`."""
        if len(self.host) == 4:
            return padded_to_4d(shape)
        if len(shape) != len(self.host):
            raise ModelError(f"{self.name} needs rank {len(self.host)}, not {len(shape)}.")
        return shape

    def _sizes(self, shape: Shape) -> dict[str, Any]:
        """The size of each letter of `device`, in the host's order."""
        sizes: dict[str, Dim] = {}
        for letter, size in zip(self.host, self._named(shape), strict=True):
            tiled = letter.lower() in self.device
            sizes |= {letter: _tile_count(size), letter.lower(): TILE} if tiled else {letter: size}
        return sizes

    def _tiles(self, buffer: np.ndarray, shape: Shape) -> tuple[np.ndarray, tuple, tuple]:
        """A view of the buffer in the host's order, the padded shape, and the tensor's place."""
        sizes, order = self._sizes(shape), self.device.replace(" ", "")
        view = buffer.reshape([sizes[letter] for letter in order])
        padded = tuple(sizes[letter] * sizes.get(letter.lower(), 1) for letter in self.host)
        inner = tuple(slice(size) for size in self._named(shape))
        return view.transpose([order.index(letter) for letter in sizes]), padded, inner


class _RowMajor(Format):
    def device_shape(self, shape: Shape) -> Shape:
        return shape

    def stacks(self, piece: Shape) -> bool:
        return True

    def _named(self, shape: Shape) -> Shape:
        return (product(shape),)


class _Matrices(Format):
    """Tiles the last two axes, under any batch axes. A vector that needs no padding stays."""

    def device_shape(self, shape: Shape) -> Shape:
        if len(shape) >= 2:
            return (*shape[:-2], *super().device_shape(shape[-2:])[1:])
        if not shape or not (shape[0] == 1 or whole_tiles(shape[0])):
            raise ModelError(
                f"{self.name} cannot hold {format_shape(shape)}. It needs rank 2 or more, or a "
                f"vector whose length is 1 or a multiple of {TILE}."
            )
        return shape

    def stacks(self, piece: Shape) -> bool:
        return len(piece) > 2 or (super().stacks(piece) if piece[1:] else whole_tiles(piece[0]))

    def store(self, x: np.ndarray, out: np.ndarray) -> None:
        if x.ndim >= 2:
            super().store(x, out)
        else:
            out[...] = x

    def load(self, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return super().load(buffer, shape) if len(shape) >= 2 else buffer

    def _named(self, shape: Shape) -> Shape:
        return (product(shape[:-2]), *shape[-2:])


class _FewChannels(Format):
    """A matrix with a row for each N, and a column for each position and each of 4 channels."""

    def device_shape(self, shape: Shape) -> Shape:
        return FRACTAL_NZ.device_shape(self._matrix(shape))

    def stacks(self, piece: Shape) -> bool:
        return len(piece) == 4 and FRACTAL_NZ.stacks(self._matrix(piece))

    def store(self, x: np.ndarray, out: np.ndarray) -> None:
        n, c, h, w = concrete(padded_to_4d(x.shape), {})
        pixels = np.zeros((n, h, w, 4), x.dtype)
        pixels[..., :c] = x.reshape(n, c, h, w).transpose(0, 2, 3, 1)
        FRACTAL_NZ.store(pixels.reshape(n, h * w * 4), out)

    def load(self, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        n, c, h, w = concrete(padded_to_4d(shape), {})
        pixels = FRACTAL_NZ.load(buffer, (n, h * w * 4)).reshape(n, h, w, 4)
        return pixels[..., :c].transpose(0, 3, 1, 2).reshape(shape)

    def _matrix(self, shape: Shape) -> Shape:
        n, c, h, w = padded_to_4d(shape)
        if c not in range(5):
            raise ModelError(f"{self.name} holds up to 4 channels, not {c}. Use FRACTAL_Z.")
        return n, h * w * 4


class _Diagonal(Format):
    """The last axis of `device` is the diagonal of a square of zeros."""

    def device_shape(self, shape: Shape) -> Shape:
        return (*super().device_shape(shape), TILE)

    def store(self, x: np.ndarray, out: np.ndarray) -> None:
        out.fill(0)
        super().store(x, np.einsum("...ii->...i", out))

    def load(self, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return super().load(np.einsum("...ii->...i", buffer), shape)


DEFAULT: Format = _RowMajor("DefaultFormat", "X", "X")
NHWC = Format("NHWC", "NCHW", "N H W C")
HWCN = Format("HWCN", "NCHW", "H W C N")
NC1HWC0 = Format("NC1HWC0", "NCHW", "N C H W c")
NDC1HWC0 = Format("NDC1HWC0", "NCDHW", "N D C H W c")
FRACTAL_NZ: Format = _Matrices("FRACTAL_NZ", "BHW", "B W H h w")
FRACTAL_Z = Format("FRACTAL_Z", "NCHW", "CHW N n c")
FRACTAL_Z_3D = Format("FRACTAL_Z_3D", "NCDHW", "DCHW N n c")
FRACTAL_Z_C04 = _FewChannels("FRACTAL_Z_C04", "NCHW", "HWC N n c")
C1HWNCOC0 = _Diagonal("C1HWNCoC0", "NCHW", "C H W N c")

_PLAIN = (DEFAULT, NHWC, HWCN)
_TILED = (NC1HWC0, NDC1HWC0, FRACTAL_NZ, FRACTAL_Z, FRACTAL_Z_3D, FRACTAL_Z_C04, C1HWNCOC0)
FORMATS = {each.name: each for each in (*_PLAIN, *_TILED)}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ModelError(f"there is no format '{name}'. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]
