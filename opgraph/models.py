"""The built-in models. Their weights are seeded, so they cost nothing until they are loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opgraph.builder import Builder
from opgraph.errors import OptionError
from opgraph.graph import Graph
from opgraph.tensor import Tensor

_LEAST_CONTEXT = 256


@dataclass(frozen=True)
class BuiltIn:
    build: Callable[..., Graph]
    """Takes every size. `batch` and `sequence` stay symbolic in the graph."""
    sizes: Mapping[str, int]
    loss: str


def _head_size(width: int, heads: int) -> int:
    if width % heads:
        raise OptionError(f"width {width} is not a multiple of heads {heads}.")
    return width // heads


def mlp(batch: int, width: int, hidden: int, layers: int) -> Graph:
    b = Builder()
    x = b.input("x", ("batch", width))
    for layer in range(layers):
        name = f"layers.{layer}"
        with b.scope(f"{name}.up"):
            x = (x @ b.weight(f"{name}.up.weight", (width, hidden))).apply("Relu")
        with b.scope(f"{name}.down"):
            x = x @ b.weight(f"{name}.down.weight", (hidden, width))
    return b.finish({"y": x})


def _linear(x: Tensor, name: str, inner: int, outer: int) -> Tensor:
    b = x.builder
    with b.scope(name):
        weight = b.weight(f"{name}.weight", (inner, outer))
        return x @ weight + b.weight(f"{name}.bias", (outer,), deviation=0.02)


def _layer_norm(x: Tensor, name: str, width: int) -> Tensor:
    b = x.builder
    with b.scope(name):
        scale = b.weight(f"{name}.weight", (width,), mean=1.0, deviation=0.02)
        return x.apply("LayerNorm", scale, b.weight(f"{name}.bias", (width,), deviation=0.02))[0]


def _causal_mask(tokens: Tensor) -> Tensor:
    length = tokens.shape[1]
    positions = tokens.builder.apply("Range", shape=(length,))
    visible = positions.apply("LessOrEqual", positions.reshape((length, 1)))
    return visible.apply("Where", tokens.builder.constant(0), float("-inf"))


def _split_heads(x: Tensor, size: int) -> Tensor:
    return x.reshape((*x.shape[:2], x.shape[2] // size, size)).transpose((0, 2, 1, 3))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, size: int) -> Tensor:
    """Attention over [batch, heads, sequence, size], with the heads joined again."""
    scores = (q * size**-0.5).apply("MatMul", k, transpose_b=True) + mask
    mixed = (scores.apply("Softmax") @ v).transpose((0, 2, 1, 3))
    return mixed.reshape((*mixed.shape[:2], -1))


def gpt(batch: int, sequence: int, width: int, heads: int, layers: int, vocab: int) -> Graph:
    b = Builder()
    size = _head_size(width, heads)
    tokens = b.input("input_ids", ("batch", "sequence"), "int64")
    with b.scope("embed"):
        table = b.weight("embed.tokens", (vocab, width), deviation=1.0)
        places = b.weight("embed.positions", (max(sequence, _LEAST_CONTEXT), width), deviation=1.0)
        positions = b.apply("Range", shape=tokens.shape[1:])
        x = table.apply("Gather", tokens) + places.apply("Gather", positions)
        mask = _causal_mask(tokens)
    for layer in range(layers):
        name = f"layers.{layer}"
        normal = _layer_norm(x, f"{name}.norm1", width)
        q, k, v = (_linear(normal, f"{name}.attention.{part}", width, width) for part in "qkv")
        with b.scope(f"{name}.attention"):
            q, k, v = (_split_heads(part, size) for part in (q, k, v))
            mixed = _attend(q, k, v, mask, size)
        mixed = _linear(mixed, f"{name}.attention.out", width, width)
        with b.scope(name):
            x = x + mixed
        hidden = _linear(_layer_norm(x, f"{name}.norm2", width), f"{name}.mlp.up", width, 4 * width)
        with b.scope(f"{name}.mlp"):
            hidden = hidden.apply("Gelu", approximate="tanh")
        hidden = _linear(hidden, f"{name}.mlp.down", 4 * width, width)
        with b.scope(name):
            x = x + hidden
    x = _layer_norm(x, "norm", width)
    with b.scope("head"):
        return b.finish({"logits": x @ b.weight("head.weight", (width, vocab))})


BUILT_IN = {
    "mlp": BuiltIn(mlp, {"batch": 64, "width": 512, "hidden": 2048, "layers": 2}, "mse"),
    "gpt": BuiltIn(
        gpt,
        {"batch": 8, "sequence": 64, "width": 256, "heads": 4, "layers": 2, "vocab": 2048},
        "causal-lm",
    ),
}
