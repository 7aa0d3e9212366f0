"""Each ATen operator against PyTorch: its result, and the gradients of its operands.

Export takes a while, so each family is one module with an output for every case.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opgraph.training.step import Training, training_step
from tests.support.torch_oracle import assert_close, imported, run_graph

T = torch


def assigned(x, where, value):
    y = x.clone()
    y[where] = value
    return y


def ids(*values):
    return T.tensor(values)


# Each case takes x, a matrix [4, 6] of mixed signs with ties and zeros, and y, a positive one.
ELEMENTWISE = {
    **{
        name: lambda x, y, name=name: getattr(T, name)(x)
        for name in [
            "abs",
            "ceil",
            "cos",
            "cosh",
            "erf",
            "erfc",
            "exp",
            "exp2",
            "expm1",
            "floor",
            "frac",
            "neg",
            "relu",
            "round",
            "sgn",
            "sigmoid",
            "sign",
            "sin",
            "sinh",
            "square",
            "tan",
            "tanh",
            "trunc",
            "isnan",
            "isinf",
            "isfinite",
            "logical_not",
        ]
    },
    **{
        name: lambda x, y, name=name: getattr(T, name)(y)
        for name in ["log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt"]
    },
    **{
        name: lambda x, y, name=name: getattr(T, name)(x, y)
        for name in [
            "add",
            "div",
            "eq",
            "fmod",
            "ge",
            "gt",
            "le",
            "logaddexp",
            "logical_and",
            "logical_or",
            "logical_xor",
            "lt",
            "max",
            "maximum",
            "min",
            "minimum",
            "mul",
            "ne",
            "remainder",
            "rsub",
            "sub",
        ]
    },
    **{
        name: lambda x, y, name=name: getattr(F, name)(x * 3)
        for name in [
            "celu",
            "elu",
            "gelu",
            "glu",
            "hardshrink",
            "hardsigmoid",
            "hardswish",
            "hardtanh",
            "leaky_relu",
            "logsigmoid",
            "mish",
            "relu6",
            "selu",
            "silu",
            "softplus",
            "softshrink",
            "softsign",
            "tanhshrink",
        ]
    },
    "alpha": lambda x, y: T.add(x, y, alpha=3) * T.sub(x, y, alpha=0.5) + (2 - x),
    "addcmul": lambda x, y: T.addcmul(x, x, y, value=2) + T.lerp(x, y, 0.3),
    "clamp": lambda x, y: x.clamp(-1, 1) + x.clamp_min(0) + x.clamp_max(1) + x.clamp(max=y),
    "floor_division": lambda x, y: x.detach() // y.detach(),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "integers": lambda x, y: ((x * 4).long() // 3) * 10 + (x * 4).long() % 3,
    "masked_fill": lambda x, y: x.masked_fill(~(x > 0) & (y > 1) | (x == 0), -2),
    "nan_to_num": lambda x, y: (x.detach() / x.detach().round()).nan_to_num(7, 8, 9),
    "pow": lambda x, y: x**2 + x**3 + y**0.3 + y**x + 2**x,
    "prelu": lambda x, y: F.prelu(x, y[0]),
    "promotion": lambda x, y: x.long() / 2 + (x > 0) * 1.5 + (x.long() > 0.5) + (x > 0).int() * y,
    "sum_of_flags": lambda x, y: (x > 0) + (y > 1) * (x < 1),
    "truncating": lambda x, y: T.div((x * 4).long(), 3, rounding_mode="trunc"),
    "where": lambda x, y: T.where(x > 0, x, y) + T.where(x > 0, 1, 0.5) + T.where(y > 1, x, 2),
}
SHAPES = {
    "arange": lambda x, y: x * T.arange(6) + T.arange(7, -5, -2) + T.arange(0, 3, 0.5),
    "assign": lambda x, y: assigned(x, (slice(1, 3), slice(None, None, 2)), y[:2, :3]),
    "assign_row": lambda x, y: assigned(assigned(x, -1, y[0]), (..., 2), 7),
    "cat": lambda x, y: T.cat([T.tensor([]), x, y.long(), x[:, :0]], -1),
    "chunk": lambda x, y: x.chunk(4, 1)[2] * y.split([1, 2, 3], 1)[1] + x.split(4, -1)[1],
    "creation": lambda x, y: T.ones(6) + x.new_zeros(4, 1) + T.full_like(x, 3) + T.eye(4, 6) * x,
    "diagonal": lambda x, y: x.diagonal(1) + y.diagonal() + x.diagonal(-2, 1, 0),
    "expand": lambda x, y: x[:, None, :1].expand(2, -1, 3, 5) + y[0, 0].expand_as(x)[0, :5],
    "flatten": lambda x, y: x.view(2, 2, 6).flatten(1).unflatten(1, (-1, 3)),
    "flip": lambda x, y: x.flip(0, -1),
    "linspace": lambda x, y: x * T.linspace(0, 1, 6),
    "meshgrid": lambda x, y: T.stack(T.meshgrid(x[0], y[:, 0], indexing="ij"), -1),
    "narrow": lambda x, y: x.narrow(1, 2, 3).movedim(0, 1).reshape_as(y[:2]),
    **{
        f"pad_{mode}": lambda x, y, mode=mode: F.pad(x[None], (2, 1, 0, 3), mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "pad": lambda x, y: F.pad(x, (2, -1, -1, 1), value=3),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x.view(1, 4, 2, 3), 2),
    "repeat": lambda x, y: x.repeat(2, 1, 2) + y.repeat_interleave(2, 1) + y.tile(2),
    "roll": lambda x, y: x.roll((1, -8), (0, 1)) + y.roll(5),
    "slice": lambda x, y: x[-3:, 1:99:2] + y[:-1, -99:3] + x[-1, 2],
    "squeeze": lambda x, y: x[None, :, None].squeeze() + y[:, None].squeeze((0, 1)),
    "transpose": lambda x, y: x.T + y.t() + x[None].permute(2, 0, 1)[:, 0] + y.mT.contiguous(),
    "triangles": lambda x, y: x.tril() + y.triu(2) + x.tril(-1),
    "unbind": lambda x, y: x.unbind(1)[2],
    "unfold": lambda x, y: x.unfold(1, 3, 2).sum() * y.unfold(0, 2, 1),
}
INDEXING = {
    "embedding": lambda x, y: F.embedding(ids([0, 2], [2, 3]), x, padding_idx=2),
    "embedding_bag": lambda x, y: F.embedding_bag(ids([0, 2], [3, 3]), x, padding_idx=2),
    "embedding_bag_uneven": lambda x, y: F.embedding_bag(
        ids(0, 2, 3, 3, 1, 0), x, ids(0, 1, 1, 4), mode="sum", per_sample_weights=y[0]
    ),
    "gather": lambda x, y: x.gather(1, ids([5, 0], [1, 1], [2, 3])),
    "index": lambda x, y: x[ids(3, -1, 0)] + y[:, ids([1], [2], [1])][0],
    "index_add": lambda x, y: x.index_add(1, ids(0, 0, 4), y[:, :3]),
    "index_apart": lambda x, y: x.view(2, 3, 4)[ids(1, 0), :, ids([3], [1], [0])],
    "index_fill": lambda x, y: x.index_fill(1, ids(0, 4), 2).index_copy(0, ids(2), y[:1]),
    "index_outer": lambda x, y: x[T.arange(4)[:, None, None], ids(5, 0)],
    "index_pairs": lambda x, y: x.view(2, 3, 4)[:, ids(2, 0, 2), ids(1, 1, 3)],
    "index_put": lambda x, y: assigned(x.view(2, 3, 4), (..., ids(2, 0), ids(1, 3)), y[:2, :2]),
    "index_put_mask": lambda x, y: assigned(assigned(x, x > 0, 5), y[:, 0] > 1, y[0]),
    "index_select": lambda x, y: x.index_select(-1, ids(4, 4, 0)),
    "one_hot": lambda x, y: F.one_hot(ids(1, 0, 5, 5), 6) * x,
    "scatter": lambda x, y: x.scatter(1, ids([5, 0], [1, 2]), y[:2, :2]).scatter(0, ids([3, 0]), 9),
    "scatter_add": lambda x, y: x.scatter_add(0, ids([3, 0], [3, 1]), y[:2, :2]),
    "sort": lambda x, y: y.sort(0, descending=True).values + y.argsort(),
    "topk": lambda x, y: y.topk(2).values + y.topk(2, largest=False).indices,
}
REDUCTIONS = {
    **{
        name: lambda x, y, name=name: getattr(T, name)(x, 1, keepdim=True) + getattr(T, name)(y)
        for name in ["all", "any", "argmax", "argmin", "mean", "prod", "std", "sum", "var"]
    },
    "amax": lambda x, y: x.amax(0) + x.amin((0, 1)) + x.max() + y.min(),
    "count": lambda x, y: (x > 0).sum(-1) + (x > 0).cumsum(1)[:, 2],
    "cosine": lambda x, y: F.cosine_similarity(x, y) + F.normalize(x)[:, 0],
    "cumsum": lambda x, y: x.cumsum(0),
    "diff": lambda x, y: x.diff(2, 1, y[:, :1], y) + (x > 0).diff(dim=0).sum() + x.diff(0).sum(),
    "histc": lambda x, y: x.detach().histc(5, -1, 1),
    "logsumexp": lambda x, y: (x * 100).logsumexp(1) + y.logsumexp(0)[:4],
    "max_along": lambda x, y: x.max(1).values + x.min(0, keepdim=True).indices[:, :4],
    "norms": lambda x, y: sum(x.norm(p, 1) for p in (1, 2, 3, math.inf)) + (x * 0).norm(),
    "var_mean": lambda x, y: T.stack(T.var_mean(x, 0, correction=0)),
}
NORMS_AND_PRODUCTS = {
    "addmm": lambda x, y: T.addmm(x[0, :4], x, y.T, beta=2, alpha=3),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], x[None] * 2),
    "attention_causal": lambda x, y: F.scaled_dot_product_attention(
        x.view(4, 2, 3), y.view(2, 4, 3), x.view(2, 4, 3), is_causal=True, enable_gqa=True
    ),
    "attention_empty_row": lambda x, y: F.scaled_dot_product_attention(
        x[None], y[None], x[None], T.ones(4, 4).tril(-1).bool(), scale=0.3
    ),
    "attention_bias": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y, x[:, :4]),
    "baddbmm": lambda x, y: T.baddbmm(x[0, :2], x.view(2, 2, 6), y.view(2, 6, 2)),
    "batch_norm": lambda x, y: F.batch_norm(x, None, None, y[0], training=True),
    "batch_norm_eval": lambda x, y: F.batch_norm(x, x[0].detach(), y[0].detach(), y[1], y[2]),
    "bilinear": lambda x, y: F.bilinear(x[:, :2], x[:, 3:], y.view(4, 2, 3), y[:, 0]),
    "einsum": lambda x, y: T.einsum("bij,bkj->bik", x.view(2, 3, 4), y.view(2, 3, 4)),
    "group_norm": lambda x, y: F.group_norm(x.view(2, 4, 3), 2, y[0, :4], y[1, :4]),
    "instance_norm": lambda x, y: F.instance_norm(x.view(2, 2, 6), weight=y[0, :2]),
    "layer_norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]) + F.layer_norm(x, (4, 6)),
    "linear": lambda x, y: F.linear(x[None], y, x[0, :4]) + F.linear(x[0], y),
    "rms_norm": lambda x, y: F.rms_norm(x, (6,), y[0]),
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(-1),
    "vectors": lambda x, y: x @ y[0] + x[0] @ y.T + x[1] @ y[1] + T.outer(x[0], y[0])[0, :4],
}
LOSSES = {
    "binary": lambda x, y: F.binary_cross_entropy(x.sigmoid(), (x > 0).float(), y.detach()),
    "binary_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x * 40, y.detach() / 3, pos_weight=y[0].detach(), reduction="none"
    ),
    "cross_entropy": lambda x, y: F.cross_entropy(x, ids(1, -100, 5, 0)),
    "cross_entropy_image": lambda x, y: F.cross_entropy(
        x.view(2, 4, 3), ids([0, 3, 1], [2, 2, 1]), ignore_index=2, reduction="none"
    ),
    "cross_entropy_smoothed": lambda x, y: F.cross_entropy(
        x, ids(1, -1, 5, 0), y[0].detach(), ignore_index=-1, label_smoothing=0.2
    ),
    "cross_entropy_soft": lambda x, y: F.cross_entropy(
        x, y.softmax(1), y[0].detach(), label_smoothing=0.1
    ),
    "cross_entropy_single": lambda x, y: F.cross_entropy(x[0], T.tensor(2), reduction="sum"),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "margins": lambda x, y: (
        F.triplet_margin_loss(x, y, y.flip(0)) + F.margin_ranking_loss(x, y, x.detach().sign())
    ),
    "nll": lambda x, y: F.nll_loss(x, ids(1, -100, 5, 0), y[0].detach()),
    **{
        name: lambda x, y, name=name: getattr(F, name)(x, y)
        for name in ("huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss")
    },
}
# Here x is an image [2, 4, 7, 6], and y a kernel [4, 2, 3, 2].
WINDOWS = {
    "adaptive": lambda x, y: F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_avg_pool2d(x, 1),
    "adaptive_max": lambda x, y: F.adaptive_max_pool2d(x, (1, 3)),
    "average": lambda x, y: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average_inside": lambda x, y: F.avg_pool1d(x[0], 3, 2, 1, count_include_pad=False),
    "conv": lambda x, y: F.conv2d(x, y, y[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2),
    "conv1d": lambda x, y: F.conv1d(x[0, :2, 0], y[..., 0], stride=2),
    "conv3d": lambda x, y: F.conv3d(x[:, None], y[:, None], padding=1),
    "conv_same": lambda x, y: F.conv2d(x[:, :2], y, padding="same"),
    "conv_transpose": lambda x, y: F.conv_transpose2d(x, y, y[:, 0, 0, 0], 2, (1, 2), (1, 0), 2),
    "max_pool": lambda x, y: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "unfold": lambda x, y: F.unfold(x, 3, padding=1, stride=2),
    **{
        f"resize_{mode}": lambda x, y, mode=mode: F.interpolate(x, (9, 4), mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    },
    "resize_corners": lambda x, y: F.interpolate(x[0], None, 1.5, "linear", align_corners=True),
    "resize_twice": lambda x, y: F.interpolate(x, scale_factor=2),
}
FAMILIES = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "norms_and_products": NORMS_AND_PRODUCTS,
    "losses": LOSSES,
    "windows": WINDOWS,
}


def operands(family):
    generator = T.Generator().manual_seed(0)
    if family == "windows":
        return [T.randn(shape, generator=generator) for shape in ((2, 4, 7, 6), (4, 2, 3, 2))]
    x = T.rand(4, 6, generator=generator) * 2.8 - 1.4
    x[0, 1], x[1, 2], x[2, 0], x[3, 3:5] = 0, 1, -1, 1.45
    return [x, T.rand(4, 6, generator=generator) * 2 + 0.3]


class Cases(nn.Module):
    """Each case has parameters of its own. The loss weighs every element differently."""

    def __init__(self, family):
        super().__init__()
        self.cases = FAMILIES[family]
        self.operands = nn.ModuleDict(
            {f"of_{name}": nn.ParameterList(operands(family)) for name in self.cases}
        )

    def forward(self):
        results = {name: f(*self.operands[f"of_{name}"]) for name, f in self.cases.items()}
        flat = T.cat([y.flatten() for y in results.values() if y.is_floating_point()])
        return {**results, "loss": (flat * T.arange(len(flat)).cos()).sum()}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients_are_pytorchs(family, subtests):
    module = Cases(family)
    want = module()
    want["loss"].backward()

    graph = imported(module, {})
    got = run_graph(graph, {}).outputs
    gradients = run_graph(training_step(graph, Training(loss_output="loss")), {}).gradients

    for case in module.cases:
        with subtests.test(case):
            assert_close(got[case], want[case], case)
            for name, parameter in module.operands[f"of_{case}"].named_parameters():
                expected = T.zeros_like(parameter) if parameter.grad is None else parameter.grad
                absent = T.zeros_like(parameter).numpy()
                assert_close(
                    gradients.get(f"operands.of_{case}.{name}", absent), expected, case, 1e-6
                )
