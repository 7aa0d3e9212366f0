"""Attention as one operator, whose scores are never stored, and its gradient.

    Attention(q, k, v, *extras) -> (y, logsumexp)
    AttentionGrad(g, y, logsumexp, q, k, v, *extras) -> (of q, of k, of v[, of bias])

    y = dropout(softmax(hide(scale * q @ k.T + bias))) @ v

`q` is [batch, heads, queries, size], and `k` and `v` are [batch, key heads, keys, size]. As many
consecutive heads as it takes share one key head. `logsumexp` is [batch, heads, queries], in float32
or wider. The attribute `operands` names the extras that are given, in this order:

- `bias`: floats of rank 4 that broadcast to the scores, [batch, heads, queries, keys].
- `padding`: bools of shape [batch, keys], true for the keys that may be seen.
- `mask`: bools of rank 4 that broadcast to the scores, true for the pairs that may be seen.
- `row_seeds` [batch, heads, queries, 1] and `column_seeds` [keys]: those of the Dropout operator,
  given if the ratio `dropout` is above 0.

Query `i` has position `offset + i` among the keys: a past or a shard of the queries makes `offset`
positive. If `causal`, it sees no key after its position, and with a `window`, none that lies
`window` or more before it. So PyTorch's `is_causal` is `causal` with the other defaults.

Under a causal mask, the last part of the queries is the most work. To balance a split, the queries
may be seen as `stripes` runs of equal length, whose first positions are `stride` apart. A shard
then has its part of every run. `Band.runs` gives the positions in either case.

A row that sees no key gives zeros, and a logsumexp of minus infinity. But many models hide a score
with a very low finite number, and then such a row attends to the hidden keys. `fill` is that
number, and `masking` says whether it is added to the score (`add`), takes its place (`replace`), or
takes the product's place before the bias is added (`replace-product`).

With dropout, lowering adds the attribute `stream` or `resharded`, which only a GPU's kernels read.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgraph.ir.box import Box
from opgraph.ir.dims import Dim, Shape, concrete, divide, format_shape
from opgraph.ir.graph import Node, Type, Value
from opgraph.ir.tensor import Tensor
from opgraph.ops.attention_blocks import Band
from opgraph.ops.attention_kernels import LARGEST_FILL, attention, attention_gradient
from opgraph.ops.dropout import seeds
from opgraph.ops.elementwise import floating
from opgraph.ops.record import Data, Matrices, Operator, Sample, Work, touched_bytes
from opgraph.ops.rule import Labels, Rule
from opgraph.ops.shapes import require

EXTRAS = ("bias", "padding", "mask", "row_seeds", "column_seeds")
MASKINGS = ("add", "replace", "replace-product")


def _form(
    q: Value,
    *others: Value,
    operands: Sequence[str] = (),
    scale: float = 1.0,
    causal: bool = False,
    window: int = 0,
    offset: Dim = 0,
    stripes: int = 1,
    stride: Dim = 0,
    dropout: float = 0.0,
    fill: float = -math.inf,
    masking: str = "add",
) -> dict:
    require(q.rank == 4, "the queries need rank 4.")
    require(fill <= LARGEST_FILL, f"`fill` must be at most {LARGEST_FILL}.")
    require(masking in MASKINGS, f"`masking` must be one of {', '.join(MASKINGS)}.")
    require(window >= 0 and stripes >= 1, "`window` cannot be negative, nor `stripes` below 1.")
    require(0 <= dropout <= 1, "`dropout` must be between 0 and 1.")
    return {
        "operands": tuple(operands),
        "scale": float(scale),
        "causal": bool(causal),
        "window": window,
        "offset": offset,
        "stripes": stripes,
        "stride": (stride or q.shape[2] // stripes) if stripes > 1 else 0,
        "dropout": float(dropout),
        "fill": float(fill),
        "masking": masking,
    }


def _check_extras(extras: Mapping[str, Value], scores: Shape) -> None:
    batch, heads, queries, keys = scores
    exact = {
        "padding": Type(np.dtype(bool), (batch, keys)),
        "row_seeds": Type(np.dtype("int32"), (batch, heads, queries, 1)),
        "column_seeds": Type(np.dtype("int32"), (keys,)),
    }
    for name, value in extras.items():
        if name in exact:
            require(value.type == exact[name], f"`{name}` must be {exact[name]}.")
            continue
        fits = value.rank == 4 and all(
            size in (1, full) for size, full in zip(value.shape, scores, strict=True)
        )
        require(fits, f"`{name}` needs rank 4, and must broadcast to {format_shape(scores)}.")
        typed = value.is_float if name == "bias" else value.dtype == bool
        require(typed, "`bias` must hold floats, and `mask` bools.")


def _infer(
    q: Value, k: Value, v: Value, *extras: Value, operands: Sequence[str], **attrs: Any
) -> tuple[Type, Type]:
    require(q.rank == k.rank == v.rank == 4, "the queries, keys and values need rank 4.")
    batch, heads, queries, size = q.shape
    alike = k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (batch, size)
    require(alike, "the keys do not fit the queries or the values.")
    require(
        heads == 0 or divide(heads, k.shape[1]) is not None,
        f"{heads} heads cannot share {k.shape[1]} key heads.",
    )
    require(divide(queries, attrs["stripes"]) is not None, "`stripes` must divide the queries.")
    require(
        len(operands) == len(extras) and list(operands) == [n for n in EXTRAS if n in operands],
        f"`operands` must name the operands after the values, in the order {', '.join(EXTRAS)}.",
    )
    seeded = {name in operands for name in ("row_seeds", "column_seeds")}
    require(seeded == {attrs["dropout"] > 0}, "`dropout` and its two seeds go together.")
    _check_extras(dict(zip(operands, extras, strict=True)), (batch, heads, queries, k.shape[2]))
    dtype = floating(q, k, v)
    statistic = np.dtype("float64" if dtype == np.float64 else "float32")
    return Type(dtype, (batch, heads, queries, v.shape[3])), Type(statistic, q.shape[:3])


def _rule(
    q: Value, k: Value, v: Value, *extras: Value, operands: Sequence[str], stripes: int, **_: Any
) -> Rule:
    """A softmax needs all keys, so a split of the queries gathers the keys and the values."""
    positions = ("stripes", "queries") if stripes > 1 else "queries"
    scores = ["batch", ("key heads", "group"), positions, "keys"]

    def labels(name: str, value: Value) -> Labels:
        if name in ("padding", "column_seeds"):
            return ["batch", "keys"][-value.rank :]
        return [None if n == 1 else label for n, label in zip(value.shape, scores, strict=True)]

    rows, columns = [*scores[:3], None], ["batch", "key heads", "keys", None]
    return Rule(
        [rows, columns, columns, *map(labels, operands, extras)],
        [rows, scores[:3]],
        sizes={
            "group": divide(q.shape[1], k.shape[1]) or 0,
            "stripes": stripes,
            "queries": q.shape[2] // stripes,
        },
        whole=["stripes", "keys"],
        contiguous=["queries"],
    )


def _localize(attrs: Mapping[str, Any], inputs: Sequence[Box], outputs: Sequence[Box]) -> dict:
    """Both operators' first operand has the shape of the queries, in its first three sizes."""
    if not attrs["causal"] and not attrs["window"]:
        return {}
    box = inputs[0]
    start: Dim = 0
    first = sum(map(len, box.factors[:2]))
    for size, at in zip(box.factors[2], box.starts[first:], strict=False):
        start = start * size + at
    return {"offset": attrs["offset"] + start}


