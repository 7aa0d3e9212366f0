"""Pipelines on PyTorch devices. tests/slow/test_torch_pipelines.py runs every case."""

import random

import numpy as np
import pytest

from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import mlp
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.step import Training
from passes.variants import prepare
from runtime.group import assemble
from strategy.cost.memory import footprints
from tests.passes.stages.test_split_stages import u_net
from tests.support.plans import assert_close, variant_plan
from tests.support.torch_pool import case_losses, loaded


@pytest.mark.parametrize(
    ("name", "mesh", "stages", "schedule", "micro_batches", "passes"),
    [
        ("vit", (1,), 4, "gpipe", 2, ("fuse-attention",)),
        ("llama", (2,), 2, "interleaved", 3, ("fuse-collectives",)),
    ],
)
def test_random_pipelines_give_the_losses_of_pytorch(
    ranks, name, mesh, stages, schedule, micro_batches, passes
):
    choices = {"stages": stages, "schedule": schedule, "micro_batches": micro_batches}
    losses, want = case_losses(ranks, name, mesh, 2, passes=passes, **choices)
    np.testing.assert_allclose(losses, want, rtol=1e-4)


@pytest.mark.sample(6)
@pytest.mark.parametrize("seed", range(12))
def test_no_pipeline_deadlocks(ranks, seed):
    """Gloo buffers nothing: a send of any size ends only once its receive has been posted."""
    rng = random.Random(seed)
    choices = {"stages": rng.randint(2, 4), "micro_batches": rng.randint(1, 9)}
    model, training = u_net(23), Training("mse", optimizer="momentum") if seed % 4 else None
    plan = variant_plan(model, training, (1,), seed, schedule=SCHEDULES[seed % 3], **choices)
    step = prepare(model, training)[-1].graph
    batch, group = make_up(step), loaded(ranks, plan, 4)
    [(outputs, gradients)] = group.run(batch, {}, with_gradients=True)
    found = outputs, group.state(list(step.updates)), gradients
    for shards, want in zip(found, evaluate(step, batch), strict=True):
        for copy in (0, -1):  # A tied weight is on two stages.
            assert_close({name: assemble([each[copy]]) for name, each in shards.items()}, want)


@pytest.mark.parametrize(("schedule", "held"), [("1f1b", [4, 3, 2, 1]), ("gpipe", [8] * 4)])
def test_each_stage_holds_as_many_micro_batches_as_its_schedule_says(ranks, schedule, held):
    model = with_sizes(mlp(2048, 8, 512, 16), {"batch": 2048})
    cuts = tuple(f"layers.{layer}.up.MatMul" for layer in (4, 8, 12))
    choices = {"stages": 4, "cuts": cuts, "schedule": schedule, "micro_batches": 8}
    plan = variant_plan(model, Training("mse"), (1,), **choices)
    group = loaded(ranks, plan)
    group.feed(make_up(plan.graph), {})
    peaks = [profile.peak_bytes for profile in group.profile()]
    saved = 4 * 256 * 512 * 4  # by a stage's four layers, for one micro-batch
    assert [peak // saved for peak in peaks] == held
    assert peaks == pytest.approx([each.peak for each in footprints(group.job)], rel=0.05)
    assert (group.time(1)[:, 0, 2] > 0).all(), "every stage waits for another"
