"""The exported models and the traps, under random plans, against onnxruntime's outputs."""

import random

import pytest

from opgraph.evaluation.inputs import conform
from opgraph.training.step import Training
from passes.variants import expanded, prepare
from tests.support.layouts import picked_plan
from tests.support.plans import (
    CASES,
    MODELS,
    TRAPS,
    arrays,
    assert_close,
    assert_matches_whole,
    load_case,
    make_space,
    run_plan,
)


@pytest.mark.parametrize("model", MODELS + TRAPS, ids=lambda path: path.stem)
def test_random_plans_give_the_expected_outputs(model):
    rng, inputs = random.Random(0), arrays(model, "inputs")
    for mesh, dynamic in [((3,), False), ((2, 2), True)]:
        step = prepare(load_case(model, dynamic), None)[-1].graph
        space = make_space(expanded(step) if dynamic else step, mesh)
        for _ in range(6 if model in TRAPS else 1):
            outputs, _, _ = run_plan(picked_plan(space, rng.choice), inputs)
            assert_close(outputs, arrays(model, "expected"))


def test_training_in_small_blocks_equals_whole(monkeypatch):
    monkeypatch.setattr("runtime.execution.kernels.BLOCK_BYTES", 1024)
    model = CASES / "models" / "vit.onnx"
    step = prepare(load_case(model, True), Training("cross-entropy", optimizer="momentum"))
    plan = picked_plan(make_space(step[-1].graph, (2,)), random.Random(0).choice)
    assert_matches_whole(plan, conform(plan.graph, arrays(model, "training")))
