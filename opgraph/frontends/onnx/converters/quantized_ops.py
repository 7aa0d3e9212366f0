"""Converters for quantised models, in ONNX's operators and in onnxruntime's.

A quantised weight stays as small on the devices as it is in the file, and is turned into floats
anew in each step. Scales and zero points are split along with it, and are never trained.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.converters.window_ops import convolved
from opgraph.frontends.onnx.file import PACKED, compute_dtype
from opgraph.ir.dims import Dim, divide
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require, with_dim, wrap_axis
from opgraph.ops.views import as_matrices


def unpacked(packed: Tensor, bits: int, count: Dim, signed: bool = False) -> Tensor:
    """The first `count` numbers of `bits` bits along the last axis."""
    if bits < 8:
        fields = packed.apply("UnpackBits", bits=bits, signed=signed)
        packed = fields.reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return _first(packed, -1, count)


def _first(x: Tensor, axis: int, count: Dim) -> Tensor:
    return x if x.shape[axis] == count else x.apply("Slice", axis=axis, start=0, count=count)


def _parameter(call: OnnxNode, index: int) -> Tensor | None:
    tensor = call.optional(index)
    return tensor and call.builder.frozen(tensor)


def _by_blocks(
    x: Tensor, axis: int, block: int, function: Callable[..., Tensor], *parameters: Tensor | None
) -> Tensor:
    """`function` of `x` and its parameters: one for all of it, one for each element along `axis`,
    or one for each `block` of elements along it."""
    if all(each is None or each.value.size == 1 for each in parameters):
        return function(x, *(each and each.reshape(()) for each in parameters))
    axis = wrap_axis(axis, x.rank)
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if not block:
        shape = (size, *[1] * len(after))
        return function(
            x,
            *(each and each.reshape(shape if each.value.size != 1 else ()) for each in parameters),
        )
    wanted = with_dim(x.shape, axis, blocks := (size + block - 1) // block)
    fits = all(each is None or each.shape == wanted for each in parameters)
    require(fits, f"its scales and zero points do not fit blocks of {block} along axis {axis}.")
    if divide(size, block) is None:  # The last block is short.
        owners = x.builder.apply("Range", shape=(size,)) / block
        return function(x, *(e and e.apply("Gather", owners, axis=axis) for e in parameters))
    spaced = (each and each.reshape((*before, blocks, 1, *after)) for each in parameters)
    return function(x.reshape((*before, blocks, block, *after)), *spaced).reshape(x.shape)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    values = x.cast(scale.dtype)
    return (values - zero.cast(scale.dtype) if zero else values) * scale


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: np.dtype, bits: int) -> Tensor:
    """Halves round to even, and results saturate."""
    low = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
    steps = (x.cast(scale.dtype) / scale).apply("Round")
    steps = steps + zero.cast(scale.dtype) if zero else steps
    return steps.apply("Max", low).apply("Min", low + 2**bits - 1).cast(dtype)


def _dequantize(call: OnnxNode) -> Tensor:
    blocks = call.attr("axis", 1), call.attr("block_size", 0)
    y = _by_blocks(call[0], *blocks, _dequantized, _parameter(call, 1), call.optional(2))
    return y.cast(compute_dtype(code, "its result")) if (code := call.attr("output_dtype")) else y


def _quantize(call: OnnxNode) -> Tensor:
    zero, code = call.optional(2), call.attr("output_dtype")
    if zero:
        dtype, bits = zero.dtype, call.scope.bits(zero)
    elif code in PACKED:
        dtype, bits = PACKED[code]
    else:
        dtype = compute_dtype(code, "its result") if code else np.dtype("uint8")
        bits = 8 * dtype.itemsize
    require(dtype.kind in "iu", "it makes only integers.")
    blocks = call.attr("axis", 1), call.attr("block_size", 0)
    quantized = partial(_quantized, dtype=dtype, bits=bits)
    return _by_blocks(call[0], *blocks, quantized, _parameter(call, 1), zero)


def _dynamically_quantized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """No gradient passes the rounding, and so none may pass the scale."""
    x, byte = x.apply("Detach"), np.dtype("uint8")
    low, high = x.apply("ReduceMin").apply("Min", 0), x.max().apply("Max", 0)
    width = (high - low).reshape(())
    scale = width.apply("Equal", 0).apply("Where", 1, width / 255)
    zero = _quantized(-low.reshape(()), scale, None, byte, 8)
    return _quantized(x, scale, zero, byte, 8), scale, zero


def _per_row(parameter: Tensor) -> Tensor:
    return parameter.reshape((*parameter.shape, 1)) if parameter.rank == 1 else parameter


def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        left_zero = _per_row(a_zero or a.builder.constant(0, a.dtype))
        right_zero = b_zero or a.builder.constant(0, b.dtype)
        return left.apply("IntegerMatMul", right, left_zero, right_zero)

    return as_matrices(multiply, a, b)


def scaled(product: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None) -> Tensor:
    a_scale, b_scale = (x.reshape(()) if x.value.size == 1 else x for x in (a_scale, b_scale))
    y = product.cast(a_scale.dtype) * (_per_row(a_scale) * b_scale)
    return y + bias if bias else y


def _requantized(call: OnnxNode, y: Tensor) -> Tensor:
    scale, zero = call.builder.frozen(call[6]), call[7]
    return _quantized(y, _per_row(scale), _per_row(zero), zero.dtype, 8 * zero.dtype.itemsize)


def _q_linear_matmul(call: OnnxNode) -> Tensor:
    product = integer_product(call[0], call[3], call[2], call[5])
    scales = (call.builder.frozen(call[index]) for index in (1, 4))
    return _requantized(call, scaled(product, *scales))


def _integer_conv(
    call: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None
) -> Tensor:
    """In float64, which is exact for these sums."""
    image, weight = x.cast("float64"), w.cast("float64")
    if x_zero:
        image = image - x_zero.reshape(()).cast("float64")
    if w_zero:
        weight = weight - w_zero.reshape((-1, *[1] * (w.rank - 1))).cast("float64")
    return convolved(call, image, weight).cast("int32")


def _q_linear_conv(call: OnnxNode) -> Tensor:
    y = _integer_conv(call, call[0], call[3], call[2], call[5])
    x_scale, w_scale = (call.builder.frozen(call[index]) for index in (1, 4))
    per_channel = (-1, *[1] * (y.rank - 2))
    y = y + call[8].reshape(per_channel) if call.optional(8) else y
    return _requantized(call, scaled(y, x_scale, w_scale.reshape(per_channel)))


def _matmul_integer_to_float(call: OnnxNode) -> Tensor:
    product = integer_product(call[0], call[1], call.optional(4), call.optional(5))
    a_scale, b_scale = (call.builder.frozen(call[index]) for index in (2, 3))
    return scaled(product, a_scale, b_scale, call.optional(6))


def _dynamic_product(x: Tensor, w: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    a, a_scale, a_zero = _dynamically_quantized(x)
    return scaled(integer_product(a, w, a_zero, zero), a_scale, scale)


def _dynamic_quantize_matmul(call: OnnxNode) -> Tensor:
    y = _dynamic_product(call[0], call[1], call.builder.frozen(call[2]), call.optional(3))
    return y + call[4] if call.optional(4) else y


def _matmul_n_bits(call: OnnxNode) -> Tensor:
    """The weight is [columns, blocks, bytes]. It is multiplied in float32, whatever lower
    `accuracy_level` the node would allow."""
    inner, columns, block, bits = (call.attr(name, 4) for name in ("K", "N", "block_size", "bits"))
    require(bits in (2, 4, 8), "it needs 2, 4 or 8 bits.")
    require(not call.attr("weight_prepacked"), "its weight is packed for one kind of GPU.")
    blocks, x = -(-inner // block), call[0]
    values = unpacked(call[1].reshape((columns, blocks, block * bits // 8)), bits, block)
    zero = _parameter(call, 3) or call.builder.constant(2 ** (bits - 1), x.dtype)
    if not zero.value.is_float:
        zero = unpacked(zero.reshape((columns, -1)), bits, blocks)
    scale = call.builder.frozen(call[2]).reshape((columns, blocks, 1))
    zero = zero.reshape(scale.shape) if zero.rank else zero
    if groups := call.optional(4):  # It names the block whose scale each row has.
        values = _first(values.reshape((columns, blocks * block, 1)), 1, groups.shape[0])
        scale, zero = (e.apply("Gather", groups, axis=1) if e.rank else e for e in (scale, zero))
    w = _first(_dequantized(values, scale, zero).reshape((columns, -1)), 1, inner)
    rows = x.reshape((1, inner)) if x.rank == 1 else x
    y = rows.apply("MatMul", w, transpose_b=True).reshape((*x.shape[:-1], columns))
    return y + call[5] if call.optional(5) else y


def _gather_block_quantized(call: OnnxNode) -> Tensor:
    """Only the rows that are looked up are turned into floats."""
    table, index, scale, zero = call[0], call[1], call.builder.frozen(call[2]), call.optional(3)
    axis, along = (
        wrap_axis(call.attr(*each), table.rank)
        for each in (("gather_axis", 0), ("quantize_axis", 1))
    )
    require(axis != along, "it cannot look up along the axis of its blocks.")
    in_bytes, bits = call.scope.bits(table) == 8, call.attr("bits", 4)
    values, scale = (each.apply("Gather", index, axis=axis) for each in (table, scale))
    zero = zero and zero.apply("Gather", index, axis=axis)
    if in_bytes:
        values = unpacked(values, bits, values.shape[-1] * (8 // bits))
        middle = call.builder.constant(2 ** (bits - 1), "uint8").expand(scale.shape)
        zero = unpacked(zero, bits, scale.shape[-1]) if zero else middle
    along += index.rank - 1 if along > axis else 0
    return _by_blocks(values, along, call.attr("block_size", 128), _dequantized, scale, zero)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "ConvInteger": lambda c: _integer_conv(c, c[0], c[1], c.optional(2), c.optional(3)),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda call: _dynamically_quantized(call[0]),
    "MatMulInteger": lambda c: integer_product(c[0], c[1], c.optional(2), c.optional(3)),
    "QLinearConv": _q_linear_conv,
    "QLinearMatMul": _q_linear_matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.QuantizeLinear": _quantize,
}
