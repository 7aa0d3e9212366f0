"""Converters for convolution, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opgraph.build.transposed_conv import conv_transpose
from opgraph.errors import ModelError
from opgraph.frontends.torch.converters.call import AtenCall, Converters
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.views import with_axis, without_axes

Ints = Sequence[int]


def _per_axis(values: Ints, spatial: int) -> tuple[int, ...]:
    return tuple(values) * (spatial // len(values))


def _batched(convert: Callable[..., Tensor], spatial: int) -> Callable[..., Tensor]:
    """PyTorch also takes a single image, without the axis of the batch."""

    def with_batch(call: AtenCall, x: Tensor, *others: Any) -> Tensor:
        if x.rank == spatial + 2:
            return convert(call, x, *others)
        return without_axes(convert(call, with_axis(x, 0), *others), (0,))

    return with_batch


def _conv(
    call: AtenCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    strides, dilations = (_per_axis(each, x.rank - 2) for each in (stride, dilation))
    pads: Sequence[Dim]
    if isinstance(padding, str):
        spans = [(size - 1) * step for size, step in zip(weight.shape[2:], dilations, strict=True)]
        totals = spans if padding == "same" else [0] * len(spans)
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = _per_axis(padding, x.rank - 2) * 2
    y = x.apply("Conv", weight, group=groups, strides=strides, dilations=dilations, pads=pads)
    return y if bias is None else y.apply("BiasAdd", bias, axis=1)


def _conv_transpose(
    call: AtenCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    strides, dilations, cropped, added = (
        _per_axis(each, x.rank - 2) for each in (stride, dilation, padding, output_padding)
    )
    crops = (*cropped, *(low - more for low, more in zip(cropped, added, strict=True)))
    y = conv_transpose(x, weight, groups, strides, dilations, crops)
    return y if bias is None else y.apply("BiasAdd", bias, axis=1)


def _convolution(
    call: AtenCall, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    stride, padding, dilation, transposed, added, groups = rest
    if transposed:
        return _conv_transpose(call, x, weight, bias, stride, padding, added, groups, dilation)
    return _conv(call, x, weight, bias, stride, padding, dilation, groups)


def _window(
    call: AtenCall, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool
) -> dict[str, Any]:
    """A pool's attributes. Rounding the number of windows up becomes more padding at the end."""
    kernel, stride, padding, dilation = (
        _per_axis(each, x.rank - 2) for each in (kernel, stride or kernel, padding, dilation)
    )
    ends: list[Dim] = list(padding)
    for axis, size in enumerate(x.shape[2:] if ceil else ()):
        span, step, low = (kernel[axis] - 1) * dilation[axis] + 1, stride[axis], padding[axis]
        last = (size + 2 * low - span + step - 1) // step * step
        if call.builder.at_most(last, size + low - 1):  # else it would start in the padding
            ends[axis] = last + span - size - low
    return {"kernel": kernel, "strides": stride, "dilations": dilation, "pads": (*padding, *ends)}


def _max_pool(call: AtenCall, x: Tensor, *window: Any) -> Tensor:
    return x.apply("MaxPool", **_window(call, x, *window))


