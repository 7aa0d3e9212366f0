"""Operators at the edges of their domains, and bad operands, on both kinds of device."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opgraph.errors import Error
from opgraph.training.step import Training
from passes.graph.fuse_attention import fuse_attention
from tests.support.torch_calls import Call, differences, graphs_of, in_pytorch, on_numpy, on_torch
from tests.support.torch_oracle import imported

t = torch.tensor
attend = F.scaled_dot_product_attention


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def call(function, *operands):
    """Float operands are trained."""
    return Call(function, [x.clone().requires_grad_(x.is_floating_point()) for x in operands])


FLAT_ROWS = torch.stack([normal(7), torch.zeros(7), torch.full((7,), 0.1)])
STEPS = t([-100.0, -20, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20, 100])
TIES = t([[1.0, 1, 0], [2, 0, 2]])
ONE_ROW_HIDDEN = t([[True] * 3, [False] * 3, [True, False, True]])
LABELS, CLASS_WEIGHTS = t([0, 2, -100, 1]), t([0.2, 1, 3])
HEADS = normal(2, 3, 4), normal(2, 3, 4).flip(1), normal(2, 3, 5)
MASKED_IMAGE = normal(1, 2, 7, 6).index_fill(3, t([0]), -math.inf)

EDGES = {
    "std of constant rows": call(lambda x: x.std(-1), FLAT_ROWS),
    "std and mean": call(lambda x: torch.std_mean(x, -1), FLAT_ROWS),
    "norms of a zero row": call(lambda x: [x.norm(p, -1) for p in (0.5, 1, 2, 3)], FLAT_ROWS),
    "normalize": call(F.normalize, FLAT_ROWS),
    "distances to itself": call(lambda x: torch.cdist(x, x), t([[0.0, 1], [2, 4]]).repeat(15, 1)),
    "product with zeros": call(lambda x: [x.prod(1), x.cumprod(1)], FLAT_ROWS),
    "masked logsumexp": call(
        lambda x, m: x.masked_fill(~m, -math.inf).logsumexp(-1), normal(3, 3), ONE_ROW_HIDDEN
    ),
    "xlogy": call(torch.xlogy, t([0.0, 1, 2]), t([0.5, 1, 3])),
    "saturated probabilities": call(
        lambda p: F.binary_cross_entropy(p, t([1.0, 0, 1, 1])), t([0, 1, 1e-20, 0.3])
    ),
    "weights and smoothing": call(
        lambda x, y: F.cross_entropy(x, y, CLASS_WEIGHTS, label_smoothing=0.1), normal(4, 3), LABELS
    ),
    "all ignored": call(F.cross_entropy, normal(2, 3), t([-100, -100])),
    **{
        name: call(getattr(F, name), STEPS)
        for name in ("celu", "elu", "hardswish", "logsigmoid", "mish", "relu6", "softshrink")
    },
    "tail of erfc": call(lambda x: x.erfc().log(), t([1.0, 3, 4, 6])),
    "tail of ndtr": call(lambda x: torch.special.ndtr(x).log(), t([-4.0, -3, 0])),
    "sinc": call(torch.sinc, t([-0.9, 0, 0.3])),
    "remainders": call(lambda a, b: [a % b, a.fmod(b)], t([5.5, -5.5, 1]), t([-2, 2, 0.1])),
    "floor division": call(lambda x: x.detach() // 0.1, t([1, 0.5, 0.7, 3])),
    "powers of zero": call(torch.pow, t([0.0, 0, 2]), t([2, 0, 0.5])),
    "bits": call(lambda a: [a & 1, a | 4, a ^ (a > 1), ~a], t([1, 2, 3])),
    "round trip": call(lambda x: x.bfloat16().float() - x, normal(8) * 10),
    "arithmetic in half": call(lambda x: (x.half() * 1.7).float(), t([1.0003, 3.1, 7e4])),
    "ties": call(lambda x: [x.max(), x.max(1), x.amin(0), x.clamp(0, 1)], TIES),
    "written twice": call(lambda x, v, i: x.index_put((i,), v), normal(3), t([1.0, 5]), t([1, -2])),
    "scattered twice": call(lambda x, i: x.scatter(0, i, t([2, 8])), t([0, 0, 0]), t([1, 1])),
    "attention to nothing": call(attend, *HEADS, ONE_ROW_HIDDEN),
    "a NaN query": call(
        lambda q, *rest: attend(q * t([[math.nan], [1], [1]]), *rest), *HEADS, ONE_ROW_HIDDEN
    ),
    "resized infinities": call(lambda x: F.interpolate(x, (5, 4)), MASKED_IMAGE),
    "pooled infinities": call(lambda x: F.adaptive_avg_pool2d(x, (3, 4)), MASKED_IMAGE),
}
MISTAKES = {
    "negative token": (call(F.embedding, t([0, -100]), normal(200, 2)), "index -100"),
    "negative token in a bag": (call(F.embedding_bag, t([[0, -1]]), normal(4, 2)), "index -1"),
    "negative gather": (call(lambda x, i: x.gather(0, i), normal(4), t([-1])), "index -1"),
    "negative select": (call(lambda x, i: x.index_select(0, i), normal(4), t([-1])), "index -1"),
    "negative scatter": (call(lambda x, i: x.scatter(0, i, 1), normal(4), t([-1])), "index -1"),
    "no such class": (call(lambda i: F.one_hot(i, 3), t([0, 5])), "index 5"),
    "another ignored label": (
        call(lambda x, y: F.cross_entropy(x, y, ignore_index=-1), normal(4, 3), LABELS),
        "index -100",
    ),
    "no probability": (call(F.binary_cross_entropy, t([1.5]), t([1.0])), "outside 0 to 1"),
    "no derivative": (call(lambda x: x // 0.1, normal(3)), "floor_divide"),
    "a larger source": (
        call(lambda x, s, i: x.scatter(1, i, s), normal(3, 4), normal(3, 4), t([[0, 1], [3, 2]])),
        "scatter",
    ),
}


def test_results_and_gradients_are_pytorchs(subtests):
    for (name, each), graph in zip(EDGES.items(), graphs_of([*EDGES.values()]), strict=True):
        with subtests.test(name):
            assert not isinstance(graph, Error), graph
            want = in_pytorch(each)
            assert differences(on_numpy(graph), want) == []
            assert differences(on_torch(graph), want) == []


def test_what_fails_in_pytorch_fails_here(subtests):
    graphs = graphs_of([each for each, _ in MISTAKES.values()])
    for (name, (each, message)), graph in zip(MISTAKES.items(), graphs, strict=True):
        with subtests.test(name):
            with pytest.raises((IndexError, RuntimeError)):
                in_pytorch(each)
            for run in (on_numpy, on_torch):
                with pytest.raises(Error, match=message):
                    run(graph)


class HalfAttention(nn.Module):
    """It widens for the softmax and narrows again, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, dtype=torch.bfloat16)

    def forward(self, x):
        q = self.linear(x)
        return ((q @ q.mT).softmax(-1, dtype=torch.float32).to(q.dtype) @ q).float().mean()


def test_a_model_in_half_precision_is_read_as_float32_and_its_attention_is_fused():
    graph = imported(HalfAttention(), {"x": normal(2, 3, 4).bfloat16()}, Training())
    names = {node.op.name for node in fuse_attention(graph, Training()).nodes}
    assert "Attention" in names
    assert "RoundTo" not in names
