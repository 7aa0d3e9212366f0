"""Fusion as a part of sharded programs, alone and after concat-matmul."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import BUILT_IN, gpt
from opgraph.ir.box import coordinates
from opgraph.structure.memory_plan import MemoryPlan
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from strategy.plan import Rewrites
from tests.support.layouts import collectives
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    assert_matches_whole,
    data_parallel_plan,
    load_case,
    make_space,
    random_plan,
    run_plan,
)

BOTH = ("concat-matmul", "fuse-collectives")
TRAINING = Training("causal-lm", optimizer="momentum", lr=0.1)


@cache
def sharded_optimizer_plan():
    sizes = BUILT_IN["gpt"].sizes
    step = prepare(with_sizes(gpt(**sizes), sizes), TRAINING)[-1].graph
    passes = ("fuse-collectives", "shard-optimizer")
    return data_parallel_plan(make_space(step, (2,)), passes=passes)


def unfused(plan):
    return replace(plan, rewrites=Rewrites())


def test_gpt_with_a_sharded_optimizer_issues_five_times_fewer_collectives():
    plan = sharded_optimizer_plan()
    compiled = compile_plan(plan)
    assert compiled.passes == ("fuse-collectives", "shard-optimizer")
    after, before = collectives(compiled.program), collectives(compile_plan(unfused(plan)).program)
    assert len(before) >= 5 * len(after)
    assert {"ReduceScatter", "AllGather"} <= {n.op.name for n in after if "fusion" in n.attrs}
    assert all(node.origin.planned for node in compiled.program.graph.nodes)


def test_fused_training_takes_the_same_steps():
    plan = sharded_optimizer_plan()
    inputs = make_up(plan.graph)
    results = run_plan(plan, inputs, steps=2), run_plan(unfused(plan), inputs, steps=2)
    for got, want in zip(*results, strict=True):
        assert_close(got, want, tolerance=0)


@pytest.mark.parametrize("bucket_bytes", [1 << 20, 64 << 20])
def test_weights_are_still_updated_in_place(bucket_bytes):
    plan = replace(sharded_optimizer_plan(), rewrites=Rewrites(BOTH, bucket_bytes))
    graph = compile_plan(plan).program.graph
    own = MemoryPlan(graph, coordinates(plan.mesh, 0)).own
    assert all(own[value.name] is own[name] for name, value in graph.updates.items())


@pytest.mark.sample(0, "mesh1")
@pytest.mark.parametrize(("mesh", "bucket_bytes"), [((2,), 1 << 20), ((3,), 2048), ((2, 2), 4096)])
@pytest.mark.parametrize("training", [None, TRAINING], ids=["inference", "training"])
def test_random_plans_match_at_other_sizes(training, mesh, bucket_bytes):
    model = replace(gpt(3, 5, 12, 3, 1, 11), sizes={"batch": 3, "sequence": 5})
    space = make_space(prepare(model, training)[-1].graph, mesh)
    plan = random_plan(space, 1, passes=BOTH, bucket_bytes=bucket_bytes)
    assert "fuse-collectives" in compile_plan(plan).passes
    tokens = np.random.default_rng(0).integers(0, 11, (1, 7))
    assert_matches_whole(plan, {value.name: tokens for value in plan.graph.inputs})


@pytest.mark.parametrize(
    ("name", "mesh", "profile"),
    [("llama", (3,), "ascend"), ("bert", (2, 2), "cpu"), ("mixtral", (2,), "cpu")],
)
def test_random_plans_of_imported_models_match(name, mesh, profile):
    model = CASES / "models" / f"{name}.onnx"
    space = make_space(prepare(load_case(model), None)[-1].graph, mesh)
    plan = random_plan(space, 0, passes=BOTH, device_profile=profile)
    assert "fuse-collectives" in compile_plan(plan).passes
    assert_matches_whole(plan, arrays(model, "inputs"))
