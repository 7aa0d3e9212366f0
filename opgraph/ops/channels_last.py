"""2-D convolution of images that are stored as [batch, rows, columns, channels].

A 1x1 convolution is then one product with no copy, and the patches of any other are copied in long
runs. The `channels-last` pass makes these nodes, for weights that no step changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opgraph.ir.dims import product
from opgraph.ir.graph import Node, Type, Value
from opgraph.ops import winograd
from opgraph.ops.buffers import filled
from opgraph.ops.matmul import product_work
from opgraph.ops.record import Operator, Sample, Work
from opgraph.ops.shapes import common_dtype, require
from opgraph.ops.windows import Window

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_BAND_POSITIONS = 800
"""BLAS copies all the weights again for each product, so a band has about this many positions."""
_WINOGRAD_SHARE = 0.55
"""Its time with its transforms, over that of all the multiplications of the definition."""


def _as_matrix(w: np.ndarray) -> np.ndarray:
    """A row for each tap and input channel, and a column for each output channel."""
    return w.transpose(2, 3, 1, 0).reshape(math.prod(w.shape[1:]), len(w))


def _prepared_type(w: Value, for_winograd: bool) -> Type:
    matrix = product(w.shape[1:]), w.shape[0]
    return Type(w.dtype, winograd.transformed_shape(w.shape) if for_winograd else matrix)


def _prepare(w: np.ndarray, *, out: np.ndarray, for_winograd: bool) -> None:
    if out.size:
        out[...] = winograd.transform(w) if for_winograd else _as_matrix(w)


def _infer(x: Value, w: Value, prepared: Value, *addends: Value, relu: bool, **attrs: Any) -> Type:
    require(x.shape[3] == w.shape[1], "the image and the weight differ in their channels.")
    kernel: Any = w.shape[2:]
    shape = (x.shape[0], *Window(kernel, **attrs).positions(x.shape[1:3]), w.shape[0])
    fit = all(each.shape in (shape, shape[-1:]) for each in addends)
    require(fit, "an addend is neither a bias nor of the result's shape.")
    return Type(common_dtype((x, prepared, *addends)), shape)


def _bands(images: int, rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    """Several small images at a time, or some rows of a large one."""
    together = max(1, _BAND_POSITIONS // (rows * columns))
    step = -(-rows // max(1, rows * columns // _BAND_POSITIONS))
    for image in range(0, images, together):
        for row in range(0, rows, step):
            yield slice(image, image + together), slice(row, row + step)


def _patches(images: np.ndarray, window: Window) -> np.ndarray:
    """A view, by image, row and column of the result, then by tap and channel."""
    top, left, bottom, right = window.pads
    if any(window.pads):
        images = np.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)))
    spans = sliding_window_view(images, (window.span(0), window.span(1)), (1, 2))
    (down, across), (tall, wide) = window.strides, window.dilations
    return np.moveaxis(spans[:, ::down, ::across, :, ::tall, ::wide], 3, -1)


def _conv(
    x: np.ndarray,
    w: np.ndarray,
    prepared: np.ndarray,
    *addends: np.ndarray,
    out: np.ndarray,
    relu: bool,
    **attrs: Any,
) -> None:
    def finish(*index: slice) -> None:
        band = out[index]
        for addend in addends:
            band += addend if addend.ndim == 1 else addend[index]
        if relu:  # numpy's maximum is faster against an array than against a scalar.
            np.maximum(
                band, filled(band[0, 0].size, out.dtype, 0).reshape(band.shape[2:]), out=band
            )

    window = Window(w.shape[2:], **attrs)
    if not out.size:
        return
    if prepared.ndim > 2:
        image, result = (each.transpose(TO_CHANNELS_FIRST) for each in (x, out))
        if winograd.convolve(image, prepared, result, window, finish):
            return
        prepared = _as_matrix(w)
    padded_for = None
    for images, rows in _bands(*out.shape[:3]):
        if images != padded_for:
            padded_for, patches = images, _patches(x[images], window)
        band = out[images, rows].reshape(-1, out.shape[-1], copy=False)
        np.matmul(patches[:, rows].reshape(len(band), len(prepared)), prepared, out=band)
        finish(images, rows)


def _work(node: Node) -> Work:
    _, w, prepared, *_ = node.inputs
    flops, streamed = product_work(node, node.outputs[0].size * product(w.shape[1:]))
    return Work(flops * (_WINOGRAD_SHARE if prepared.rank > 2 else 1), streamed)


PREPARE_CONV_WEIGHT = Operator(
    "PrepareConvWeight",
    _prepared_type,
    kernel=_prepare,
    samples=[Sample((5, 2, 3, 3), for_winograd=each) for each in (False, True)],
)
CHANNELS_LAST_CONV = Operator(
    "ChannelsLastConv",  # of an image, a weight, that weight prepared, and addends
    _infer,
    kernel=_conv,
    work=_work,
    samples=[
        Sample(
            (3, 5, 4, 2),
            (5, 2, 3, 2),
            (12, 5),
            (5,),
            relu=True,
            strides=(2, 1),
            dilations=(1, 2),
            pads=(1, 0, 1, 1),
        )
    ],
)