def _work(node: Node, inputs: Sequence[Value], products: tuple[int, int]) -> Work:
    """The work of the busiest shard. `products` counts those as wide as a key and as a value."""
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = (
        concrete(inputs[index].shape, {}) for index in (0, 2)
    )
    if not heads:
        return Work()
    band = Band.busiest(node.attrs, queries, keys)
    scores = batch * heads * band.pairs(queries, keys, heads // key_heads)
    flops = 2.0 * scores * (products[0] * size + products[1] * value_size)
    return Work(flops, touched_bytes(node))


def _gradient(
    g: Sequence[Tensor | None], y: Sequence[Tensor], *inputs: Tensor, **attrs: Any
) -> list[Tensor]:
    of_y, of_logsumexp = g
    assert of_y
    found = list(of_y.apply("AttentionGrad", *y, *inputs, **attrs))
    if of_logsumexp:
        # Its gradient to the scores is the weights themselves. The same operator gives these for
        # values of one, a result of zero and no dropout.
        q, k, _, *extras = inputs
        names = [name for name in attrs["operands"] if not name.endswith("_seeds")]
        column = of_logsumexp.cast(q.dtype).reshape((*q.shape[:3], 1))
        ones = q.builder.constant(1, q.dtype).expand((*k.shape[:3], 1))
        operands = column * 0, y[1], q, k, ones, *extras[: len(names)]
        more = column.apply("AttentionGrad", *operands, **attrs | {"operands": names, "dropout": 0})
        found = [each if n == 2 else each + more[n] for n, each in enumerate(found)]
    return found


def _gradient_form(*inputs: Value, bias_gradient: bool = True, **attrs: Any) -> dict:
    form = _form(*inputs[3:], **attrs)
    return {**form, "bias_gradient": bias_gradient and "bias" in form["operands"]}


def _gradient_types(
    g: Value, y: Value, logsumexp: Value, *inputs: Value, bias_gradient: bool, **attrs: Any
) -> list[Type]:
    result, statistic = _infer(*inputs, **attrs)
    fits = g.type == y.type == result and logsumexp.type == statistic
    require(fits, f"its first operands must be {result}, {result} and {statistic}.")
    return [value.type for value in inputs[: 3 + bias_gradient]]


def _gradient_rule(*inputs: Value, bias_gradient: bool, **attrs: Any) -> Rule:
    """The gradients of the keys and values are pending over the queries and heads that see them."""
    forward = _rule(*inputs[3:], **attrs)
    return Rule(
        [forward.outputs[0], *forward.outputs, *forward.inputs],
        forward.inputs[: 3 + bias_gradient],
        forward.sizes,
        whole=forward.whole,
        contiguous=forward.contiguous,
    )


def _scores(q: Value, k: Value) -> Matrices:
    batch, heads, queries, size = concrete(q.shape, {})
    return Matrices(batch * heads, queries, size, concrete(k.shape, {})[2])


_SAMPLES = [
    Sample((2, 4, 5, 3), (2, 2, 7, 3), (2, 2, 7, 2), causal=True, window=4, offset=2, scale=0.5),
    Sample(
        *((1, 2, 6, 3), (1, 1, 6, 3), (1, 1, 6, 3), (1, 2, 1, 6), seeds(1, 2, 6, 1), seeds(6)),
        operands=("bias", "row_seeds", "column_seeds"),
        causal=True,
        stripes=2,
        dropout=0.25,
    ),
    Sample(
        *[(3, 1, 5, 2)] * 3,
        *(Data((3, 5), 0, 5, "bool"), Data((1, 1, 5, 5), 0, 5, "bool")),
        operands=("padding", "mask"),
    ),
]


def _gradient_sample(forward: Sample) -> Sample:
    rows, value_size = forward.inputs[0].shape[:3], forward.inputs[2].shape[3]
    return Sample(*[(*rows, value_size)] * 2, Data(rows, 3, 5), *forward.inputs, **forward.attrs)


ATTENTION = Operator(
    "Attention",
    _infer,
    _rule,
    attention,
    normalize=_form,
    localize=_localize,
    gradient=_gradient,
    work=lambda node: _work(node, node.inputs, (1, 1)),
    product=lambda node: _scores(*node.inputs[:2]),
    gpu_kernel="attention",
    samples=_SAMPLES,
)
ATTENTION_GRAD = Operator(
    "AttentionGrad",
    _gradient_types,
    _gradient_rule,
    attention_gradient,
    normalize=_gradient_form,
    localize=_localize,
    work=lambda node: _work(node, node.inputs[3:], (3, 2)),
    product=lambda node: _scores(*node.inputs[3:5]),
    gpu_kernel="attention gradient",
    float32_operands=(2,),
    samples=[_gradient_sample(sample) for sample in _SAMPLES],
)
