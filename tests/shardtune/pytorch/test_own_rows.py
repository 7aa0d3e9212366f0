"""Two ranks pass their own rows, of unequal lengths, and get what one process gets on them all."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardtune
from tests.support.habits import whole

PAD = 2
IDS = torch.tensor([[3, 4, 5, 6, 1, 0], [6, 5, 3, 3, 4, 1], [5, 1, 4, 2, 2, 2], [4, 6, 0, 2, 2, 2]])


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.body = nn.Embedding(7, 6), nn.Linear(6, 3), body
        self.config = SimpleNamespace(pad_token_id=PAD, vocab_size=7)

    def forward(self, input_ids, **others):
        return self.body(self, self.table(input_ids), input_ids, **others)


def flattened(net, x, ids):
    return net.head(x).flatten(0, 1)


def pairs(net, x, ids):
    """Neither output has a row for each of the batch's. The third finds a text's end by PAD."""
    first, second = net.head(x[:, 0]), net.head(x[:, 1])
    return torch.cat([first, second]), first @ second.T, (x * (ids != PAD)[..., None]).sum(1)


def loss_of_pairs(outputs, ids):
    views, similarities, sums = outputs
    contrastive = functional.cross_entropy(similarities, torch.arange(len(similarities)))
    return torch.mul(*views.chunk(2)).mean() + contrastive + sums.square().sum() / len(ids)


def loss_of_flattened(logits, ids):
    return (logits.square().sum(1) * (ids != PAD).flatten()).sum() / len(ids)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, how = tmp_path_factory.mktemp("run"), {"predict_only": True, "trials": 1, "train": True}
    model = Net(lambda net, x, ids: net.head(x).sum())
    shardtune.search(model, 2, inputs={"input_ids": IDS}, recipes=["dp=2,zero=3"], out=out, **how)
    return out


def own_ids():
    return IDS[2:, :3] if dist.get_rank() else IDS[:2]


def gradients(body, loss, run=None):
    model, ids = Net(body), own_ids() if run else IDS
    if run:
        shardtune.parallelize(model, run, inputs=ids)
    loss(model(ids), ids).backward()
    return [whole(x.grad) for x in model.parameters()]


@pytest.mark.parametrize(("body", "loss"), [(flattened, loss_of_flattened), (pairs, loss_of_pairs)])
def test_an_output_comes_back_by_rows_only_if_it_has_them(ranks, run, body, loss):
    for found in ranks.run(2, gradients, body, loss, run):
        torch.testing.assert_close(found, gradients(body, loss))


def pooled_over_padding(run):
    model = Net(lambda net, x, ids: net.head(x.mean(1)))
    nn.init.zeros_(model.head.weight)
    shardtune.parallelize(model, run, inputs=own_ids())(own_ids())


def time_first(run):
    model = Net(lambda net, x, ids: net.head(net.attention(x, x, x)[0]))
    model.attention = nn.MultiheadAttention(6, 1)
    shardtune.parallelize(model, run, inputs=IDS)(IDS)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (pooled_over_padding, "padding them changes the gradient of 'head.weight'"),
        (time_first, "'attention' reads the first axis of the input 'input_ids' as time"),
    ],
)
def test_batches_that_mean_something_else_when_joined_are_refused(ranks, run, train, words):
    for error in ranks.run(2, train, run):
        assert isinstance(error, shardtune.InputError) and words in str(error)


def weighted(net, x, ids, weights, position_ids, **hints):
    return (net.head(x) * weights).square().mean()


def with_inputs_that_have_no_rows(run=None):
    """In the second batch, each rank has as many rows as there are weights."""
    model, rank, losses = Net(weighted), dist.get_rank() if run else None, []
    for rows in (2, 3):
        ids = IDS.repeat(2, 1)[: 2 * rows]
        ids = ids.chunk(2)[rank] if run else ids
        batch = {"input_ids": ids, "weights": torch.arange(3.0), "position_ids": ids}
        batch |= {"cu_seq_lens_q": ids[0], "max_length_q": rank}
        if run and not losses:
            shardtune.parallelize(model, run, inputs=batch)
        with model.no_sync() if run else torch.enable_grad():
            losses.append(model(**batch).detach())
    if run:
        torch.manual_seed(rank)
        weight = model.head.weight
        assert torch.equal(weight, weight) and not torch.equal(weight, weight + 1)
        with pytest.raises(shardtune.OptionError, match="mean over ranks already"):
            dist.all_reduce(weight.data)
        return losses, torch.randn_like(weight)
    return losses


def test_inputs_without_rows_and_noise_for_a_parameter_stay_the_same_on_all_ranks(ranks, run):
    (losses, noise), (_, other_noise) = ranks.run(2, with_inputs_that_have_no_rows, run)
    torch.testing.assert_close(losses, with_inputs_that_have_no_rows())
    assert torch.equal(noise, other_noise)
