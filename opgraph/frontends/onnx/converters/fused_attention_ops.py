"""Converters for onnxruntime's attention operators. All work on [batch, heads, sequence, size].

They write attention out, as the reference runs it. The `fuse-attention` pass then turns that into
the Attention operator, so the check of each plan covers the fusion too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from opgraph.errors import ModelError
from opgraph.frontends.onnx.converters.attention_ops import (
    attention_scores,
    in_heads,
    rotated,
    without_heads,
)
from opgraph.frontends.onnx.converters.node import OnnxNode
from opgraph.frontends.onnx.converters.norm_ops import root_mean_square_norm
from opgraph.frontends.onnx.converters.quantized_ops import integer_product, scaled
from opgraph.frontends.onnx.converters.sequence_ops import item, stacked
from opgraph.ir.dims import Dim, evaluate
from opgraph.ir.tensor import Tensor
from opgraph.ops.shapes import require
from opgraph.ops.views import repeated_heads


def _refuse(call: OnnxNode, inputs: dict[int, str], *attributes: str) -> None:
    for index, name in inputs.items():
        require(not call.optional(index), f"its input {name} is not supported.")
    for name in attributes:
        require(not call.attr(name), f"its attribute {name} is not supported.")


def _positions(call: OnnxNode, count: Dim, start: Dim = 0) -> Tensor:
    return call.builder.apply("Range", shape=(count,), start=start)


def _hidden(visible: Tensor, like: Tensor, fill: float = -math.inf) -> Tensor:
    return visible.apply("Where", like.builder.constant(0, like.dtype), fill)


class _Attended(NamedTuple):
    result: Tensor
    scores: Tensor
    """With the biases and masks added."""
    weights: Tensor


def _attended(
    call: OnnxNode, q: Tensor, k: Tensor, v: Tensor, biases: Iterable[Tensor], sink: Any = None
) -> _Attended:
    """A `sink` is the score of one more key, whose value is zero."""
    _, scores = attention_scores(call, q, k)
    for bias in biases:
        scores = scores + bias
    if sink:
        extended = scores.apply("Concat", sink.expand((*scores.shape[:3], 1)), axis=3)
        weights = extended.apply("Softmax").apply("Slice", axis=3, start=0, count=k.shape[2])
    else:
        weights = scores.apply("Softmax")
    return _Attended(without_heads(weights @ repeated_heads(v, q.shape[1])), scores, weights)


def _unmasked(call: OnnxNode, mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """A mask has a flag for each key or pair, or else each row's end, and perhaps its start."""
    if mask.rank > 1:
        require(mask.rank < 4, "a mask of rank 4 is not supported.")
        shape = (mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1])
        return mask.apply("Greater", 0).reshape(shape)
    require(mask.shape[0] in (batch, 2 * batch), "a packed mask is not supported.")
    bounds = mask.cast("int64").reshape((mask.shape[0] // batch, batch, 1, 1, 1))
    visible = _positions(call, keys).apply("Less", item(bounds, 0, 0))
    if bounds.shape[0] == 1:
        return visible
    return visible.apply("And", _positions(call, keys).apply("GreaterOrEqual", item(bounds, 0, 1)))


def _biases(
    call: OnnxNode, q: Tensor, keys: Dim, past: Dim, mask: Tensor | None
) -> Iterator[Tensor]:
    """Those of Attention and MultiHeadAttention."""
    batch, _, queries, _ = q.shape
    if mask:
        fill = call.attr("mask_filter_value", -10000.0)
        yield _hidden(_unmasked(call, mask, batch, keys), q, fill)
    if call.attr("unidirectional") and queries != 1:
        query = _positions(call, queries, past).reshape((queries, 1))
        if keys != past + queries:  # In onnxruntime, the last query sees every key even so.
            query = query.apply("Equal", past + queries - 1).apply("Where", keys, query)
        yield _hidden(_positions(call, keys).apply("LessOrEqual", query), q)


def _self_attention(
    call: OnnxNode, joined: Tensor, mask: Tensor | None, past: Tensor | None, *biases: Tensor
) -> list[Tensor]:
    """`joined` holds the queries, keys and values side by side."""
    _refuse(call, {}, "do_rotary", "past_present_share_buffer")
    sizes = call.attr("qkv_hidden_sizes") or [joined.shape[2] // 3] * 3
    parts = joined.apply("Split", axis=2, sizes=sizes)
    q, k, v = (in_heads(x, call.attr("num_heads")) for x in parts)
    if past:
        k, v = (item(past, 0, index).apply("Concat", x, axis=2) for index, x in enumerate((k, v)))
    masks = _biases(call, q, k.shape[2], past.shape[3] if past else 0, mask)
    y = _attended(call, q, k, v, [*biases, *masks]).result
    return [y, stacked([k, v], 0)] if call.wants(1) else [y]


def _attention(call: OnnxNode) -> list[Tensor]:
    _refuse(call, {6: "past_sequence_length"})
    joined = call[0] @ call[1] + call[2] if call.optional(2) else call[0] @ call[1]
    return _self_attention(call, joined, call.optional(3), call.optional(4), *call.given(5))


def _quantized_attention(call: OnnxNode) -> list[Tensor]:
    product = integer_product(call[0], call[1], call.optional(6), call.optional(7))
    joined = scaled(product, call.builder.frozen(call[3]), call.builder.frozen(call[4]), call[2])
    return _self_attention(call, joined, call.optional(5), call.optional(8))


def _projections(call: OnnxNode) -> list[Tensor]:
    """MultiHeadAttention's queries, keys and values, of which several may be in one tensor."""
    heads, q, k = call.attr("num_heads"), call[0], call.optional(1)
    if q.rank == 5 or (k and k.rank == 5):
        packed = k or q
        count = packed.shape[3]
        assert isinstance(count, int)
        parts = [item(packed, 3, n).reshape((*packed.shape[:2], -1)) for n in range(count)]
        parts = [q, *parts] if k else parts
    else:
        parts = [q, call[1], call[2]]
    if bias := call.optional(3):
        sizes = (parts[0].shape[2], parts[0].shape[2], bias.shape[0] - 2 * parts[0].shape[2])
        pairs = zip(parts, bias.apply("Split", axis=0, sizes=sizes), strict=True)
        parts = [x + own if x.rank == 3 else x for x, own in pairs]  # A cache has its bias already.
    return [in_heads(x, heads) for x in parts]


def _multi_head_attention(call: OnnxNode) -> list[Tensor]:
    _refuse(call, {8: "past_sequence_length", 9: "cache_indirection"})
    (q, k, v), past = _projections(call), call.optional(6)
    if past:
        k, v = past.apply("Concat", k, axis=2), call[7].apply("Concat", v, axis=2)
    masks = _biases(call, q, k.shape[2], past.shape[2] if past else 0, call.optional(4))
    attended = _attended(call, q, k, v, [*call.given(5), *masks])
    return [attended.result, k, v, attended.scores]


def _turned(call: OnnxNode, x: Tensor, tables: int, positions: Tensor, interleaved: int) -> Tensor:
    """`tables` is the number of the input that holds the cosines. The sines follow."""
    cos, sin = (
        call.builder.frozen(call[n]).apply("Gather", positions) for n in (tables, tables + 1)
    )
    return rotated(x, cos, sin, interleaved)


def _rotary_embedding(call: OnnxNode) -> Tensor:
    _refuse(call, {}, "is_packed_batching")
    x, positions, turned = call[0], call[1], call.attr("rotary_embedding_dim")
    require(not turned or turned == 2 * call[2].shape[1], "its tables do not fit its angles.")
    heads = in_heads(x, call.attr("num_heads") or x.shape[-1] // (2 * call[2].shape[1]))
    if positions.rank < 2:  # It is the first one.
        positions = (_positions(call, heads.shape[2]) + positions).reshape((1, heads.shape[2]))
    y = _turned(call, heads, 2, positions, call.attr("interleaved"))
    return y if x.rank == 4 else without_heads(y)


def _cache_length(call: OnnxNode, past: Dim, queries: Dim) -> Dim:
    """That of the new cache: the total length, unless the old one has room to spare."""
    b, flag = call.builder, call.scope.flag(call[6])
    if flag is None:
        total = call.number(6, "total length")
        return past if b.at_most(total, past) else total
    if b.at_most(flag, past):
        return past
    if b.equal(flag, past + queries):
        return past + queries
    b.equal(flag, total := evaluate(flag, b.sizes))
    return total


def _appended(call: OnnxNode, past: Tensor, new: Tensor, starts: Tensor, length: Dim) -> Tensor:
    """A cache of this length, with each row's new entries from its own start on, and then zeros."""
    (batch, _, old, _), added = past.shape, new.shape[2]
    places = _positions(call, length)
    index = places.apply("Less", starts).apply("Where", places, places - starts + old)
    joined = past.apply("Concat", new, axis=2).transpose((0, 2, 1, 3))
    rows = index.apply("Min", old + added - 1).reshape((batch, length, 1))
    cache = joined.apply("GatherND", rows, batch_dims=1).transpose((0, 2, 1, 3))
    return (
        places.apply("Less", starts + added).reshape((batch, 1, length, 1)).apply("Where", cache, 0)
    )


def _grouped_projections(call: OnnxNode) -> list[Tensor]:
    counts = call.attr("num_heads"), call.attr("kv_num_heads"), call.attr("kv_num_heads")
    if call.optional(1):
        parts = [call[0], call[1], call[2]]
    else:
        size = call[0].shape[2] // sum(counts)
        parts = call[0].apply("Split", axis=2, sizes=[count * size for count in counts])
    parts = list(map(in_heads, parts, counts))
    for index, name in enumerate("qk"):
        if scale := call.optional(14 + index):
            epsilon = call.attr(f"{name}_norm_epsilon", call.attr("qk_norm_epsilon", 1e-6))
            parts[index] = root_mean_square_norm(parts[index], scale, -1, epsilon)[0]
    return parts


def _with_keys(bias: Tensor, keys: Dim) -> Tensor:
    """A bias has no columns for the spare room of a cache."""
    if bias.shape[3] == keys:
        return bias
    return bias.apply("Unslice", axis=3, start=0, size=keys, step=1)


def _group_query_attention(call: OnnxNode) -> list[Tensor]:
    """Each row has its own length, which is data. A prompt's rows may be padded at the end."""
    unsupported = {12: "k_scale", 13: "v_scale", 16: "query_seqlens"}
    _refuse(call, unsupported, "kv_cache_bit_width", "sliding_window_cache")
    kinds = {call.attr(f"{name}_quant_type", "NONE").upper() for name in "kv"}
    require(kinds == {"NONE"}, "a quantised cache is not supported.")
    (q, k, v), past = _grouped_projections(call), call.optional(3)
    batch, _, queries, _ = q.shape
    if k.shape[2] != queries:
        raise ModelError("it needs as many new keys as queries.")
    totals = call[5].cast("int64").reshape((batch, 1)) + 1
    starts = (totals - queries).apply("Max", 0)
    query = _positions(call, queries).reshape((1, queries))
    has_past = past is not None and past.shape[2] != 0
    query = query + starts if has_past else query
    if call.attr("do_rotary"):
        positions, interleaved = call.optional(9) or query, call.attr("rotary_interleaved")
        q, k = (_turned(call, x, 7, positions, interleaved) for x in (q, k))
    if has_past:
        length = _cache_length(call, call[3].shape[2], queries)
        k, v = (_appended(call, call[n], x, starts, length) for n, x in ((3, k), (4, v)))
    key, query = _positions(call, k.shape[2]), query.reshape((query.shape[0], 1, queries, 1))
    visible = [key.apply("Less", totals.reshape((batch, 1, 1, 1)))]
    if call.attr("causal", 1):
        visible.append(key.apply("LessOrEqual", query))
    if (window := call.attr("local_window_size", -1)) >= 0:
        # A query that is padding still sees itself, so that its softmax is not NaN.
        visible[0] = visible[0].apply("Or", key.apply("Equal", query))
        visible.append(key.apply("Greater", query - window))
    biases = [_with_keys(bias, k.shape[2]) for bias in call.given(10)]
    biases += [_hidden(each, q) for each in visible]
    sink = call[11].reshape((-1, 1, 1)) if call.optional(11) else None
    if not sink and call.attr("smooth_softmax", 0) == 1:
        sink = call.builder.constant(0, q.dtype)
    attended = _attended(call, q, k, v, biases, sink)
    if not call.wants(3):
        return [attended.result, k, v]
    shown = attended.weights if call.attr("qk_output") == 2 else attention_scores(call, q, k)[0]
    total = call.scope.flag(call[6]) or call.number(6, "total length")
    require(call.builder.equal(total, k.shape[2]), "output_qk of a shared cache is not supported.")
    return [attended.result, k, v, shown]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QAttention": _quantized_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
