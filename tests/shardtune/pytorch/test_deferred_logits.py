"""Under `chunk-loss`, whoever reads the logits gets them, and nobody else pays for them."""

import pytest
import torch
import torch.distributed as dist

import shardtune
from tests.support.experts import batch, build, search


def loss_alone(model, data):
    model(**data).loss.backward()


def read_after_the_update(model, data):
    result = model(**data)
    result.loss.backward()
    return lambda: result.logits.detach()


def read_on_one_rank(model, data):
    result = model(**data)
    seen = result.logits.tolist() if not dist.is_initialized() or dist.get_rank() else None
    loss = result.loss
    del result
    loss.backward()
    return seen and (lambda: torch.tensor(seen))


def differentiated(model, data):
    result = model(**data)
    (result.loss + result.logits.square().mean()).backward()


def train(habit, run=None):
    """The logits that two steps saw, the weights after them, and whether a third would chunk."""
    model, data, seen = build("Llama", tie_word_embeddings=True), batch(rows=4), []
    if run:
        shardtune.parallelize(model, run, trial=0)
        data = {name: x.chunk(2)[dist.get_rank()] for name, x in data.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        read = habit(model, data)
        optimizer.step()
        optimizer.zero_grad()
        seen += [read()] if read else []
    if not run:
        return seen, dict(model.state_dict())
    step = model.shardtune.engine.step_for((), data)
    return seen, dict(model.full_state_dict()), "chunk-loss" in step.job_for(step.goal).passes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, model = tmp_path_factory.mktemp("run"), build("Llama", tie_word_embeddings=True)
    search(model, 2, out, recipes=["tp=2"], with_passes=["chunk-loss"], inputs=batch(rows=4))
    return str(out)


@pytest.mark.parametrize(
    "habit", [loss_alone, read_after_the_update, read_on_one_rank, differentiated]
)
def test_steps_are_those_of_one_process(ranks, run, habit):
    logits, weights = train(habit)
    for rank, (seen, found, is_chunked) in enumerate(ranks.run(2, train, habit, run)):
        torch.testing.assert_close(found, weights, rtol=1e-4, atol=2e-5)
        if rank or habit is not read_on_one_rank:
            own = [each.chunk(2)[rank] for each in logits]
            torch.testing.assert_close(seen, own, rtol=1e-4, atol=1e-4)
        assert is_chunked == (habit is loss_alone)
