"""The many ways in which people write attention in PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from opgraph.evaluation.inputs import conform
from opgraph.frontends.torch.arguments import arrays_among
from opgraph.training.step import Training
from tests.support import torch_models, torch_oracle
from tests.support.attention import assert_same_step, attention_nodes, fused, quadratic_values

LOWEST = torch.finfo(torch.float32).min
HEADS, SIZE, CONTEXT = 4, 3, 80


def arrays_of(graph, batch):
    return conform(graph, arrays_among(batch))


@pytest.mark.sample(0, "t5")
@pytest.mark.parametrize("name", ["qwen3", "t5", "encoder"])
def test_library_models_with_dropout(name):
    batch = torch_models.batch(name, rows=3, length=7)
    model = torch_oracle.imported(torch_models.build(name, dropout=0.2), batch, Training())
    graph = fused(model)
    assert "Softmax" not in {node.op.name for node in graph.nodes}
    assert {node.attrs["dropout"] for node in attention_nodes(graph)} == {0.2}
    assert name == "t5" or not quadratic_values(graph)  # T5's trained bias is that large
    assert_same_step(model, graph, arrays_of(model, batch))


def test_the_mask_for_packed_sequences_goes_when_positions_are_one_range():
    llama, batch = torch_models.build("llama"), torch_models.batch("llama", length=7)
    llama.config.use_cache = False
    del batch["attention_mask"]
    (node,) = attention_nodes(fused(torch_oracle.imported(llama, batch, Training(), ["sequence"])))
    assert (node.attrs["causal"], node.attrs["operands"]) == (True, ())


class Layer(nn.Module):
    """Calls `attend(self, q, k, v, real)`, where `real` is 1 for a token and 0 for padding."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.project = attend, nn.Linear(5, 3 * HEADS * SIZE)
        self.per_head = nn.Parameter(torch.rand(HEADS, 1, 1) + 0.5)
        self.register_buffer("ones", torch.ones(1, 1, CONTEXT, CONTEXT).tril())
        self.register_buffer("future", torch.full((CONTEXT, CONTEXT), -math.inf).triu(1))
        self.register_buffer("irregular", (torch.rand(CONTEXT, CONTEXT) < 0.5).fill_diagonal_(True))

    def forward(self, x, real):
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4).unbind()
        return self.attend(self, q, k, v, real).sin().mean()


def distances(q, k):
    """How far each key lies behind each query, if the queries are the last positions."""
    return torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])


def table_of_ones(m, q, k, v, real):
    length = q.shape[2]
    scores = (q @ k.mT / 2).masked_fill(m.ones[:, :, :length, :length] == 0, -math.inf)
    return scores.softmax(-1) @ v


def additive_table_with_a_past(m, q, k, v, real):
    keys = k.shape[2]
    return (q[:, :, 2:] @ k.mT + m.future[2:keys, :keys]).softmax(-1) @ v


def upper_triangle(m, q, k, v, real):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return ((q @ k.mT).masked_fill(hidden, -1e20) / 2).softmax(-1) @ v


def sliding_window(m, q, k, v, real):
    behind = distances(q, k)
    hidden = (behind < 0) | (behind >= 3) | (real[:, None, None] == 0)
    return functional.scaled_dot_product_attention(q, k, v, ~hidden)


def window_on_both_sides(m, q, k, v, real):
    return functional.scaled_dot_product_attention(q, k, v, distances(q, k).abs() <= 2)


def table_then_padding(m, q, k, v, real):
    """A padded row attends to the keys that only one of the two masks hides."""
    length = q.shape[2]
    scores = torch.where(m.ones[:, :, :length, :length].bool(), q @ k.mT, LOWEST)
    return (scores + (1.0 - real[:, None, None].float()) * LOWEST).softmax(-1) @ v


def expanded_padding(m, q, k, v, real):
    inverted = 1.0 - real[:, None, None].expand(-1, 1, q.shape[2], -1).float()
    return (q @ k.mT + inverted.masked_fill(inverted.bool(), -1e4)).softmax(-1) @ v


def bias_then_fills(m, q, k, v, real):
    scores = q @ k.mT * m.per_head + m.per_head * torch.arange(k.shape[2])
    return scores.masked_fill(real[:, None, None] == 0, -1e9).softmax(-1) @ v


