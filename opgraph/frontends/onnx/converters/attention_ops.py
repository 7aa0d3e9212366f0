"""Converters for Attention and RotaryEmbedding. Both work on [batch, heads, sequence, size]."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.ir.dims import Dim
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.views import repeated_heads

_SWAP_HEADS = (0, 2, 1, 3)


def in_heads(x: Tensor, heads: Dim) -> Tensor:
    return x if x.rank == 4 else x.reshape((*x.shape[:2], heads, -1)).transpose(_SWAP_HEADS)


def without_heads(y: Tensor) -> Tensor:
    batch, heads, length, size = y.shape
    return y.transpose(_SWAP_HEADS).reshape((batch, length, heads * size))


def _in_heads(call: OnnxNode, index: int, count: str) -> Tensor:
    fits = call[index].rank == 4 or (call[index].rank == 3 and call.attr(count))
    require(fits, f"input {index} needs rank 4, or 3 with {count}.")
    return in_heads(call[index], call.attr(count))


def _like_first_input(call: OnnxNode, y: Tensor) -> Tensor:
    return y if call[0].rank == 4 else without_heads(y)


def _conditions(call: OnnxNode, queries: Dim, keys: Dim) -> Iterator[Tensor]:
    """What a query's and a key's positions must satisfy for the one to see the other."""
    past, lengths = call.optional(4), call.optional(6)
    key = call.builder.apply("Range", shape=(keys,))
    query = call.builder.apply("Range", shape=(queries,), start=past.shape[2] if past else 0)
    query = query.reshape((queries, 1))
    if lengths:
        lengths = lengths.reshape((-1, 1, 1, 1))
        query = query + (lengths - queries)
        yield key.apply("Less", lengths)
    if call.attr("is_causal"):
        yield key.apply("LessOrEqual", query)
    if (left := call.attr("left_window_size", -1)) >= 0:
        yield key.apply("GreaterOrEqual", query - left)
    if (right := call.attr("right_window_size", -1)) >= 0:
        yield key.apply("LessOrEqual", query + right)


def _biases(call: OnnxNode, queries: Dim, keys: Dim) -> Iterator[Tensor]:
    zero, never = (call.builder.constant(value, call[0].dtype) for value in (0, -math.inf))
    if mask := call.optional(3):
        bias = mask.apply("Where", zero, never) if mask.dtype == bool else mask.cast(zero.dtype)
        # Opset 23 broadcasts a mask with one column. From 24 on, a short mask hides the last keys.
        broadcasts = not bias.rank or (call.opset < 24 and call.builder.equal(bias.shape[-1], 1))
        if not broadcasts and not call.builder.equal(bias.shape[-1], keys):
            rest = never.expand((*bias.shape[:-1], keys - bias.shape[-1]))
            bias = bias.apply("Concat", rest, axis=-1)
        yield bias
    for visible in _conditions(call, queries, keys):
        yield visible.apply("Where", zero, never)


def attention_scores(call: OnnxNode, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The scaled products of queries and keys, before and after the node's `softcap`."""
    scale = call.attr("scale") or call.builder.constant(q.shape[3], q.dtype).apply("Pow", -0.5)
    scores = (q * scale).apply("MatMul", repeated_heads(k, q.shape[1]), transpose_b=True)
    cap = call.attr("softcap", 0)
    return scores, (scores / cap).apply("Tanh") * cap if cap > 0 else scores


def _attention(call: OnnxNode) -> list[Tensor]:
    q = _in_heads(call, 0, "q_num_heads")
    k, v = (_in_heads(call, index, "kv_num_heads") for index in (1, 2))
    if call.optional(4) or call.optional(5):
        k, v = call[4].apply("Concat", k, axis=2), call[5].apply("Concat", v, axis=2)
    (_, heads, queries, _), (scores, capped) = q.shape, attention_scores(call, q, k)
    biases = list(_biases(call, queries, k.shape[2]))
    bias = reduce(Tensor.__add__, biases) if biases else None
    biased = capped + bias if bias else capped
    weights = biased.apply("Softmax")
    if bias and (call.optional(3) or call.optional(6) or call.attr("left_window_size", -1) >= 0):
        # A query that sees no key gives zeros. The bias decides that, so other NaNs stay.
        sees_no_key = (bias.max([-1]) if bias.rank else bias).apply("Equal", -math.inf)
        if (known := call.builder.known(sees_no_key)) is None or known.any():
            weights = sees_no_key.apply("Where", 0, weights)
    y = weights @ repeated_heads(v, heads).cast(q.dtype)
    shown = (scores, capped, biased, weights)[call.attr("qk_matmul_output_mode", 0)]
    return [_like_first_input(call, y), k, v, shown]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool | int) -> Tensor:
    """Turn pairs of elements by the angles, which are [batch, sequence, pairs]. The elements of a
    head beyond those pairs stay as they are."""
    (batch, length, half), rest = cos.shape, []
    if 2 * half != x.shape[3]:
        x, *rest = x.apply("Split", axis=3, sizes=(2 * half, x.shape[3] - 2 * half))
    axis, pair, angle = (-1, (half, 2), (half, 1)) if interleaved else (-2, (2, half), (1, half))
    a, b = x.reshape((*x.shape[:3], *pair)).apply("Split", axis=axis, sizes=(1, 1))
    cos, sin = (table.reshape((batch, 1, length, *angle)) for table in (cos, sin))
    y = (a * cos - b * sin).apply("Concat", a * sin + b * cos, axis=axis).reshape(x.shape)
    return y.apply("Concat", *rest, axis=3) if rest else y


def _rotary_embedding(call: OnnxNode) -> Tensor:
    """Its tables are not trained."""
    x, positions = _in_heads(call, 0, "num_heads"), call.optional(3)
    tables = (call.builder.frozen(call[index]) for index in (1, 2))
    cos, sin = (table.apply("Gather", positions) if positions else table for table in tables)
    turned = call.attr("rotary_embedding_dim") or x.shape[3]
    require(turned == 2 * cos.shape[-1], f"its tables do not have an angle for {turned} elements.")
    return _like_first_input(call, rotated(x, cos, sin, call.attr("interleaved")))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
