"""Converters for Attention and RotaryEmbedding. Both work on [batch, heads, sequence, size]."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from opgraph.frontends.onnx.node import OnnxNode
from opgraph.ir.dims import Dim, divide
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require

_SWAP_HEADS = (0, 2, 1, 3)


def _in_heads(call: OnnxNode, index: int, count: str) -> Tensor:
    x = call[index]
    if x.rank == 4:
        return x
    require(x.rank == 3 and call.attr(count), f"input {index} needs rank 4, or 3 with {count}.")
    return x.reshape((*x.shape[:2], call.attr(count), -1)).transpose(_SWAP_HEADS)


def _like_first_input(call: OnnxNode, y: Tensor) -> Tensor:
    return y if call[0].rank == 4 else y.transpose(_SWAP_HEADS).reshape((*call[0].shape[:2], -1))


def _repeated(x: Tensor, heads: Dim) -> Tensor:
    """Each key or value head, once for every query head of its group."""
    batch, groups, *rest = x.shape
    repeats = divide(heads, groups)
    require(repeats, f"{heads} query heads cannot share {groups} key and value heads.")
    spaced = x.reshape((batch, groups, 1, *rest))
    return spaced.expand((batch, groups, heads // groups, *rest)).reshape((batch, heads, *rest))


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


def _attention(call: OnnxNode) -> list[Tensor]:
    q = _in_heads(call, 0, "q_num_heads")
    k, v = (_in_heads(call, index, "kv_num_heads") for index in (1, 2))
    if call.optional(4) or call.optional(5):
        k, v = call[4].apply("Concat", k, axis=2), call[5].apply("Concat", v, axis=2)
    _, heads, queries, size = q.shape
    scale = call.attr("scale") or call.builder.constant(size, q.dtype).apply("Pow", -0.5)
    scores = capped = (q * scale).apply("MatMul", _repeated(k, heads), transpose_b=True)
    if (cap := call.attr("softcap", 0)) > 0:
        capped = (scores / cap).apply("Tanh") * cap
    biases = list(_biases(call, queries, k.shape[2]))
    bias = reduce(Tensor.__add__, biases) if biases else None
    biased = capped + bias if bias else capped
    weights = biased.apply("Softmax")
    if bias and (call.optional(3) or call.optional(6) or call.attr("left_window_size", -1) >= 0):
        # A query that sees no key gives zeros. The bias decides that, so other NaNs stay.
        sees_no_key = (bias.max([-1]) if bias.rank else bias).apply("Equal", -math.inf)
        if (known := call.builder.known(sees_no_key)) is None or known.any():
            weights = sees_no_key.apply("Where", 0, weights)
    y = weights @ _repeated(v, heads).cast(q.dtype)
    shown = (scores, capped, biased, weights)[call.attr("qk_matmul_output_mode", 0)]
    return [_like_first_input(call, y), k, v, shown]


def _angles(call: OnnxNode, index: int, pair_axis: int) -> Tensor:
    """A table's rows for each position, shaped to broadcast over heads. Tables are not trained."""
    table, positions = call.builder.frozen(call[index]), call.optional(3)
    rows = table.apply("Gather", positions) if positions else table
    batch, length, half = rows.shape
    return rows.reshape((batch, 1, length, *((half, 1) if pair_axis == -1 else (1, half))))


def _rotary_embedding(call: OnnxNode) -> Tensor:
    x, rest = _in_heads(call, 0, "num_heads"), []
    turned = call.attr("rotary_embedding_dim") or x.shape[3]
    if turned != x.shape[3]:
        x, *rest = x.apply("Split", axis=3, sizes=(turned, x.shape[3] - turned))
    axis = -1 if call.attr("interleaved") else -2
    pairs = x.reshape((*x.shape[:3], *((-1, 2) if axis == -1 else (2, -1))))
    a, b = pairs.apply("Split", axis=axis, sizes=(1, 1))
    cos, sin = _angles(call, 1, axis), _angles(call, 2, axis)
    y = (a * cos - b * sin).apply("Concat", a * sin + b * cos, axis=axis).reshape(x.shape)
    return _like_first_input(call, y.apply("Concat", *rest, axis=3) if rest else y)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
