"""The Attention operator against attention written out in PyTorch."""

import math
import random

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.ops import attention_blocks
from opgraph.ops.attention import ATTENTION, MASKINGS
from opgraph.ops.dropout import kept, seeds
from tests.support.plans import assert_close
from tests.support.samples import one_node

torch = pytest.importorskip("torch")
LOWEST = float(np.finfo("float32").min)


def run(arrays, g, **attrs):
    """The result, and the gradients of the float operands."""
    b = Builder()
    inputs = [b.input(name, array.shape, array.dtype) for name, array in arrays.items()]
    attrs["operands"] = list(arrays)[3:]
    y = b.apply("Attention", *inputs, **attrs)
    gradients = b.input("g", g.shape, g.dtype).apply("AttentionGrad", *y, *inputs, **attrs)
    graph = b.finish({"y": y[0], **dict(zip(arrays, gradients, strict=False))})
    return evaluate(graph, {**arrays, "g": g}).outputs


def with_gradients(function, arrays, g):
    tensors = {n: torch.tensor(x, requires_grad=x.dtype.kind == "f") for n, x in arrays.items()}
    y = function(**tensors)
    y.backward(torch.tensor(g))
    gradients = {name: x.grad.numpy() for name, x in tensors.items() if x.requires_grad}
    return {"y": y.detach().numpy(), **gradients}


def written_out(scale, causal, window, offset, fill, masking, dropout):
    def attend(q, k, v, bias=0, padding=None, mask=True, row_seeds=None, column_seeds=None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - offset
        visible = ((ahead <= 0) | (not causal)) & ((ahead > -window) | (not window)) & mask
        if padding is not None:
            visible = visible & padding[:, None, None]
        product = q @ k.mT * scale
        scores = {
            "add": product + bias + torch.where(visible, 0, fill).to(q.dtype),
            "replace": torch.where(visible, product + bias, fill),
            "replace-product": torch.where(visible, product, fill) + bias,
        }[masking]
        empty = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1) * ~empty
        if dropout:
            keep = kept(row_seeds.numpy(), column_seeds.numpy(), dropout)
            weights = weights * torch.tensor(keep) / (1 - dropout)
        return weights @ v

    return attend


@pytest.mark.parametrize("seed", range(120))
def test_random_attention_in_small_blocks(seed, monkeypatch):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    monkeypatch.setattr(attention_blocks, "BLOCK", pick([100, 400, 1 << 17]))
    monkeypatch.setattr(attention_blocks, "_TILE_ROWS", 16)
    batch, key_heads, group = pick([1, 3]), pick([1, 2]), pick([1, 3])
    scores = batch, key_heads * group, pick([1, 19, 37]), pick([1, 23, 37])
    attrs = {
        "scale": pick([0.4, 0.4, 30]),
        "causal": pick([False, True, True]),
        "window": pick([0, 0, 1, 9]),
        "offset": pick([0, 0, 4, -3]),
        "fill": pick([-math.inf, LOWEST, -1e4]),
        "masking": pick(MASKINGS),
        "dropout": pick([0, 0, 0.3]),
    }
    arrays = {
        "q": rng.normal(size=(*scores[:3], 4)),
        "k": rng.normal(size=(batch, key_heads, scores[3], 4)),
        "v": rng.normal(size=(batch, key_heads, scores[3], 5)),
    }
    if pick([False, True]):
        bias = rng.normal(size=[pick([1, size]) for size in scores])
        arrays["bias"] = np.where(rng.random(bias.shape) < pick([0, 0.7]), LOWEST, bias)
    if pick([False, True]):
        first, last = np.sort(rng.integers(0, scores[3] + 1, (2, batch, 1)), axis=0)
        arrays["padding"] = (first <= np.arange(scores[3])) & (np.arange(scores[3]) < last)
    if pick([False, False, True]):
        arrays["mask"] = rng.random([pick([1, size]) for size in scores]) < 0.6
    if attrs["dropout"]:
        arrays["row_seeds"] = seeds(*scores[:3], 1).draw(rng)
        arrays["column_seeds"] = seeds(scores[3]).draw(rng)
    g = rng.normal(size=(*scores[:3], 5))
    got, want = run(arrays, g, **attrs), with_gradients(written_out(**attrs), arrays, g)
    for name, expected in want.items():
        np.testing.assert_allclose(got[name], expected, atol=1e-8, err_msg=f"{name} of {attrs}")


@pytest.mark.parametrize("scale", [0.25, 4.0])
def test_causal_attention_is_pytorchs_in_float32(scale):
    rng = np.random.default_rng(0)
    heads = {"q": 4, "k": 2, "v": 2, "g": 4}
    arrays = {name: rng.standard_normal((1, n, 700, 16), "float32") for name, n in heads.items()}
    g = arrays.pop("g")

    def fused(q, k, v):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=True, scale=scale, enable_gqa=True)

    got = run(arrays, g, causal=True, scale=scale)
    assert_close(got, with_gradients(fused, arrays, g), tolerance=2e-5)


@pytest.mark.parametrize(
    ("queries", "attrs", "share"),
    [
        (8192, {"causal": True}, 1 / 2),
        (8192, {"causal": True, "window": 2048}, 7 / 32),
        (2048, {"causal": True}, 7 / 8),
        (2048, {"causal": True, "stripes": 8}, 35 / 64),
    ],
)
def test_work_is_that_of_the_visible_blocks_of_the_busiest_shard(queries, attrs, share):
    arrays = {n: np.empty((1, 1, queries if n == "q" else 8192, 8), "float32") for n in "qkv"}
    (node,) = one_node(ATTENTION, arrays, **attrs).nodes
    assert share <= ATTENTION.work(node).flops / (4 * queries * 8192 * 8) < share + 0.04
