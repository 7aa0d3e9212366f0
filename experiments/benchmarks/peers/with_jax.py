"""A training step of a built-in model in JAX: jitted, with donated buffers, on 2 host devices."""

import json
import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from protocol import LR, MOMENTUM, serve

ROPE_BASE = 500_000


def mlp_loss(p, batch, sizes):
    x = batch["x"]
    for layer in range(sizes["layers"]):
        x = jax.nn.relu(x @ p[f"layers.{layer}.up.weight"]) @ p[f"layers.{layer}.down.weight"]
    return jnp.mean((x - batch["labels"]) ** 2)


def gpt_loss(p, batch, sizes):
    def linear(x, name):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return centred * scale * p[f"{name}.weight"] + p[f"{name}.bias"]

    def heads(x):
        return x.reshape(rows, length, sizes["heads"], -1).transpose(0, 2, 1, 3)

    rows, length = batch["input_ids"].shape
    x = p["embed.tokens"][batch["input_ids"]] + p["embed.positions"][:length]
    x = x.reshape(rows * length, -1)
    mask = jnp.where(jnp.tri(length, dtype=bool), 0, -jnp.inf)
    for layer in range(sizes["layers"]):
        name = f"layers.{layer}"
        normal = norm(x, f"{name}.norm1")
        q, k, v = (heads(linear(normal, f"{name}.attention.{part}")) for part in "qkv")
        mixed = jax.nn.softmax((q * q.shape[-1] ** -0.5) @ k.mT + mask) @ v
        x += linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape), f"{name}.attention.out")
        hidden = jax.nn.gelu(linear(norm(x, f"{name}.norm2"), f"{name}.mlp.up"))
        x += linear(hidden, f"{name}.mlp.down")
    return next_token_loss(norm(x, "norm") @ p["head.weight"], batch["labels"])


def llama_loss(p, batch, sizes):
    def project(x, name):
        return x @ p[f"{name}.weight"].T

    def norm(x, name):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p[f"{name}.weight"]

    def heads(x):
        """As [rows, key heads, queries of each, positions, size]."""
        return x.reshape(rows, length, sizes["kv_heads"], -1, size).transpose(0, 2, 3, 1, 4)

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        return x * np.cos(angles) + jnp.concatenate([-second, first], -1) * np.sin(angles)

    (rows, length), size = batch["input_ids"].shape, sizes["width"] // sizes["heads"]
    frequencies = np.tile(ROPE_BASE ** (-np.arange(0, size, 2) / size), 2).astype(np.float32)
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
    x = p["model.embed_tokens.weight"][batch["input_ids"]].reshape(rows * length, -1)
    mask = jnp.where(jnp.tri(length, dtype=bool), 0, -jnp.inf)
    for layer in range(sizes["layers"]):
        name = f"model.layers.{layer}"
        normal = norm(x, f"{name}.input_layernorm")
        q, k, v = (heads(project(normal, f"{name}.self_attn.{part}_proj")) for part in "qkv")
        mixed = jax.nn.softmax((rotate(q) * size**-0.5) @ rotate(k).mT + mask) @ v
        x += project(mixed.transpose(0, 3, 1, 2, 4).reshape(x.shape), f"{name}.self_attn.o_proj")
        normal = norm(x, f"{name}.post_attention_layernorm")
        gate, up = (project(normal, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        x += project(jax.nn.silu(gate) * up, f"{name}.mlp.down_proj")
    return next_token_loss(project(norm(x, "model.norm"), "lm_head"), batch["labels"])


def next_token_loss(logits, labels):
    following = jnp.roll(labels, -1, axis=1).reshape(-1, 1)
    losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, following, -1)[:, 0]
    return losses.reshape(labels.shape)[:, :-1].mean()


def megatron(name, array):
    module, kind = name.split(".")[-2:]
    if module.endswith(("_proj", "lm_head")):  # These are stored transposed.
        return PartitionSpec(None, "d") if module in ("o_proj", "down_proj") else PartitionSpec("d")
    if module in ("up", "q", "k", "v", "head"):
        return PartitionSpec(*[None] * (array.ndim - 1), "d")
    return PartitionSpec("d") if module in ("down", "out") and kind == "weight" else PartitionSpec()


def make_step(loss, weights, batch, sizes, devices, weight_spec, batch_spec):
    mesh = Mesh(np.array(jax.devices()[:devices]), ("d",))
    places = {name: NamedSharding(mesh, weight_spec(name, w)) for name, w in weights.items()}
    zeros = {name: np.zeros_like(w) for name, w in weights.items()}
    state = [jax.device_put({k: w.copy() for k, w in t.items()}, places) for t in (weights, zeros)]
    placed = jax.device_put(batch, NamedSharding(mesh, batch_spec))

    def update(p, velocity, batch):
        value, gradients = jax.value_and_grad(loss)(p, batch, sizes)
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
        return value, jax.tree.map(lambda w, v: w - LR * v, p, velocity), velocity

    jitted = jax.jit(update, donate_argnums=(0, 1), out_shardings=(None, places, places))

    def step():
        value, *state[:] = jax.block_until_ready(jitted(*state, placed))
        return value

    return step


def main():
    model, sizes, weights, batch = sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:]
    loss = {"mlp": mlp_loss, "gpt": gpt_loss, "llama": llama_loss}[model]
    common = loss, dict(np.load(weights)), dict(np.load(batch))
    whole = PartitionSpec()
    serve(
        {
            "data parallel": make_step(*common, sizes, 2, lambda *_: whole, PartitionSpec("d")),
            "tensor parallel": make_step(*common, sizes, 2, megatron, whole),
            "unsharded": make_step(*common, sizes, 1, lambda *_: whole, whole),
        }
    )


if __name__ == "__main__":
    main()
