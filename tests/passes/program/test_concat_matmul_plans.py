"""The rewrite as a part of sharded programs."""

from dataclasses import replace

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.build.rewrite import with_sizes
from opgraph.evaluation.evaluate import evaluate
from opgraph.evaluation.inputs import make_up
from opgraph.frontends.builtin import gpt
from opgraph.training.step import Training
from passes.compile import compile_plan
from passes.variants import prepare
from strategy.plan import Rewrites
from strategy.space.space import Request
from tests.support.layouts import collectives
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    assert_matches_whole,
    data_parallel_plan,
    load_case,
    make_space,
    run_plan,
)

ON = ("concat-matmul",)
LLAMA = CASES / "models" / "llama.onnx"
SIZES = {"batch": 3, "sequence": 5}


def small_gpt():
    return prepare(with_sizes(gpt(3, 5, 12, 3, 1, 11), SIZES), None)[-1].graph


def nodes_of(plan, op):
    return [node for node in compile_plan(plan).program.graph.nodes if node.op.name == op]


def test_llama_has_one_matmul_for_qkv_and_one_for_gate_and_up():
    space = make_space(prepare(load_case(LLAMA), None)[-1].graph, (2,))
    plan = data_parallel_plan(space, passes=ON)
    products = [node for node in nodes_of(plan, "MatMul") if node.inputs[1].rank == 2]
    layer = [48 + 16 + 16, 48, 128 + 128, 48]
    assert [node.outputs[0].shape[-1] for node in products] == [*layer, *layer, 211]
    assert all(node.origin.planned for node in products)
    assert compile_plan(plan).passes == ON
    assert_close(run_plan(plan, arrays(LLAMA, "inputs"))[0], arrays(LLAMA, "expected"))


def test_an_uneven_head_split_stays_free_of_traffic():
    space = make_space(small_gpt(), (2,))
    by_head = {
        "attention.q.MatMul": ((1, 1, 1), (1, 2)),
        "attention.k.MatMul": ((1, 1, 1), (1, 2)),
        "attention.v.MatMul": ((1, 1, 1), (1, 2)),
        "attention.out.MatMul": ((1, 1, 2), (2, 1)),
    }
    allowed = {}
    for variable, node in enumerate(space.graph.nodes):
        choices = space.choices[variable]
        if strategy := by_head.get(node.name.removeprefix("layers.0.")):
            # The width is heads times head size, and of the two it is the heads that are split.
            allowed[variable] = [
                number
                for number, each in enumerate(choices)
                if each.strategy == strategy and str(each.inputs[1]) in ("S(0)", "S(1)")
            ]
        elif "attention" not in node.name:
            allowed[variable] = [0]
    plan = space.complete(Request(allowed, Rewrites(ON)))
    (moved,) = collectives(compile_plan(plan).program)
    assert moved.op.name == "AllReduce"
    (split,) = nodes_of(plan, "Split")
    assert [split.inputs[0].at({"@0": rank}).shape[-1] for rank in (0, 1)] == [3 * 8, 3 * 4]
    assert_matches_whole(plan, make_up(plan.graph))


def test_constant_weights_are_joined_once():
    plan = data_parallel_plan(make_space(small_gpt(), (2,)), passes=ON)
    assert [node.origin.once for node in nodes_of(plan, "Concat")] == [True, True]
    inputs = make_up(plan.graph)
    assert_close(run_plan(plan, inputs, steps=3)[0], evaluate(plan.graph, inputs).outputs)


@pytest.mark.parametrize(("frozen", "once"), [((), [False]), (("u", "v"), [False, True])])
def test_trained_weights_stay_apart_and_are_joined_in_each_step(frozen, once):
    b = Builder()
    x = b.input("x", (5, 4))
    u, v, w, z = ((x @ b.weight(name, (4, 3))).apply("Tanh") for name in "uvwz")
    step = prepare(b.finish({"y": u * v + w * z}), Training("mse", lr=0.5, freeze=frozen))[-1].graph
    plan = data_parallel_plan(make_space(step, (2,)), passes=ON)
    forward = [node for node in nodes_of(plan, "Concat") if node.origin.phase == "forward"]
    assert sorted(node.origin.once for node in forward) == once
    rng = np.random.default_rng(0)
    inputs = {v.name: rng.normal(size=v.shape).astype(v.dtype) for v in step.inputs}
    weights = run_plan(plan, inputs, steps=3)[1]
    assert weights.keys() == set("uvwz") - set(frozen)
    assert_close(weights, run_plan(replace(plan, rewrites=Rewrites()), inputs, steps=3)[1])
