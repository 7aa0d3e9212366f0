"""Dropout's masks look random, and are the same however the work is cut."""

import numpy as np
import pytest

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.ir.sources import Seeded
from opgraph.training.step import Training, training_step
from passes.graph.clean_up import clean_up
from tests.support.plans import (
    CASES,
    arrays,
    assert_close,
    assert_matches_whole,
    load_case,
    make_space,
    random_plan,
    run_plan,
)


def at_step(graph, step):
    return graph.with_sources({"dropout/step": Seeded("", 0.0, step)})


def two_dropouts(shape, ratio):
    b = Builder()
    x = b.input("x", shape)
    return clean_up(b.finish({"first": b.dropout(x, ratio), "second": b.dropout(x, ratio)}))


@pytest.mark.parametrize("ratio", [0.1, 0.5])
def test_masks_are_independent_across_positions_nodes_and_steps(ratio):
    graph, ones = two_dropouts((8, 128, 256), ratio), {"x": np.ones((8, 128, 256))}
    y, other = evaluate(graph, ones).outputs.values()
    later = evaluate(at_step(graph, 1), ones).outputs["first"]
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - ratio)], rtol=1e-6)
    deviation = (ratio / (1 - ratio)) ** 0.5
    for axes in [(0, 1), (2,), (0, 1, 2)]:
        means = y.mean(axes, dtype=float)
        assert np.abs(means - 1).max() < 5 * deviation * (means.size / y.size) ** 0.5
    for neighbour in [other, later, *(np.roll(y, 1, axis) for axis in range(3))]:
        assert abs(np.corrcoef(y.ravel(), neighbour.ravel())[0, 1]) < 5 / y.size**0.5


@pytest.mark.parametrize("shape", [(), (9,), (3, 1)])
def test_a_ratio_of_one_drops_everything(shape):
    y = evaluate(two_dropouts(shape, 1), {"x": np.ones(shape)}).outputs["first"]
    np.testing.assert_array_equal(y, np.zeros(shape, "float32"), strict=True)


@pytest.mark.parametrize("seed", range(4))
def test_training_is_the_same_under_any_plan(seed):
    b = Builder()
    hidden = b.dropout(b.input("x", (5, 3, 7)) @ b.weight("w", (7, 9)), 0.4)
    step = clean_up(training_step(b.finish({"y": hidden}), Training("mse", optimizer="momentum")))
    assert [name for name in step.updates if step.is_optimizer_state(name)] == ["w/momentum"]
    rng = np.random.default_rng(seed)
    inputs = {"x": rng.normal(size=(5, 3, 7)), "labels": rng.normal(size=(5, 3, 9))}
    assert_matches_whole(random_plan(make_space(step, (2, 2)), seed), inputs)


def test_devices_draw_a_new_mask_at_each_step():
    graph, ones = two_dropouts((6, 10), 0.5), {"x": np.ones((6, 10))}
    outputs, state, _ = run_plan(random_plan(make_space(graph, (3,)), 1), ones, steps=3)
    assert state["dropout/step"] == 3
    assert_close(outputs, evaluate(at_step(graph, 2), ones).outputs)


def test_onnx_gives_the_mask_that_it_applied():
    model = CASES / "reports" / "dropout-in-training-mode.onnx"
    graph = load_case(model)
    assert "Dropout" in {node.op.name for node in graph.nodes}
    assert_close(evaluate(graph, arrays(model, "inputs")).outputs, arrays(model, "expected"))
