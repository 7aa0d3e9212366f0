"""A training step of `mlp` or `gpt` in JAX: jitted, with donated buffers, on 2 host devices."""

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
    logits = norm(x, "norm") @ p["head.weight"]
    following = jnp.roll(batch["labels"], -1, axis=1).reshape(-1, 1)
    losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, following, -1)[:, 0]
    return losses.reshape(rows, length)[:, :-1].mean()


def megatron(name, array):
    module, kind = name.split(".")[-2:]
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
    common = {"mlp": mlp_loss, "gpt": gpt_loss}[model], dict(np.load(weights)), dict(np.load(batch))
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
