"""Pipelines through `parallelize`. tests/slow/test_torch_pipelines.py runs every case."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardtune import Error
from shardtune.storage.runs.reader import RunFolder
from tests.shardtune.pytorch.test_module import (
    Small,
    accumulate_plain,
    accumulate_sharded,
    batch,
    infer,
    search,
    train_from,
)
from tests.support import torch_training
from tests.support.torch_training import assert_trains_alike, parallelize, random_plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "stages", "schedule"), [("gpt2", (2,), 2, "1f1b"), ("t5", (1,), 3, "gpipe")]
)
def test_a_tied_model_trains_like_one_plain_process(ranks, tmp_path, name, mesh, stages, schedule):
    size = stages * mesh[0]
    options = {"stages": stages, "schedule": schedule, "micro_batches": 3, "trials": 1}
    torch_training.search(name, size, tmp_path, **options)
    plan = random_plan(tmp_path, mesh, seed=size)
    assert plan.devices == size
    assert_trains_alike(ranks, size, name, tmp_path, plan)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With batch statistics, and so with one micro-batch."""
    run = search(Small(), 2, tmp_path_factory.mktemp("run"), stages=2)
    assert {RunFolder(run).plan(trial).rewrites.stages for trial in (0, 1)} == {2}
    return run


@pytest.mark.sample(0, "False")
@pytest.mark.parametrize("compile", [False, True])
def test_a_rank_holds_only_its_stages_and_a_tied_weight_counts_once(ranks, run, compile):
    results = ranks.run(2, accumulate_sharded, run, None, {"compile": compile})
    numbers, state, outputs = accumulate_plain(Small())
    for got in results:
        torch.testing.assert_close(got[:2], (numbers, dict(state)))
        torch.testing.assert_close(got[2]["logits"], outputs["logits"])
    first, last = (sizes for *_, sizes in results)
    assert first["table.weight"] == last["table.weight"] == 70
    assert (first["bias"], last["bias"]) == (0, 7)
    assert sorted((first["frozen.weight"], last["frozen.weight"])) == [0, 100]


@pytest.mark.slow
def test_a_checkpoint_moves_into_a_pipeline_and_out_of_it(ranks, tmp_path):
    flat = search(Small(0.3), 2, tmp_path / "flat", stages=1)
    staged = search(Small(0.3), 3, tmp_path / "staged", stages=3)
    folder = tmp_path / "checkpoint"
    (unbroken, state), _ = ranks.run(2, train_from, flat, None, 6, None, tmp_path / "other")
    parts = [
        ranks.run(2, train_from, flat, None, 2, None, folder)[0],
        ranks.run(3, train_from, staged, None, 4, folder, folder)[0],
        ranks.run(2, train_from, flat, None, 6, folder, folder)[0],
    ]
    continued = torch.cat([history for history, _ in parts])
    torch.testing.assert_close(continued, unbroken, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(parts[-1][1], state, rtol=1e-4, atol=1e-4)


def test_an_inference_pipeline_gives_every_rank_the_outputs(ranks, tmp_path):
    model = Small(0.5, norm=nn.LayerNorm)
    search(model, 2, tmp_path, train=False, optimizer=None, stages=2, micro_batches=3)
    for got in ranks.run(2, infer, tmp_path, None):
        torch.testing.assert_close(got, model.eval()(**batch(rows=5)))


def with_faults(run):
    """Bad input for the first stage, for the last, and on one rank alone. Then a good batch."""
    sharded, messages = parallelize(Small(), run), []
    for change in (
        {"ids": torch.full((6,), 7)},
        {"labels": torch.full((6,), -1)},
        {"scale": 2} if dist.get_rank() else {},
    ):
        with pytest.raises(Error) as raised:
            sharded.train_step(**batch() | change)
        messages.append(str(raised.value))
    return messages, sharded.train_step(**batch())


def test_a_fault_in_one_stage_is_raised_in_all(ranks, run):
    for messages, loss in ranks.run(2, with_faults, run):
        causes = "index 7 is out of range", "label -1 is not a class", "something else on rank 1"
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))
        torch.testing.assert_close(loss, Small()(**batch())["loss"])
