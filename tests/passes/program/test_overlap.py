import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import mlp
from opgraph.ir.graph import Section
from opgraph.ir.schedules import SCHEDULES
from opgraph.ops.collectives import WAIT
from opgraph.training.step import Training
from runtime.group import DeviceGroup
from strategy.cost.hardware import Hardware, LinkSpeed
from strategy.cost.memory import footprints
from strategy.cost.model import CostModel
from strategy.cost.simulate import simulate
from tests.support.overlap import (
    LAYERS,
    WEIGHT_BYTES,
    WIDTH,
    chain,
    every_shard,
    job_of,
    split_batch,
)
from tests.support.plans import variant_plan
from tests.support.threads import ThreadPool


def products_behind(nodes, op):
    """For each such collective of a weight's size, the products that run while it is under way."""
    products = np.cumsum([node.op.name == "MatMul" for node in nodes])
    ends = {node.inputs[0]: at for at, node in enumerate(nodes) if node.op is WAIT}
    return [
        products[ends.get(node.outputs[0], at)] - products[at]
        for at, node in enumerate(nodes)
        if node.op.name == op and node.inputs[0].size >= WIDTH * WIDTH // 2
    ]


def test_gradients_are_reduced_behind_the_next_two_layers():
    nodes = job_of(split_batch(), "overlap").program.graph.nodes
    assert products_behind(nodes, "AllReduce") == [4] * (LAYERS - 3) + [3, 1, 0]


def test_weights_are_gathered_two_layers_ahead():
    nodes = job_of(split_batch(sharded=True), "overlap").program.graph.nodes
    assert products_behind(nodes, "AllGather")[:LAYERS] == [0, 1] + [2] * (LAYERS - 2)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_a_bucket_starts_as_soon_as_it_is_full(micro_batches):
    plan = split_batch(micro_batches=micro_batches, bucket_bytes=2 * WEIGHT_BYTES + 64)
    (stage,) = job_of(plan, "fuse-collectives", "overlap").stages
    nodes = [node for action in stage.actions for node in stage.nodes(action)]
    assert products_behind(nodes, "AllReduce") == [8, 7, 3, 0]


def test_only_the_first_stage_reduces_within_its_backward_pass():
    plan = variant_plan(chain(4096, 16), Training("mse"), (2,), stages=2, micro_batches=4)
    stages = job_of(plan, "overlap").stages
    sections = [
        {n.origin.section for n in stage.program.graph.nodes if n.op.name == "AllReduce"}
        for stage in stages
    ]
    assert sections == [{Section.LAST_BACKWARD}, {Section.FINISH}]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("weights", [0, 4, 8])
def test_the_peak_grows_by_no_more_than_the_budget(sharded, weights):
    plan, budget = split_batch(sharded, chain(4)), weights * WEIGHT_BYTES
    job = job_of(plan, "overlap", overlap_bytes=budget)
    assert footprints(job)[0].peak <= footprints(job_of(plan))[0].peak + budget
    assert any(node.op is WAIT for node in job.program.graph.nodes) == bool(budget)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("sharded", [False, True])
def test_the_predicted_peak_is_what_a_device_allocates(sharded, micro_batches):
    plan = split_batch(sharded, chain(768, 512), micro_batches=micro_batches)
    job, pool = job_of(plan, "overlap"), ThreadPool(2)
    with DeviceGroup(pool) as group:
        group.load(job, plan.graph.weights)
        group.feed(make_up(plan.graph), {})
        device = pool._devices[0]
        allocated = device._bound.allocated_bytes + sum(x.nbytes for x in device._weights.values())
    assert allocated == pytest.approx(footprints(job)[0].peak, rel=0.05)


def on_threads(job, plan):
    with DeviceGroup(ThreadPool(job.devices, capacity=64)) as group:
        return every_shard(group, job, plan)


@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(
    shape=st.sampled_from([((2,), 1), ((3,), 1), ((2, 2), 1), ((2,), 2)]),
    micro_batches=st.integers(1, 3),
    schedule=st.sampled_from(SCHEDULES),
    optimizer=st.sampled_from(["sgd", "momentum", None]),
    seed=st.integers(0, 999),
)
def test_random_plans_give_the_same_bits_on_links_smaller_than_their_messages(
    shape, micro_batches, schedule, optimizer, seed
):
    rng, (mesh, stages) = random.Random(seed), shape
    passes = tuple(name for name in ("fuse-collectives", "shard-optimizer") if rng.random() < 0.5)
    choices = {"stages": stages, "schedule": schedule, "micro_batches": micro_batches}
    model = with_sizes(mlp(12, 6, 10, 2), {"batch": 12})
    training = optimizer and Training("mse", optimizer=optimizer)
    plan = variant_plan(model, training, mesh, seed, passes=passes, bucket_bytes=512, **choices)
    job = job_of(plan, "overlap", overlap_bytes=rng.choice([None, None, 1000]))
    assert on_threads(job, plan) == on_threads(job_of(plan), plan)


def predicted(job, hardware):
    cost = CostModel(hardware, devices=job.devices)
    return simulate(job, cost.predict(cost.node_costs(job)), hardware)


def two_hosts(contention, **others):
    return Hardware(2, 1, between_hosts=LinkSpeed(1e-6, 0.6e9, contention), **others)


@pytest.mark.parametrize(("sharded", "micro_batches"), [(False, 1), (True, 1), (True, 2)])
def test_the_predicted_gain_shrinks_with_contention(sharded, micro_batches):
    plan = split_batch(sharded, chain(1024), micro_batches=micro_batches)
    before = predicted(job_of(plan), two_hosts(0))
    free, half = (predicted(job_of(plan, "overlap"), two_hosts(share)) for share in (0, 0.5))
    hidden = before.exposed_comm - free.exposed_comm
    assert hidden > 0.5 * before.exposed_comm
    assert before.step - free.step == pytest.approx(hidden, rel=0.02)
    assert before.step - half.step == pytest.approx(hidden / 2, rel=0.02)


@pytest.mark.parametrize("hardware", [Hardware(1, 2), two_hosts(1), two_hosts(0, overlaps=False)])
def test_no_gain_is_predicted_where_there_is_none(hardware):
    plan = split_batch(sharded=True)
    before, after = (predicted(job_of(plan, *on), hardware).step for on in ((), ("overlap",)))
    assert before <= after <= 1.01 * before
    assert not hardware.gains_from_overlap
