"""The built-in models. Their weights are seeded, so they cost nothing until they are loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opgraph.build.builder import Builder
from opgraph.errors import OptionError
from opgraph.ir.graph import Graph
from opgraph.ir.tensor import Tensor
from opgraph.ops.views import repeated_heads

_LEAST_CONTEXT = 256
_ROPE_BASE = 500_000.0
SWITCHES = ("tied",)
"""The sizes that are 0 or 1."""


@dataclass(frozen=True)
class BuiltIn:
    build: Callable[..., Graph]
    """Takes every size. `batch` and `sequence` stay symbolic in the graph."""
    sizes: Mapping[str, int]
    loss: str
    optional: tuple[str, ...] = ()
    """Further sizes, whose defaults are those of `build`. A run lists them only if given."""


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


def _embedding_table(b: Builder, name: str, vocab: int, width: int, tied: int) -> Tensor:
    """A table that is the head too starts as small as a head's weight does."""
    if tied > 1:
        raise OptionError(f"--dim tied is {tied}, but it must be 0 or 1.")
    return b.weight(name, (vocab, width), deviation=width**-0.5 if tied else 1.0)


def _tied_head(x: Tensor, table: Tensor, name: str) -> Graph:
    with x.builder.scope(name):
        return x.builder.finish({"logits": x.apply("MatMul", table, transpose_b=True)})


def gpt(
    batch: int,
    sequence: int,
    width: int,
    heads: int,
    layers: int,
    vocab: int,
    hidden: int | None = None,
    tied: int = 0,
) -> Graph:
    b = Builder()
    size, hidden = _head_size(width, heads), hidden or 4 * width
    tokens = b.input("input_ids", ("batch", "sequence"), "int64")
    with b.scope("embed"):
        table = _embedding_table(b, "embed.tokens", vocab, width, tied)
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
        up = _linear(_layer_norm(x, f"{name}.norm2", width), f"{name}.mlp.up", width, hidden)
        with b.scope(f"{name}.mlp"):
            up = up.apply("Gelu", approximate="tanh")
        down = _linear(up, f"{name}.mlp.down", hidden, width)
        with b.scope(name):
            x = x + down
    x = _layer_norm(x, "norm", width)
    if tied:
        return _tied_head(x, table, "head")
    with b.scope("head"):
        return b.finish({"logits": x @ b.weight("head.weight", (width, vocab))})


def _rms_norm(x: Tensor, name: str, width: int) -> Tensor:
    with x.builder.scope(name):
        scale = x.builder.weight(f"{name}.weight", (width,), mean=1.0, deviation=0.02)
        return x.apply("RMSNorm", scale)[0]


def _project(x: Tensor, name: str, inner: int, outer: int) -> Tensor:
    """Without a bias, and with the weight stored as PyTorch stores it."""
    with x.builder.scope(name):
        weight = x.builder.weight(f"{name}.weight", (outer, inner), deviation=inner**-0.5)
        return x.apply("MatMul", weight, transpose_b=True)


