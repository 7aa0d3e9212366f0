from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import mlp
from opgraph.ir.graph import Section
from opgraph.ir.schedules import SCHEDULES
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from runtime.group import DeviceGroup, assemble
from strategy.cost.memory import Use, footprints
from tests.support.plans import assert_close, case_plan, plan_losses, run_plan, variant_plan
from tests.support.threads import ThreadPool, shared_links, tcp_links


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "mesh", "stages", "schedule", "micro_batches", "recompute", "passes"),
    [
        ("vit", (1,), 2, "interleaved", 3, "none", ("fuse-attention",)),
        ("vit", (2,), 2, "gpipe", 1, "cheap", ("fuse-collectives",)),
        ("llama", (1,), 4, "1f1b", 3, "layers", ("fuse-attention", "concat-matmul")),
        ("llama", (2,), 2, "interleaved", 2, "none", ("fuse-collectives", "expand")),
        ("bert", (1,), 3, "gpipe", 2, "attention", ()),
    ],
)
def test_random_pipelines_give_the_losses_of_pytorch(
    name, mesh, stages, schedule, micro_batches, recompute, passes
):
    choices = {"stages": stages, "schedule": schedule, "micro_batches": micro_batches}
    choices |= {"recompute": recompute, "passes": passes}
    plan, batch, want = case_plan(name, mesh, 2, **choices)
    np.testing.assert_allclose(plan_losses(plan, batch, len(want)), want, rtol=1e-4)


def u_net(rows, width=8):
    """With skip connections, and with its first weight used again at the end."""
    b = Builder()
    tied = b.weight("tied", (width, width))
    x, skips = b.input("x", (rows, width)) @ tied, []
    for number in range(3):
        skips.append(x)
        x = (x @ b.weight(f"down{number}", (width, width))).apply("Tanh")
    for number in range(3):
        x = (x @ b.weight(f"up{number}", (width, width))).apply("Tanh") + skips.pop()
    return b.finish({"y": x.apply("MatMul", tied, transpose_b=True)})


@pytest.mark.parametrize(
    ("links", "capacity", "rows"),
    # The smallest transfer has 512 bytes where a link holds 256, or 48 KiB where it holds about 30.
    [(shared_links, 128, 144), (tcp_links, 8 << 10, 13824)],
    ids=["shared", "tcp"],
)
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(
    stages=st.integers(2, 5),
    micro_batches=st.integers(1, 9),
    schedule=st.sampled_from(SCHEDULES),
    optimizer=st.sampled_from([None, "sgd", "momentum"]),
    seed=st.integers(0, 99),
)
def test_no_pipeline_deadlocks_with_transfers_larger_than_its_links(
    links, capacity, rows, stages, micro_batches, schedule, optimizer, seed
):
    model, training = u_net(rows), optimizer and Training("mse", optimizer=optimizer)
    choices = {"stages": stages, "schedule": schedule, "micro_batches": micro_batches}
    plan = variant_plan(model, training, (1,), seed, **choices)
    step, job = prepare(model, training)[-1].graph, compile_plan(plan).job
    batch = make_up(step)
    with DeviceGroup(ThreadPool(stages, links=links, capacity=capacity)) as group:
        group.load(job, plan.graph.weights)
        [(outputs, gradients)] = group.run(batch, {}, with_gradients=True)
        found = outputs, group.state(list(step.updates)), gradients
    for shards, want in zip(found, evaluate(step, batch), strict=True):
        for copy in (0, -1):  # A tied weight is on two stages.
            assert_close({name: assemble([each[copy]]) for name, each in shards.items()}, want)


def test_a_tied_weight_crosses_between_its_stages_once_a_step():
    plan = variant_plan(u_net(512), Training("mse"), (1,), stages=2, micro_batches=4)
    job = compile_plan(plan).job
    sends = [node for node in job.program.graph.nodes if node.op.name == "StageSend"]
    of_weights = [node for node in sends if node.inputs[0].shape == (8, 8)]
    assert Counter(node.origin.section for node in of_weights) == {Section.FINISH: 2}
    assert all("tied" in stage.program.graph.updates for stage in job.stages)


def test_batch_statistics_work_in_a_pipeline_with_one_micro_batch():
    b = Builder()
    x = b.input("x", (6, 4))
    for number in range(3):
        x = x @ b.weight(f"w{number}", (4, 4))
        x = x - x.mean([0]) * 0.5
    model, training = b.finish({"y": x}), Training("mse")
    step = prepare(model, training)[-1].graph
    got = run_plan(variant_plan(model, training, (2,), 0, stages=2), make_up(step))
    for found, want in zip(got, evaluate(step, make_up(step)), strict=True):
        assert_close(found, want)


@pytest.mark.parametrize(("schedule", "held"), [("1f1b", [4, 3, 2, 1]), ("gpipe", [8] * 4)])
def test_each_stage_holds_as_many_micro_batches_as_its_schedule_says(schedule, held):
    model = with_sizes(mlp(4096, 16, 1024, 16), {"batch": 4096})
    cuts = tuple(f"layers.{layer}.up.MatMul" for layer in (4, 8, 12))
    choices = {"stages": 4, "cuts": cuts, "schedule": schedule, "micro_batches": 8}
    plan = variant_plan(model, Training("mse"), (1,), **choices)
    job, pool = compile_plan(plan).job, ThreadPool(4)
    with DeviceGroup(pool) as group:
        group.load(job, plan.graph.weights)
        group.feed(make_up(plan.graph), {})
        allocated = [device._bound.allocated_bytes for device in pool._devices]
    saved = 4 * 512 * 1024 * 4  # by a stage's four layers, for one micro-batch
    assert [size // saved for size in allocated] == held
    predicted = [each.peak - each.at_peak[Use.WEIGHTS] for each in footprints(job)]
    assert allocated == pytest.approx(predicted, rel=0.05)
