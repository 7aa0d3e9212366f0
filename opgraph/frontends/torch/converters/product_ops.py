"""Converters for matrix products and attention."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

from opgraph.frontends.torch.converters.call import AtenCall, Converters, along
from opgraph.frontends.torch.converters.norm_ops import zero_if_masked
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.views import as_matrices, repeated_heads, with_axis


def _matmul(call: AtenCall, a: Tensor, b: Tensor) -> Tensor:
    return as_matrices(Tensor.__matmul__, a, b)


def _linear(call: AtenCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.rank == 1 or weight.rank == 1:
        y = _matmul(call, x, weight.transpose(range(weight.rank)[::-1]))
    else:
        y = x.apply("MatMul", weight, transpose_b=True)
    return y if bias is None else y + bias


def _add_product(
    call: AtenCall, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    y = _matmul(call, a, b)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


def _bilinear(call: AtenCall, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pairs = with_axis(a, a.rank) * with_axis(b, b.rank - 1)
    flat = weight.reshape((weight.shape[0], -1))
    return _linear(call, pairs.reshape((*a.shape[:-1], flat.shape[1])), flat, bias)


def _grouped_product(
    call: AtenCall, x: Tensor, weights: Tensor, ends: Tensor, bias: None = None, *ignored: Any
) -> Tensor:
    """Rows that are sorted by expert, each times its expert's matrix. Any rows after the last
    expert's give zeros."""
    require((x.rank, weights.rank, bias) == (2, 3, None), "it needs rows and a stack of matrices.")
    rows, experts = along(call.positions(x.shape[0]), 0, 2), weights.shape[0]
    ids = ends.cast("int64").apply("LessOrEqual", rows).cast("int64").sum([1])
    products = x.apply("Dispatch", weights, ids.apply("Min", experts - 1))
    return ids.apply("Less", experts).apply("Where", products, 0)


def _of_experts(
    name: str, call: AtenCall, x: Tensor, weights: Tensor, ids: Tensor, transposed: bool
) -> Tensor:
    return x.apply(name, weights, ids, transposed=transposed)


def _as_bias(call: AtenCall, mask: Tensor) -> Tensor:
    if mask.dtype == bool:
        return mask.apply("Where", call.tensor(0), call.tensor(-math.inf))
    return call.tensor(mask)


def _attention(
    call: AtenCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Written out, so that the reference does not depend on the `fuse-attention` pass."""
    if enable_gqa:
        key, value = (repeated_heads(x, query.shape[-3]) for x in (key, value))
    scores = query.apply("MatMul", key, transpose_b=True)
    if scale != 1:
        scores *= call.tensor(query.shape[-1]).apply("Pow", -0.5) if scale is None else scale
    masks = [] if mask is None else [mask]
    if is_causal:
        queries, keys = map(call.positions, scores.shape[-2:])
        masks.append(keys.apply("LessOrEqual", along(queries, 0, 2)))
    if not masks:
        return call.builder.dropout(scores.apply("Softmax", axis=-1), dropout_p) @ value
    bias = reduce(Tensor.__add__, (_as_bias(call, each) for each in masks))
    weights = (scores + bias).apply("Softmax", axis=-1)
    if mask is not None:
        weights = zero_if_masked(weights, bias, -1)
    return call.builder.dropout(weights, dropout_p) @ value


CONVERTERS: Converters = {
    **dict.fromkeys(("bmm.default", "dot", "matmul", "mm.default", "mv"), _matmul),
    **dict.fromkeys(("addmm.default", "addmv", "baddbmm.default"), _add_product),
    **dict.fromkeys(("_grouped_mm", "transformers.grouped_mm_fallback"), _grouped_product),
    "bilinear": _bilinear,
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    "shardtune.combine": partial(_of_experts, "Combine"),
    "shardtune.dispatch": partial(_of_experts, "Dispatch"),
    "shardtune.pick_shares": lambda call, picks, tokens: picks.apply("PickShares", tokens),
}
