"""Collectives in the background on Gloo ranks, for the device and through `parallelize`."""

import pytest
import torch
from torch import nn

from opgraph.evaluation.inputs import make_up
from opgraph.ops.collectives import awaited
from opgraph.training.step import Training
from passes.compile import compile_plan
from runtime.group import DeviceGroup
from strategy.cost.memory import footprints
from tests.shardtune.pytorch.test_module import Small, batch, search
from tests.support.overlap import chain, every_shard, job_of, split_batch, with_passes
from tests.support.plans import variant_plan
from tests.support.torch_pool import TorchPool, loaded
from tests.support.torch_training import parallelize, random_plan

PLANS = {
    "data parallel": lambda: split_batch(False, chain(9, 8, 4), micro_batches=2),
    "sharded": lambda: split_batch(True, chain(512, 128, 4), micro_batches=2),
    "two axes": lambda: variant_plan(chain(6, 6, 4), Training("mse"), (2, 2), 1),
    "stages": lambda: variant_plan(
        chain(6, 6, 6), Training("mse"), (2,), 2, stages=2, micro_batches=3, schedule="interleaved"
    ),
}


@pytest.mark.parametrize("name", PLANS)
def test_the_results_have_the_same_bits(ranks, name):
    plan = PLANS[name]()
    jobs = [job_of(plan, *passes, backend="torch") for passes in ((), ("overlap",))]
    assert awaited(jobs[1].program.graph.nodes)
    plain, overlapped = (every_shard(DeviceGroup(TorchPool(ranks, 4)), job, plan) for job in jobs)
    assert overlapped == plain


def test_a_profile_has_each_collectives_own_time_and_the_predicted_peak(ranks):
    plan = with_passes(split_batch(True, chain(768, 256)), "overlap", backend="torch")
    group = loaded(ranks, plan, 4)
    group.feed(make_up(plan.graph), {})
    profile = group.profile()[0]
    for node, seconds in zip(group.program.graph.nodes, profile.node_seconds, strict=True):
        assert seconds > 0 or node.op.name not in ("AllGather", "ReduceScatter"), node.name
    (footprint,) = footprints(compile_plan(plan).job)
    assert profile.peak_bytes == pytest.approx(footprint.peak, rel=0.1)


def test_a_users_loop_gets_the_same_bits(ranks, tmp_path):
    search(Small(norm=nn.LayerNorm), 2, tmp_path, micro_batches=2)
    plain = random_plan(tmp_path, (2,), seed=1)
    plans = plain, with_passes(plain, "overlap")
    assert awaited(compile_plan(plans[1], "torch").job.without_update().program.graph.nodes)
    wanted, got = (ranks.run(2, with_layer_norm, tmp_path, plan) for plan in plans)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def with_layer_norm(run, plan):
    sharded = parallelize(Small(norm=nn.LayerNorm), run, plan)
    loss = sharded.train_step(**batch())
    return loss, [p.grad.full_tensor() for p in sharded.parameters() if p.grad is not None]
