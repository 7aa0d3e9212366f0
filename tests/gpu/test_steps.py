"""Steps of a parallelized module on GPUs: they wait for nothing, and still keep every guarantee."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardtune
from tests.support import experts as tiny
from tests.support.gpus import is_simulated, never_waiting
from tests.support.simulated_gpu import RECORD

WORDS, WIDTH = 11, 16


class Model(nn.Module):
    """It has what used to make the host wait: indices, dropout, a small buffer, a shared input."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.dropout = dropout
        self.register_buffer("gain", torch.ones(WIDTH), persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, ids, mask, count):
        self.seen += 1
        x = (self.table(ids) * self.gain).unflatten(2, (2, 8)).transpose(1, 2)
        x = functional.scaled_dot_product_attention(x, x, x, mask[:, None, None], self.dropout)
        logits = self.head(x.transpose(1, 2).flatten(2))
        return (
            functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="sum") / count
        )


def batch(length=6, rank=None, device="cpu"):
    ids = torch.randint(
        WORDS, (4, length), generator=torch.Generator().manual_seed(length), device="cpu"
    )
    rows = {"ids": ids, "mask": ids > 1}
    rows["mask"][:, 0] = True
    rows = rows if rank is None else {name: x.chunk(2)[rank].clone() for name, x in rows.items()}
    return {name: x.to(device) for name, x in (rows | {"count": torch.tensor(20.0)}).items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("gpu") / "run"
    options = {"cluster": "h100:1x2", "recipes": ["dp=2,zero=3"], "predict_only": True, "trials": 1}
    shardtune.search(Model(0.25), inputs=batch(), train=True, out=out, **options)
    return out


def warmed_up(run, dropout=0.0):
    model, own = shardtune.parallelize(Model(dropout), run), batch(rank=dist.get_rank())
    model(**own).backward()
    model.zero_grad()
    return model


def gradients_of(model):
    return [getattr(x.grad, "full_tensor", x.grad.clone)().cpu() for x in model.parameters()]


def steady_steps(run):
    model, plain, rank = warmed_up(run), Model(), dist.get_rank()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    for length, device in (6, "cpu"), (9, "cuda"):
        own = batch(length, rank, device)
        model.zero_grad()
        plain.zero_grad()
        for each in (model, plain):
            each.gain.data.mul_(0.5)  # Not even the tensor's version shows this change.
        with never_waiting():
            (model(**own) * (1 + rank)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()
        (plain(**batch(length)) * 1.5).backward()
        torch.testing.assert_close(gradients_of(model), gradients_of(plain), rtol=1e-4, atol=1e-6)

    def failed_step(own, words, then):
        model.zero_grad()
        seen, RECORD.is_behind = model.seen.item(), True
        with never_waiting():
            loss = model(**own)
            loss.backward()
        assert loss.isnan() and model.seen == seen
        assert not any(x.any() for x in gradients_of(model))
        if is_simulated():  # A host that is ahead of its GPU goes on.
            with never_waiting():
                model(**batch(rank=rank))
        RECORD.is_behind = False
        with pytest.raises(shardtune.InputError, match=f"{words}.* in an earlier step"):
            then()
        assert model(**batch(rank=rank)).isfinite()

    bad = batch(rank=rank)
    bad["ids"][0, 0] = WORDS * rank
    failed_step(bad, "11", lambda: model(**batch(rank=rank)))
    failed_step(bad, "11", model.full_state_dict)
    unlike = batch(rank=rank, device="cuda")
    unlike["count"] += rank
    failed_step(unlike, "'count' differs", model.full_state_dict)
    # The first call of a kind is refused at once, before the module's own code can see the index.
    with pytest.raises(shardtune.InputError, match="11"), torch.no_grad():
        model(**bad)
    return "passed"


def test_a_steady_step_never_waits_and_bad_data_never_reaches_the_weights(gpu_ranks, run):
    assert gpu_ranks.run(2, steady_steps, run) == ["passed"] * 2


def with_dropout(run):
    """The slope of the loss along its gradient, as measured and as the gradient has it."""
    torch.set_float32_matmul_precision("high")  # The check must pass though TF32 is on.
    try:
        with torch.device("cuda"):
            model = warmed_up(run, 0.25)
    finally:
        torch.set_float32_matmul_precision("highest")
    own, table = batch(rank=dist.get_rank()), model.table.weight

    def loss(seed):
        torch.manual_seed(seed)
        return model(**own)

    RECORD.kernels.clear()
    with never_waiting():
        first = loss(1)
        first.backward()
        following = model(**own)
    assert not is_simulated() or RECORD.kernels["_scaled_dot_product_efficient_attention_backward"]
    assert first == loss(1) != following
    losses, step = [], 0.01
    for distance in (step, -2 * step):
        table.data.add_(table.grad, alpha=distance)
        losses.append(loss(1).item())
    return (losses[0] - losses[1]) / (2 * step), table.grad.norm().item() ** 2


def test_a_kernels_own_dropout_passes_the_check_and_has_the_right_gradient(gpu_ranks, run):
    for result in gpu_ranks.run(2, with_dropout, run):
        assert isinstance(result, tuple), result
        assert result[0] == pytest.approx(result[1], rel=0.01)


def with_chunked_loss(run):
    model, plain = shardtune.parallelize(tiny.build("Llama"), run), tiny.build("Llama")
    own = {name: x.chunk(2)[dist.get_rank()].clone() for name, x in tiny.batch(4).items()}
    model(**own).loss.backward()
    model.zero_grad()
    with never_waiting():
        model(**own).loss.backward()
    plain(**tiny.batch(4)).loss.backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(plain), rtol=1e-4, atol=2e-5)
    nodes = model.shardtune.first_job.job.program.graph.nodes
    return [node.attrs["axes"] for node in nodes if node.op.name == "HeadLoss"]


@pytest.mark.slow
def test_a_chunked_loss_with_split_classes_never_waits(gpu_ranks, tmp_path):
    options = {"cluster": "h100:1x2", "recipes": ["tp=2"], "with_passes": ["chunk-loss"]}
    tiny.search(tiny.build("Llama"), 2, tmp_path, inputs=tiny.batch(4), **options)
    assert gpu_ranks.run(2, with_chunked_loss, tmp_path) == [[(0,)]] * 2
