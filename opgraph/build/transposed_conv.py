"""The transposed convolution, which is the gradient of a convolution's image."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.windows import window_form


def conv_transpose(
    x: Tensor,
    w: Tensor,
    group: int,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    crops: Sequence[int],
) -> Tensor:
    """`w` is [input channels, output channels per group, *kernel].

    `crops` are cut from the start of each axis, then from the end of each. A negative one adds
    zeros.
    """
    require(x.rank == w.rank and x.shape[1] == w.shape[0], "the weight does not fit the image.")
    require(x.dtype == w.dtype, "the operands need one dtype.")
    form, spatial = window_form(x.rank, strides, dilations, crops), x.rank - 2
    sizes: list[Dim] = []
    pads, added = [max(crop, 0) for crop in crops], []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], form["strides"], strict=True)):
        (low, high), span = crops[axis::spatial], (w.shape[2 + axis] - 1) * form["dilations"][axis]
        # Rows that a convolution would leave over after its last window need no further node.
        spare = -high if -stride < high < 0 else 0
        sizes.append((size - 1) * stride + span + 1 - sum(pads[axis::spatial]) + spare)
        added.append((max(-low, 0), max(-high, 0) - spare))
    require(all(size > 0 for size in sizes if isinstance(size, int)), "its pads leave no result.")
    shape = (x.shape[0], w.shape[1] * group, *sizes)
    y = x.apply("ConvInputGrad", w, shape=shape, group=group, **{**form, "pads": tuple(pads)})
    for axis, (before, after) in enumerate(added, 2):
        if before or after:
            size = y.shape[axis] + before + after
            y = y.apply("Unslice", axis=axis, start=before, size=size, step=1)
    return y
