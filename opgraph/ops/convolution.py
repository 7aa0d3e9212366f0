"""Convolution and its two gradients, as matrix products. Batch, channels and rows can be split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Shape, concrete, product
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops import winograd
from opgraph.ops.matmul import product_work
from opgraph.ops.record import Matrices, Operator, Sample, Work
from opgraph.ops.rule import Rule
from opgraph.ops.shapes import common_dtype, require
from opgraph.ops.windows import Ints, Window, sliding, spatial_labels, window_fits, window_form

_ENOUGH_COLUMNS = 190
_BAND_BYTES = 1 << 20

# The three operators relate the same three tensors: image x, weight w and result y.


def _rule(letters: str, x: Shape, w: Shape, y: Shape, group: Dim) -> Rule:
    """`letters` names the two inputs, then the output. Grouped channels split by whole groups."""
    spatial = {"w": [None] * (len(x) - 2)} | dict.fromkeys("xy", spatial_labels(x, y))
    labels: dict[str, Any] = {"x": ["n", "c"], "w": ["o", "c"], "y": ["n", "o"]}
    known: dict[str, Any] = {}
    if group != 1:
        labels = {"x": ["n", ("g", "c")], "w": [("g", "o"), "c"], "y": ["n", ("g", "o")]}
        known = {"sizes": {"g": group, "o": w[0] // group}, "whole": ["c", "o"]}
    *inputs, output = ([*labels[letter], *spatial[letter]] for letter in letters)
    order = [*dict.fromkeys(label for letter in letters for label in _flat(labels[letter]))]
    return Rule(inputs, [output], order=order, sliding=["rows"], **known)


def _flat(labels: Sequence[Any]) -> list[str]:
    return [part for label in labels for part in label]


def _localize(letters: str) -> Callable[..., dict]:
    def localize(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
        shapes = dict(zip(letters, (box.shape for box in (*inputs, *outputs)), strict=True))
        group = 1 if attrs["group"] == 1 else shapes["x"][1] // shapes["w"][1]
        return {"group": group} | ({"shape": outputs[0].shape} if "shape" in attrs else {})

    return localize


def _work(letters: str) -> Callable[[Node], Work]:
    def work(node: Node) -> Work:
        values = dict(zip(letters, node.inputs + node.outputs, strict=True))
        flops, streamed = product_work(node, values["y"].size * product(values["w"].shape[1:]))
        taps: Any = product(values["w"].shape[2:])
        return Work(flops, streamed * (1 + taps / 2))

    return work


def _window(w: Shape, attrs: Mapping[str, Any]) -> Window:
    kernel: Any = w[2:]
    return Window(kernel, attrs["strides"], attrs["dilations"], attrs["pads"])


def _form(x: Value, w: Value, group: Dim = 1, **window: Any) -> dict:
    require(x.rank == w.rank, "image and weight need the same rank.")
    return {"group": group, **window_form(x.rank, **window)}


def _infer(x: Value, w: Value, group: Dim, **attrs: Any) -> Type:
    require(x.shape[1] == w.shape[1] * group, f"the channels do not make {group} groups.")
    positions = _window(w.shape, attrs).positions(x.shape[2:])
    return Type(common_dtype((x, w)), (x.shape[0], w.shape[0], *positions))


def _grouped(array: np.ndarray, group: int) -> np.ndarray:
    """One matrix per group, with a row per leading index."""
    return array.reshape(group, len(array) // group, math.prod(array.shape[1:]))


def _columns(images: np.ndarray, window: Window, positions: Ints, group: int) -> np.ndarray:
    """Per group, a row for each channel and tap, and a column for each image and position.

    The images are padded already.
    """
    taps = images.swapaxes(0, 1)
    # An axis at a time, the last first: all later copies then move long runs of elements.
    for axis in range(-1, -len(positions) - 1, -1):
        stride, dilation = window.strides[axis], window.dilations[axis]
        views = sliding_window_view(taps, (window.kernel[axis] - 1) * dilation + 1, axis)
        strided = (
            ...,
            slice(None, None, stride),
            *(slice(None),) * (-1 - axis),
            slice(None, None, dilation),
        )
        taps = np.moveaxis(views[strided], -1, 1)  # type: ignore[index]
        if window.kernel[axis] > 1:
            taps = np.ascontiguousarray(taps)
    rows = images.shape[1] * math.prod(window.kernel)
    return taps.reshape(group, rows // group, len(images) * math.prod(positions))


def _batches(y: np.ndarray) -> list[slice]:
    """Batch small images, since BLAS copies all the weights again for each product."""
    step = -(-_ENOUGH_COLUMNS // math.prod(y.shape[2:]))
    return [slice(start, start + step) for start in range(0, len(y), step)]


def _bands(
    images: np.ndarray, window: Window, positions: Ints, group: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Rows of the result, and their columns: so few that they are multiplied while in cache."""
    padded = window.pad(images, 0)
    (height, *others), stride = positions, window.strides[0]
    reach = (window.kernel[0] - 1) * window.dilations[0] + 1
    taps, columns = math.prod(window.kernel), math.prod(positions)
    size = columns * taps * images.shape[1] * images.itemsize
    count = max(1, min(size // _BAND_BYTES, columns // _ENOUGH_COLUMNS)) if taps > 1 else 1
    step = -(-height // count)
    for start in range(0, height, step):
        rows = min(step, height - start)
        band = padded[:, :, start * stride : (start + rows - 1) * stride + reach]
        yield slice(start, start + rows), _columns(band, window, (rows, *others), group)


def _conv(x: np.ndarray, w: np.ndarray, *, out: np.ndarray, group: int, **attrs: Any) -> None:
    window, weights = _window(w.shape, attrs), _grouped(w, group)
    pays = x.dtype.kind == "f" and winograd.pays(x.shape, w.shape, out.shape, window)
    if pays and winograd.convolve(x, winograd.transform(w), out, window):
        return
    for batch in _batches(out):
        for rows, columns in _bands(x[batch], window, out.shape[2:], group):
            result = out[batch, :, rows].swapaxes(0, 1)
            if result.shape[1] == 1:
                np.matmul(weights, columns, out=_grouped(result, group))
            else:
                result[...] = (weights @ columns).reshape(result.shape)


def _input_grad(g: np.ndarray, w: np.ndarray, *, out: np.ndarray, group: int, **attrs: Any) -> None:
    window, weights = _window(w.shape, attrs), _grouped(w, group).mT
    if not g.size:
        out.fill(0)
        return
    for result, image in zip(g, out, strict=True):
        columns = (weights @ _grouped(result, group)).reshape(len(image), -1, *g.shape[2:])
        padded, inner = window.frame(image, 0)
        for index, tap in enumerate(window.taps(padded, g.shape[2:])):
            tap += columns[:, index]
        image[...] = inner


def _weight_grad(
    g: np.ndarray, x: np.ndarray, *, out: np.ndarray, group: int, **attrs: Any
) -> None:
    window, total = _window(out.shape, attrs), _grouped(out, group)
    total.fill(0)
    for batch in _batches(g) if g.size else ():
        for rows, columns in _bands(x[batch], window, g.shape[2:], group):
            total += _grouped(g[batch, :, rows].swapaxes(0, 1), group) @ columns.mT


def _gradient(g: Tensor, y: Tensor, x: Tensor, w: Tensor, **attrs: Any) -> tuple[Tensor, Tensor]:
    return (
        g.apply("ConvInputGrad", w, shape=x.shape, **attrs),
        g.apply("ConvWeightGrad", x, shape=w.shape, **attrs),
    )


def _input_grad_gradient(
    g: Tensor, y: Tensor, x: Tensor, w: Tensor, shape: Shape, **attrs: Any
) -> tuple[Tensor, Tensor]:
    slope = g.apply("Conv", w, **attrs)
    for axis, size in enumerate(x.shape):
        if slope.shape[axis] != size:  # A dynamic size, in another form: (2n + 1) // 2 for n.
            slope = slope.apply("Slice", axis=axis, start=0, count=size)
    return slope, x.apply("ConvWeightGrad", g, shape=w.shape, **attrs)


def _matrices(letters: str) -> Callable[[Node], Matrices]:
    def matrices(node: Node) -> Matrices:
        values = node.inputs + node.outputs
        x, w, y = (concrete(values[letters.index(letter)].shape, {}) for letter in "xwy")
        groups, pixels = max(1, x[1] // max(w[1], 1)), y[0] * math.prod(y[2:])
        features, window = w[0] // groups, math.prod(w[1:])
        m, k, n = {
            "y": (pixels, window, features),
            "x": (pixels, features * math.prod(w[2:]), w[1]),
            "w": (features, pixels, window),
        }[letters[-1]]
        return Matrices(groups, m, k, n, (w[1], features))

    return matrices


_STRIDED: dict[str, Any] = {"strides": (2,), "dilations": (1,), "pads": (1, 0)}

CONV = Operator(
    "Conv",
    _infer,
    lambda x, w, **attrs: _rule(
        "xwy", x.shape, w.shape, _infer(x, w, **attrs).shape, attrs["group"]
    ),
    _conv,
    normalize=_form,
    localize=_localize("xwy"),
    sliding=sliding("xwy"),
    gradient=_gradient,
    work=_work("xwy"),
    product=_matrices("xwy"),
    guards=window_fits,
    samples=[
        Sample((3, 2, 5, 4), (5, 2, 3, 2), pads=(1, 0, 1, 1), dilations=(1, 2)),
        Sample((2, 6, 7), (9, 2, 3), group=3, **_STRIDED),
        Sample((2, 3, 2, 2), (4, 3, 1, 1)),
    ],
)
CONV_INPUT_GRAD = Operator(
    "ConvInputGrad",  # It is also the transposed convolution.
    lambda g, w, shape, **attrs: Type(g.dtype, shape),
    lambda g, w, shape, group, **attrs: _rule("ywx", shape, w.shape, g.shape, group),
    _input_grad,
    localize=_localize("ywx"),
    sliding=sliding("ywx"),
    gradient=_input_grad_gradient,
    work=_work("ywx"),
    product=_matrices("ywx"),
    samples=[
        Sample((2, 9, 3), (9, 2, 3), shape=(2, 6, 7), group=3, **_STRIDED),
        Sample((2, 5, 3), (5, 3, 3), shape=(2, 3, 7), group=1, **_STRIDED),
    ],
)
CONV_WEIGHT_GRAD = Operator(
    "ConvWeightGrad",
    lambda g, x, shape, **attrs: Type(g.dtype, shape),
    lambda g, x, shape, group, **attrs: _rule("yxw", x.shape, shape, g.shape, group),
    _weight_grad,
    localize=_localize("yxw"),
    sliding=sliding("yxw"),
    work=_work("yxw"),
    product=_matrices("yxw"),
    samples=[
        Sample((2, 9, 3), (2, 6, 7), shape=(9, 2, 3), group=3, **_STRIDED),
        Sample((2, 5, 3), (2, 3, 7), shape=(5, 3, 3), group=1, **_STRIDED),
    ],
)
