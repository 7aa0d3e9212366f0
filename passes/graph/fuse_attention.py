"""Replaces attention that is written out with the Attention operator, which stores no scores.

The pass runs before autodiff. It also recovers the structure of the masks, so that causality and a
window become attributes, padding becomes a [batch, keys] operand, and the nodes that built a
[queries, keys] mask are left as dead code.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from opgraph.build.rewrite import Replacement, Rewriter, rewrite
from opgraph.ir.dims import Dim, Shape
from opgraph.ir.graph import Graph, Node
from opgraph.ir.tensor import Tensor
from opgraph.names import matching
from opgraph.training.step import Training
from passes.graph.attention.masks import Masks
from passes.graph.attention.pattern import WrittenOut, find_attention
from passes.graph.attention.scores import NotFusable, ScoreChanges
from passes.graph.attention.views import distinct_heads, reshaped, unscaled
from passes.graph.clean_up import clean_up

_STRIPES = 16
"""A causal attention's queries are split within each of this many runs. The busiest device then has
at most a sixteenth more than the average work, instead of nearly twice as much."""
_STRIPED_FROM = 32768
"""Queries. The runs are one more factor of every activation, which slows the solver down, and
shorter sequences are rarely split inside attention."""


def fuse_attention(
    model: Graph, training: Training | None = None, pinned: Collection[str] = ()
) -> Graph:
    """`pinned` names the nodes that must stay. If fusing would remove one, nothing is fused."""
    masks: list[Masks] = []
    fused = []

    def fuse(b: Rewriter, node: Node) -> Replacement:
        if not (found := find_attention(b, node)):
            return None
        if not masks:
            masks.append(Masks(b, _trained(model, training)))
        with b.naming("", found.softmax.origin):
            try:
                fused.append(_attention(masks[0], found))
            except NotFusable:
                return None
        return fused[-1]

    graph = rewrite(model, fuse)
    if not fused:
        return model
    graph = clean_up(graph)
    removed = {node.name for node in model.nodes} - {node.name for node in graph.nodes}
    return model if any(name.partition(".grad")[0] in removed for name in pinned) else graph


def _trained(model: Graph, training: Training | None) -> set[str]:
    """The weights that get a gradient. A table of ones that is only compared with 0 does not."""
    if training is None:
        return set()
    reached = {value.name for value in model.outputs.values() if value.is_float}
    for node in reversed(model.nodes):
        if any(value.name in reached for value in node.outputs):
            reached.update(value.name for value in node.inputs if value.is_float)
    names = [name for name, weight in model.weights.items() if weight.trainable and name in reached]
    return set(names).difference(*(matching(names, pattern) for pattern in training.freeze))


def _in_heads(x: Tensor, transposed: bool, node: Node, scores: Shape) -> Tensor:
    """An operand of a MatMul as [batch, heads, positions, size]."""
    if transposed:
        x = x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])
    matrix = x.shape[-2:]
    return x.expand((*node.outputs[0].shape[:-2], *matrix)).reshape((*scores[:2], *matrix))


def is_striped(queries: Dim) -> bool:
    """Whether causal attention over this many queries is split in runs, to balance it."""
    return isinstance(queries, int) and queries >= _STRIPED_FROM and queries % _STRIPES == 0


def _nan_if_nothing_is_seen(logsumexp: Tensor) -> Tensor:
    """A factor for each query. The operator gives zeros where a plain softmax gives NaNs."""
    nan, one = (logsumexp.builder.constant(x, logsumexp.dtype) for x in (math.nan, 1.0))
    factor = logsumexp.apply("Equal", -math.inf).apply("Where", nan, one)
    return factor.reshape((*factor.shape, 1))


def _attention(masks: Masks, found: WrittenOut) -> Tensor:
    b, product, mixing = masks.b, found.product, found.mixing
    shape = found.scores_shape(b)
    changes = ScoreChanges(masks, shape, found.steps)
    extras, attrs = changes.masking()
    (q, q_scale), (k, k_scale) = (unscaled(b, x) for x in b.tensors(product.inputs))
    q = _in_heads(q, product.attrs["transpose_a"], product, shape)
    k = _in_heads(k, not product.attrs["transpose_b"], product, shape)
    v = _in_heads(Tensor(b, mixing.inputs[1]), mixing.attrs["transpose_b"], mixing, shape)
    for factor in changes.factors:
        q = q * factor
    shared_k, shared_v = distinct_heads(b, k), distinct_heads(b, v)
    if shared_k.shape[1] == shared_v.shape[1]:
        k, v = shared_k, shared_v
    if found.dropout and found.dropout.attrs["ratio"]:
        _, rows, columns = b.tensors(found.dropout.inputs)
        rows = reshaped(rows, found.dropout.outputs[0].shape, shape).expand((*shape[:3], 1))
        extras |= {"row_seeds": rows, "column_seeds": columns}
        attrs["dropout"] = found.dropout.attrs["ratio"]
    if attrs.get("causal") and not attrs["window"] and is_striped(shape[2]):
        attrs["stripes"] = _STRIPES
    scale = changes.scale * q_scale * k_scale
    y, logsumexp = q.apply(
        "Attention", k, v, *extras.values(), operands=extras, scale=scale, **attrs
    )
    if not found.has_guard and changes.may_hide_a_row():
        y = y * _nan_if_nothing_is_seen(logsumexp).cast(y.dtype)
    return y.reshape(mixing.outputs[0].shape)