def heads_in_the_batch(m, q, k, v, real):
    batch, _, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(batch, HEADS, length, length)
    scores = scores.masked_fill(real[:, None, None] == 0, LOWEST).flatten(0, 1)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def repeated_heads(m, q, k, v, real):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def tiled_heads(m, q, k, v, real):
    """These alternate, so they are no groups."""
    k, v = (x[:, None, :2].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ k.mT).softmax(-1) @ v


def broadcast_groups(m, q, k, v, real):
    return (q.unflatten(1, (2, 2)) @ k[:, :2, None].mT).softmax(-1) @ v[:, :2, None]


def einsum(m, q, k, v, real):
    weights = torch.einsum("bhqd,bhkd->bhqk", q[:, :, :5], k).softmax(-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, v)


def irregular_table(m, q, k, v, real):
    length = q.shape[2]
    return functional.scaled_dot_product_attention(q, k, v, m.irregular[:length, :length])


def prefix_from_the_data(m, q, k, v, real):
    visible = (distances(q, k) >= 0) | real[:, None, None].bool()
    return functional.scaled_dot_product_attention(q, k, v, visible)


FORMS = {
    table_of_ones: {"causal": True},
    additive_table_with_a_past: {"causal": True, "offset": 2},
    upper_triangle: {"causal": True},
    sliding_window: {"causal": True, "window": 3, "operands": ("padding",)},
    window_on_both_sides: {"causal": True, "window": 5, "offset": 2},
    table_then_padding: {"causal": True, "operands": ("bias",), "masking": "replace-product"},
    expanded_padding: {"operands": ("bias",)},
    bias_then_fills: {"operands": ("bias", "padding"), "masking": "replace"},
    heads_in_the_batch: {"operands": ("padding",), "masking": "replace"},
    repeated_heads: {"causal": True, "key_heads": 2},
    tiled_heads: {},
    broadcast_groups: {"key_heads": 2},
    einsum: {},
    irregular_table: {"operands": ("mask",)},
    prefix_from_the_data: {"operands": ("bias",)},
}
PLAIN = {"causal": False, "window": 0, "offset": 0, "operands": (), "masking": "add"}


def padded_batch(length):
    generator = torch.Generator().manual_seed(length)
    real = torch.arange(length) >= torch.tensor([[0], [3], [length]])
    return {"x": torch.randn(3, length, 5, generator=generator), "real": real.long()}


# Importers turn short ranges into constants, so both lengths are tried.
@pytest.mark.parametrize(
    ("attend", "length", "dynamic"),
    [
        *((attend, [7, 70][number % 2], []) for number, attend in enumerate(FORMS)),
        (additive_table_with_a_past, 7, ["sequence"]),
    ],
)
def test_a_form_is_recognised_and_gives_pytorchs_gradients(attend, length, dynamic):
    torch.manual_seed(0)
    layer = Layer(attend)
    graph = fused(torch_oracle.imported(layer, padded_batch(length), Training(), dynamic))
    (node,) = attention_nodes(graph)
    found = {name: node.attrs[name] for name in PLAIN} | {"key_heads": node.inputs[1].shape[1]}
    assert found == PLAIN | {"key_heads": HEADS} | FORMS[attend]
    assert bool(quadratic_values(graph)) == (attend in (irregular_table, prefix_from_the_data))
    torch_oracle.assert_same_step(graph, layer, padded_batch(11 if dynamic else length))


def weights_used_twice(m, q, k, v, real):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.amax(-1, keepdim=True)


def softmax_over_queries(m, q, k, v, real):
    return (q @ k.mT).softmax(-2) @ v


def mild_fill(m, q, k, v, real):
    return (q @ k.mT).masked_fill(distances(q, k) < 0, -2.0).softmax(-1) @ v


@pytest.mark.parametrize("attend", [weights_used_twice, softmax_over_queries, mild_fill])
def test_what_the_operator_cannot_compute_is_left_alone(attend):
    model = torch_oracle.imported(Layer(attend), padded_batch(7), Training())
    assert not attention_nodes(fused(model))