def _average_pool(
    call: AtenCall,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    window = _window(call, x, kernel, stride, padding, [1], ceil)
    total, pads, spatial = x.apply("SumPool", **window), window["pads"], x.shape[2:]
    if count_padding:  # but never the padding that rounding up adds
        given = pads[: len(spatial)]
        spatial = tuple(size + 2 * width for size, width in zip(spatial, given, strict=True))
        pads = [every - some for every, some in zip(pads, given * 2, strict=True)]
    if divisor or not any(pads):
        return total / (divisor or math.prod(window["kernel"]))
    ones = call.tensor(1).expand((1, 1, *spatial))
    return total / ones.apply("SumPool", **{**window, "pads": pads})


def _resampled(x: Tensor, axis: int, resize: Callable[[torch.Tensor], torch.Tensor]) -> Tensor:
    """Apply a linear map along one axis. PyTorch's own `resize` of the identity gives its matrix,
    as [1, rows, columns], so every rule of rounding is PyTorch's."""
    size = x.shape[axis]
    if not isinstance(size, int):
        raise ModelError(f"it resizes an axis whose size, {size}, is dynamic.")
    identity = torch.eye(size, dtype=torch.float64 if x.dtype == "float64" else torch.float32)
    matrix = resize(identity[None])[0].numpy()
    count = matrix.shape[1]
    if count % size == 0 and np.array_equal(matrix, identity.numpy().repeat(count // size, 1)):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        repeated = with_axis(x, axis + 1).expand((*before, size, count // size, *after))
        return repeated.reshape((*before, count, *after))
    # A product with the matrix would spread one infinite element over the whole axis.
    taps = int(np.count_nonzero(matrix, axis=0).max())
    sources = np.argsort(matrix.T == 0, axis=1, kind="stable")[:, :taps]
    shares = np.take_along_axis(matrix.T, sources, 1)
    sources = np.where(shares == 0, sources[:, :1], sources)
    picked = x.apply("Gather", x.builder.constant(sources, "int64"), axis=axis)
    if taps > 1:
        factors = shares.reshape(count, taps, *[1] * (x.rank - axis - 1))
        picked = (picked * x.builder.constant(factors, x.dtype)).sum([axis + 1])
    return without_axes(picked, (axis + 1,))


def _adaptive_average_pool(call: AtenCall, x: Tensor, sizes: Ints) -> Tensor:
    axes = range(x.rank - len(sizes), x.rank)
    if all(size == 1 for size in sizes):
        return x.mean(axes)
    for axis, size in zip(axes, sizes, strict=True):
        x = _resampled(x, axis, partial(torch.adaptive_avg_pool1d, output_size=size))
    return x


def _adaptive_max_pool(call: AtenCall, x: Tensor, sizes: Ints) -> list[Tensor]:
    spatial = x.shape[x.rank - len(sizes) :]
    kernel: Any = [old // new for old, new in zip(spatial, sizes, strict=True)]
    if all(size == 1 for size in sizes) and not all(isinstance(n, int) for n in kernel):
        return [x.max(range(x.rank - len(sizes), x.rank))]
    if any(n * new != old for n, new, old in zip(kernel, sizes, spatial, strict=True)):
        return NotImplemented
    return [_batched(_max_pool, len(sizes))(call, x, kernel, kernel, [0], [1], False)]


def _upsample(mode: str) -> Callable[..., Tensor]:
    def convert(call: AtenCall, x: Tensor, sizes: Ints | None, *rest: Any) -> Tensor:
        corners, factors = rest[0] if len(rest) == 2 else None, rest[-1]
        for index in range(x.rank - 2):
            how = {"size": (1, sizes[index])} if sizes else {"scale_factor": (1, factors[index])}

            def resize(eye: torch.Tensor, how: dict[str, Any] = how) -> torch.Tensor:
                rows = eye[:, :, None]
                resized = torch.nn.functional.interpolate(
                    rows, mode=mode, align_corners=corners, **how
                )
                return resized[:, :, 0]

            x = _resampled(x, index + 2, resize)
        return x

    return convert


CONVERTERS: Converters = {
    **{
        name: convert
        for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1)
        for name, convert in {
            f"_adaptive_avg_pool{rank}d": _adaptive_average_pool,
            f"_upsample_nearest_exact{rank}d.vec": _upsample("nearest-exact"),
            f"adaptive_avg_pool{rank}d": _adaptive_average_pool,
            f"adaptive_max_pool{rank}d": _adaptive_max_pool,
            f"avg_pool{rank}d": _batched(_average_pool, rank),
            f"conv{rank}d": _batched(_conv, rank),
            f"conv_transpose{rank}d": _batched(_conv_transpose, rank),
            f"max_pool{rank}d": _batched(_max_pool, rank),
            f"max_pool{rank}d_with_indices": lambda *given, rank=rank: [
                _batched(_max_pool, rank)(*given)
            ],
            f"upsample_{linear}{rank}d.vec": _upsample("bilinear"),
            f"upsample_nearest{rank}d.vec": _upsample("nearest"),
        }.items()
    },
    "convolution": _convolution,
    "upsample_bicubic2d.vec": _upsample("bicubic"),
}
