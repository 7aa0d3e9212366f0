"""The operators that a device profile adds: conversions between storage formats, products on
tiled buffers, and the carrying of dtypes for which collectives have no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opgraph.ir.dims import Dim, Shape, format_shape, product
from opgraph.ir.graph import Node, Type, Value
from opgraph.ops.convolution import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from opgraph.ops.matmul import MATMUL, product_work
from opgraph.ops.record import Data, Operator, Sample, Work, no_work, streaming
from opgraph.ops.rule import UFUNCS
from opgraph.ops.shapes import require
from opgraph.ops.tile_formats import TILE, format_named

CONVERSION_EFFORT = 2.0
"""A conversion copies twice: once to pad or crop, and once to reorder."""


def _host_type(x: Value, format: str, shape: Shape) -> Type:
    fits = x.shape == format_named(format).device_shape(shape)
    require(fits, f"{x.type} is not {format_shape(shape)} in {format}.")
    return Type(x.dtype, shape)


TO_FORMAT = Operator(
    "ToFormat",
    lambda x, format: Type(x.dtype, format_named(format).device_shape(x.shape)),
    kernel=lambda x, *, out, format: format_named(format).store(x, out),
    work=streaming(CONVERSION_EFFORT),
    copies=True,
    samples=[Sample((2, 3, 17), format="FRACTAL_NZ"), Sample((2, 17, 1, 3), format="FRACTAL_Z")],
)
FROM_FORMAT = Operator(
    "FromFormat",
    _host_type,
    kernel=lambda x, *, out, format, shape: np.copyto(out, format_named(format).load(x, shape)),
    work=streaming(CONVERSION_EFFORT),
    copies=True,
    samples=[Sample((2, 2, 1, 3, 16), format="NC1HWC0", shape=(2, 17, 1, 3))],
)


def _tiled(op: Operator, multiplies: Callable[[Node], Dim], sample: Sample) -> Operator:
    """`op` on device buffers. `formats` and `shapes` describe its inputs, then its output.

    The kernel never reads padding, where 0 times an infinity would breed NaNs.
    """

    def infer(
        *inputs: Value, formats: Sequence[str], shapes: Sequence[Shape], **attrs: Any
    ) -> Type:
        stored = zip(inputs, formats, shapes, strict=False)
        hosts = [replace(x, shape=_host_type(x, name, shape).shape) for x, name, shape in stored]
        ((dtype, shape),) = op.output_types(hosts, attrs)
        require(shape == shapes[-1], f"the result has the shape {format_shape(shape)}.")
        return Type(dtype, format_named(formats[-1]).device_shape(shape))

    def kernel(
        *inputs: np.ndarray, out: np.ndarray, formats: Sequence[str], shapes: Any, **attrs: Any
    ) -> None:
        assert op.kernel
        stored = zip(inputs, formats, shapes, strict=False)
        result = np.empty(shapes[-1], out.dtype)
        op.kernel(*(format_named(f).load(x, shape) for x, f, shape in stored), out=result, **attrs)
        format_named(formats[-1]).store(result, out)

    def work(node: Node) -> Work:
        flops, streamed = product_work(node, multiplies(node))
        return Work(flops, streamed * (1 + CONVERSION_EFFORT))

    return Operator(f"Tiled{op.name}", infer, kernel=kernel, work=work, samples=[sample])


def _matmul_multiplies(node: Node) -> Dim:
    inner_tiles = node.inputs[0].shape[-3 if node.attrs["transpose_a"] else -4]
    return node.outputs[0].size * inner_tiles * TILE


def _tiled_conv(op: Operator, letters: str) -> Operator:
    """`letters` orders image x, weight w and result y as the operator's inputs, then its output."""

    def multiplies(node: Node) -> Dim:
        values = dict(zip(letters, node.inputs + node.outputs, strict=True))
        first, _, *rest = values["w"].shape  # axis 1 counts the tiles of output channels
        return values["y"].size * product([first, *rest]) // TILE

    stored = {
        "x": ("NC1HWC0", (2, 3, 4, 3), (2, 1, 4, 3, 16)),
        "w": ("FRACTAL_Z", (17, 3, 2, 2), (4, 2, 16, 16)),
        "y": ("NC1HWC0", (2, 17, 3, 2), (2, 2, 3, 2, 16)),
    }
    formats, shapes, buffers = zip(*(stored[letter] for letter in letters), strict=True)
    attrs: dict[str, Any] = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4}
    attrs |= {} if op is CONV else {"shape": shapes[-1]}
    return _tiled(op, multiplies, Sample(*buffers[:-1], formats=formats, shapes=shapes, **attrs))


TILED_MATMUL = _tiled(
    MATMUL,
    _matmul_multiplies,
    Sample(
        (2, 2, 1, 16, 16),
        (2, 1, 16, 16),
        formats=("FRACTAL_NZ",) * 3,
        shapes=((2, 3, 17), (5, 17), (2, 3, 5)),
        transpose_a=False,
        transpose_b=True,
    ),
)
TILED_CONV = _tiled_conv(CONV, "xwy")
TILED_CONV_INPUT_GRAD = _tiled_conv(CONV_INPUT_GRAD, "ywx")
TILED_CONV_WEIGHT_GRAD = _tiled_conv(CONV_WEIGHT_GRAD, "yxw")


def _words_type(x: Value, word: str) -> Type:
    count, rest = divmod(x.dtype.itemsize, np.dtype(word).itemsize)
    require(not rest, f"{x.dtype} is not a whole number of {word} words.")
    return Type(np.dtype(word), (*x.shape, count))


def _joined_type(x: Value, dtype: str) -> Type:
    fits = x.rank and x.shape[-1] * x.dtype.itemsize == np.dtype(dtype).itemsize
    require(fits, f"the last axis does not hold one {dtype}.")
    return Type(np.dtype(dtype), x.shape[:-1])


def _combine(x: np.ndarray, *, out: np.ndarray, reduction: str) -> None:
    ufunc = UFUNCS[reduction]
    out[...] = x[0]
    for term in x[1:]:
        ufunc(out, term, out=out)


TO_WORDS = Operator(
    "ToWords",  # each element's bits as integers, along a new last axis
    _words_type,
    view=lambda x, word: x[..., None].view(word),
    work=no_work,
    samples=[Sample(Data((3, 2), -1e15, 1e15, "int64"), word="int32")],
)
FROM_WORDS = Operator(
    "FromWords",
    _joined_type,
    view=lambda x, dtype: x.view(dtype),
    work=no_work,
    samples=[Sample(Data((3, 2), -1e9, 1e9, "int32"), dtype="int64")],
)
COMBINE_TERMS = Operator(
    "CombineTerms",  # reduces axis 0 in order, as a collective does, so that replicas agree
    lambda x, reduction: Type(x.dtype, x.shape[1:]),
    kernel=_combine,
    samples=[Sample((3, 5), reduction="sum"), Sample((2,), reduction="max")],
)