def _rotary_angles(tokens: Tensor, size: int) -> Tensor:
    b, length = tokens.builder, tokens.shape[1]
    frequencies = [_ROPE_BASE ** (-2 * pair / size) for pair in range(size // 2)]
    positions = b.apply("Range", shape=(length,), dtype="float32").reshape((length, 1))
    return positions * b.constant(frequencies * 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor:
    first, second = (x.apply("Slice", axis=-1, start=at, count=size // 2) for at in (0, size // 2))
    return x * cos + (-second).apply("Concat", first, axis=-1) * sin


def _gated_mlp(x: Tensor, name: str, width: int, hidden: int) -> Tensor:
    gate, up = (_project(x, f"{name}.{part}_proj", width, hidden) for part in ("gate", "up"))
    with x.builder.scope(name):
        gated = gate.apply("Silu") * up
    return _project(gated, f"{name}.down_proj", hidden, width)


def _mixture(x: Tensor, name: str, width: int, hidden: int, experts: int, top_k: int) -> Tensor:
    if top_k > experts:
        raise OptionError(f"top_k is {top_k}, but there are only {experts} experts.")
    b = x.builder
    with b.scope(name):
        tokens = x.reshape((-1, width))
    scores = _project(tokens, f"{name}.gate", width, experts)
    with b.scope(f"{name}.gate"):
        best, ids = scores.apply("TopK", k=top_k)
        gates = best.apply("Softmax").reshape((-1, 1))
    with b.scope(f"{name}.experts"):
        first, second = (
            b.weight(f"{name}.experts.{part}_proj", (experts, outer, inner), deviation=inner**-0.5)
            for part, outer, inner in (("gate_up", 2 * hidden, width), ("down", width, hidden))
        )
        both = tokens.apply("Dispatch", first, ids, transposed=True)
        gate, up = both.apply("Split", axis=1, sizes=(hidden, hidden))
        y = (gate.apply("Silu") * up * gates).apply("Combine", second, ids, transposed=True)
    with b.scope(name):
        return y.reshape(x.shape)


def llama(
    batch: int,
    sequence: int,
    width: int,
    heads: int,
    kv_heads: int,
    hidden: int,
    layers: int,
    vocab: int,
    tied: int = 0,
    experts: int = 0,
    top_k: int = 0,
    head_size: int | None = None,
) -> Graph:
    """With the parameter names and orientations of Hugging Face's LlamaForCausalLM or, with
    `experts`, of its MixtralForCausalLM."""
    b = Builder()
    size = head_size or _head_size(width, heads)
    if heads % kv_heads or size % 2:
        raise OptionError("heads must be a multiple of kv_heads, and a head's size must be even.")
    tokens = b.input("input_ids", ("batch", "sequence"), "int64")
    with b.scope("model.embed_tokens"):
        table = _embedding_table(b, "model.embed_tokens.weight", vocab, width, tied)
        x, mask = table.apply("Gather", tokens), _causal_mask(tokens)
        angles = _rotary_angles(tokens, size)
        cos, sin = angles.apply("Cos"), angles.apply("Sin")
    for layer in range(layers):
        name = f"model.layers.{layer}"
        normal = _rms_norm(x, f"{name}.input_layernorm", width)
        q, k, v = (
            _project(normal, f"{name}.self_attn.{part}_proj", width, count * size)
            for part, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        with b.scope(f"{name}.self_attn"):
            q, k = (_rotate(_split_heads(part, size), cos, sin, size) for part in (q, k))
            k, v = (repeated_heads(part, heads) for part in (k, _split_heads(v, size)))
            mixed = _attend(q, k, v, mask, size)
        mixed = _project(mixed, f"{name}.self_attn.o_proj", heads * size, width)
        with b.scope(name):
            x = x + mixed
        normal = _rms_norm(x, f"{name}.post_attention_layernorm", width)
        if experts:
            down = _mixture(normal, f"{name}.mlp", width, hidden, experts, top_k)
        else:
            down = _gated_mlp(normal, f"{name}.mlp", width, hidden)
        with b.scope(name):
            x = x + down
    x = _rms_norm(x, "model.norm", width)
    if tied:
        return _tied_head(x, table, "lm_head")
    return b.finish({"logits": _project(x, "lm_head", width, vocab)})


def moe(expert_hidden: int, **sizes: int) -> Graph:
    return llama(hidden=expert_hidden, **sizes)


def _llama(build: Callable[..., Graph] = llama, /, **sizes: int) -> BuiltIn:
    return BuiltIn(build, sizes, "causal-lm", ("tied", "head_size"))


def _gpt(**sizes: int) -> BuiltIn:
    return BuiltIn(gpt, sizes, "causal-lm", ("hidden", "tied"))


_LANGUAGE = {"batch": 8, "sequence": 64, "width": 256, "heads": 4, "layers": 2, "vocab": 2048}
_LLAMA3 = {"sequence": 8192, "kv_heads": 8, "vocab": 128_256}

BUILT_IN = {
    "mlp": BuiltIn(mlp, {"batch": 64, "width": 512, "hidden": 2048, "layers": 2}, "mse"),
    "gpt": _gpt(**_LANGUAGE),
    "llama": _llama(**_LANGUAGE, kv_heads=2, hidden=768),
    "moe": _llama(moe, **_LANGUAGE, kv_heads=2, expert_hidden=256, experts=8, top_k=2),
    "llama3-8b": _llama(batch=128, width=4096, heads=32, hidden=14_336, layers=32, **_LLAMA3),
    "llama3-70b": _llama(batch=512, width=8192, heads=64, hidden=28_672, layers=80, **_LLAMA3),
    "llama3-405b": _llama(
        batch=2048, width=16_384, heads=128, hidden=53_248, layers=126, **_LLAMA3
    ),
    "gpt3-175b": _gpt(
        batch=1536, sequence=2048, width=12_288, heads=96, layers=96, vocab=50_257, tied=1
    ),
}
